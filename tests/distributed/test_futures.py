"""`async_op`, futures and timeouts."""

import gc
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import flodl_py
from tests.distributed.ranks import on_every_rank, since_torch


@on_every_rank
def test_an_async_call_returns_before_the_others_have_made_theirs():
    gate, values = dist.new_group(), torch.ones(3)
    if dist.get_rank():
        dist.barrier(gate)
        work = dist.all_reduce(values, async_op=True)
    else:
        work = dist.all_reduce(values, async_op=True)
        with pytest.raises(flodl_py.DeadlineError, match="all_reduce"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed() and not work.get_future().done()
        dist.barrier(gate)
    doubled = work.get_future().then(lambda done: done.value()[0] * 2)
    assert work.wait() and work.is_completed() and work.get_future().done()
    assert doubled.wait().tolist() == [6, 6, 6]
    dist.destroy_process_group(gate)


@on_every_rank
def test_blocking_and_async_calls_keep_their_order():
    values = torch.ones(1, dtype=torch.int64)
    for step in range(24):
        dist.all_reduce(values, async_op=step < 23 and bool((step + dist.get_rank()) % 4))
    assert values == 3**24


@on_every_rank
def test_a_callback_may_wait_for_a_collective_of_its_own():
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    futures = [
        dist.all_reduce(torch.ones(count), async_op=True).get_future().then(again)
        for count in range(1, 20)
    ]
    assert all((future.wait() == 9).all() for future in futures)


@on_every_rank
def test_a_failure_reaches_the_work_and_its_future():
    work = dist.all_reduce(torch.ones(1 + dist.get_rank()), async_op=True)
    with pytest.raises(RuntimeError, match="SchemaMismatchError"):
        work.get_future().wait()
    with pytest.raises(flodl_py.SchemaMismatchError):
        work.wait()
    assert not work.is_success() and isinstance(work.exception(), flodl_py.SchemaMismatchError)


@on_every_rank
def test_a_finished_call_lets_go_of_its_tensor():
    values = torch.ones(3)
    dist.all_reduce(values, async_op=True).get_future().wait()
    dist.barrier(async_op=True).wait()
    reference = weakref.ref(values)
    del values
    gc.collect()
    assert reference() is None


@since_torch("2.13")
@on_every_rank
def test_a_timeout_ends_that_group_on_all_ranks_and_no_other():
    group = dist.new_group()
    if dist.get_rank() == 0:
        with pytest.raises(flodl_py.DeadlineError, match=r"barrier .* timeout of 0.1 s"):
            dist.barrier(group, timeout=timedelta(seconds=0.1))
    dist.barrier()
    expected = flodl_py.PeerFailedError if dist.get_rank() else flodl_py.DeadlineError
    with pytest.raises(expected):
        dist.barrier(group)
    dist.destroy_process_group(group)


@on_every_rank
def test_a_callback_can_wait_for_work_that_is_queued_behind_it():
    tensors = [torch.ones(1), torch.ones(1)]
    first, second = (dist.all_reduce(tensor, async_op=True) for tensor in tensors)
    first.get_future().then(lambda _: second.wait()).wait()
    assert tensors == [3, 3]
