"""send and recv."""

import gc
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import flodl_py
from tests.distributed.ranks import on_every_rank


@pytest.mark.parametrize("count", [0, 1, 4092, 4093, 600_000])
@on_every_rank
def test_a_ring_passes_any_size_both_ways_at_once(count):
    rank, values = dist.get_rank(), torch.arange(count, dtype=torch.float32)
    neighbours = [(rank + 1) % 3, (rank - 1) % 3]
    arrived = [torch.empty(count), torch.empty(count, 2)[:, 0]]
    batch = [dist.P2POp(dist.isend, values + rank, peer) for peer in neighbours]
    batch += [dist.P2POp(dist.irecv, *pair) for pair in zip(arrived, neighbours, strict=True)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close(arrived, [values + peer for peer in neighbours])


@on_every_rank
def test_tags_match_in_any_order_and_one_tag_keeps_its_order():
    if dist.get_rank() == 0:
        for work in [dist.isend(torch.full([3000], n), 1, tag=n % 2) for n in range(4)]:
            work.wait()
    elif dist.get_rank() == 1:
        for expected in (1, 3, 0, 2):
            dist.recv(arrived := torch.empty(3000, dtype=torch.int64), 0, tag=expected % 2)
            assert (arrived == expected).all()


@on_every_rank
def test_recv_from_any_rank_names_the_sender():
    if dist.get_rank():
        dist.send(torch.tensor(dist.get_rank()), 0)
        return
    arrived = torch.tensor(0)
    assert {(dist.recv(arrived), int(arrived)) for _ in range(2)} == {(1, 1), (2, 2)}


@on_every_rank
def test_a_message_neither_waits_for_a_collective_nor_holds_one_up():
    rank, arrived = dist.get_rank(), torch.zeros(1)
    pending = dist.irecv(arrived, 2) if rank == 1 else None
    dist.barrier()
    if rank == 2:
        barrier = dist.barrier(async_op=True)
        dist.send(torch.ones(1), 1)
        barrier.wait()
        return
    if pending:
        pending.wait()
        assert arrived == 1
    dist.barrier()


@on_every_rank
def test_groups_keep_their_messages_apart():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 1:
        for work in [dist.isend(torch.ones(1), 2, group), dist.isend(torch.zeros(1), 2)]:
            work.wait()
        dist.send_object_list(["text"], 2, group)
    elif dist.get_rank() == 2:
        plain, grouped, objects = torch.empty(1), torch.empty(1), [None]
        assert (dist.recv(plain, 1), dist.recv(grouped, group=group)) == (1, 1)
        dist.recv_object_list(objects, 1, group)
        assert (plain, grouped, objects) == (0, 1, ["text"])
    dist.destroy_process_group(group)


@on_every_rank
def test_a_rank_can_send_to_itself():
    arrived = torch.zeros(3)
    pending = dist.irecv(arrived, dist.get_rank())
    dist.isend(torch.ones(3), dist.get_rank()).wait()
    pending.wait()
    assert arrived.all()


@on_every_rank
def test_a_short_message_fills_the_front_and_a_long_one_is_refused():
    if dist.get_rank() == 0:
        dist.send(torch.ones(5000), 1)
        dist.send(torch.ones(1), 1)
    elif dist.get_rank() == 1:
        arrived = torch.zeros(2)
        with pytest.raises(flodl_py.ConfigError, match=r"sent 20000 bytes .* holds 8"):
            dist.recv(arrived, 0)
        dist.recv(arrived, 0)
        assert arrived.tolist() == [1, 0]


@on_every_rank
def test_a_recv_that_timed_out_leaves_the_message_for_the_next():
    group, late, arrived = dist.new_group(), torch.zeros(1), torch.zeros(1)
    if dist.get_rank() == 1:
        group.set_timeout(timedelta(milliseconds=50))
        with pytest.raises(flodl_py.DeadlineError, match=r"recv from rank 0 .* 0.05 s"):
            dist.recv(late, 0, group)
        group.set_timeout(timedelta(seconds=30))
    dist.barrier()
    if dist.get_rank() == 0:
        dist.send(torch.ones(1), 1, group)
    elif dist.get_rank() == 1:
        dist.recv(arrived, 0, group)
        assert (late, arrived) == (0, 1)
    dist.destroy_process_group(group)


@on_every_rank
def test_recv_lets_go_of_its_tensor_without_the_collector():
    rank, references = dist.get_rank(), []
    gc.disable()
    try:
        for _ in range(20 * (rank < 2)):
            references.append(weakref.ref(tensor := torch.zeros(2000)))
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
        assert not any(reference() is not None for reference in references[:-2])
    finally:
        gc.enable()


@on_every_rank
def test_calls_that_are_coalesced_on_a_device_end_as_one():
    """As torch 2.6 makes `batch_isend_irecv` of CUDA tensors."""
    rank, received, total = dist.get_rank(), torch.empty(1), torch.ones(1)
    with dist._coalescing_manager(device=torch.device("cpu")):
        dist.irecv(received, (rank - 1) % 3)
        dist.isend(torch.tensor([float(rank)]), (rank + 1) % 3)
        dist.all_reduce(total)
    assert (received, total) == ((rank - 1) % 3, 3)
    mismatch = pytest.raises(flodl_py.SchemaMismatchError)
    with mismatch, dist._coalescing_manager(device=torch.device("cpu")):
        dist.all_reduce(torch.ones(1 + rank))
