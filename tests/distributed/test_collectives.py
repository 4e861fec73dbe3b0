"""Each collective on three ranks. A rank works out the others' inputs, and so what to expect."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

import flodl_py
from tests.distributed.ranks import on_every_rank, since_torch

RANKS = range(3)
FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def of(rank, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 6, shape, generator=generator).to(dtype)


def own(*shape, dtype=torch.float32):
    return of(dist.get_rank(), *shape, dtype=dtype)


@pytest.mark.parametrize("op", FOLDS)
@on_every_rank
def test_each_reduction_is_exact(op):
    expected = functools.reduce(FOLDS[op], (of(rank, 6, 5, dtype=torch.int64) for rank in RANKS))
    rank, op = dist.get_rank(), getattr(ReduceOp, op)
    everywhere, on_root, mine = (own(6, 5, dtype=torch.int64) for _ in range(3))
    dist.all_reduce(everywhere, op)
    dist.reduce(on_root, 1, op)
    part = torch.empty(2, 5, dtype=torch.int64)
    dist.reduce_scatter_single(part, mine, op)
    assert_close(everywhere, expected)
    assert_close(on_root, expected if rank == 1 else mine)
    assert_close(part, expected[2 * rank :][:2])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "bfloat16", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 4), (400, 300)], ids=str)
@on_every_rank
def test_any_dtype_and_layout_travels(dtype, shape):
    dtype, rank = getattr(torch, dtype), dist.get_rank()

    def strided(source):
        return torch.empty(*shape, 2, dtype=dtype)[..., 0].copy_(of(source, *shape, dtype=dtype))

    inputs = [of(source, *shape, dtype=dtype) for source in RANKS]
    total, copy, part = strided(rank), strided(rank), strided(9)
    gathered = [strided(9) for _ in RANKS]
    dist.all_reduce(total)
    dist.broadcast(copy, 2)
    dist.all_gather(gathered, strided(rank))
    dist.scatter(part, [strided(target) for target in RANKS] if rank == 1 else None, src=1)
    assert_close(total, functools.reduce(torch.add, inputs))
    assert_close([copy, part, *gathered], [inputs[2], inputs[rank], *inputs])


@on_every_rank
def test_an_average_keeps_one_ranks_nan_for_the_gradient_scaler():
    values = torch.tensor([3.0 * dist.get_rank(), math.nan if dist.get_rank() == 1 else 0])
    part = torch.empty(1)
    dist.reduce_scatter_single(part, values[:1].repeat(3), ReduceOp.AVG)
    dist.all_reduce(values, ReduceOp.AVG)
    assert part == values[0] == 3 and values[1].isnan()


@on_every_rank
def test_sparse_tensors_are_summed():
    tensor = own(5, 4).to_sparse(1) if dist.get_rank() else torch.zeros(5, 4).to_sparse(1)
    dist.all_reduce(tensor)
    assert_close(tensor.to_dense(), of(1, 5, 4) + of(2, 5, 4))


@on_every_rank
def test_gathers_fill_lists_and_single_tensors():
    rank, expected = dist.get_rank(), [of(source, 2, 3) for source in RANKS]
    stacked, listed = torch.empty(3, 2, 3), [torch.empty(2, 3) for _ in RANKS]
    dist.all_gather_single(stacked, own(2, 3))
    dist.gather(own(2, 3), listed if rank == 2 else None, dst=2)
    assert_close(stacked, torch.stack(expected))
    if rank == 2:
        assert_close(listed, expected)


@on_every_rank
def test_lists_may_hold_uneven_sizes():
    rank = dist.get_rank()
    gathered, part = [torch.empty(source) for source in RANKS], torch.empty(rank)
    dist.all_gather(gathered, own(rank))
    dist.reduce_scatter(part, [own(target) for target in RANKS])
    assert_close(gathered, [of(source, source) for source in RANKS])
    assert_close(part, sum(of(source, rank) for source in RANKS))


@on_every_rank
def test_all_to_all_takes_any_split():
    rank = dist.get_rank()
    sent = [of(10 * rank + target, rank * target, 2) for target in RANKS]
    expected = [of(10 * source + rank, source * rank, 2) for source in RANKS]
    listed, single = [torch.empty_like(x) for x in expected], torch.empty(3 * rank, 2)
    dist.all_to_all(listed, sent)
    dist.all_to_all_single(single, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    assert_close(listed, expected)
    assert_close(single, torch.cat(expected))


@on_every_rank
def test_objects_travel():
    rank, words = dist.get_rank(), [{"rank": "x" * 3000 * source} for source in RANKS]
    everyones, roots, copy, part = [None] * 3, [None] * 3, [words[rank]], [None]
    dist.all_gather_object(everyones, words[rank])
    dist.gather_object(words[rank], roots if rank == 1 else None, dst=1)
    dist.broadcast_object_list(copy, src=2)
    dist.scatter_object_list(part, words if rank == 0 else None)
    assert (everyones, copy, part) == (words, [words[2]], [words[rank]])
    assert roots == (words if rank == 1 else [None] * 3)


@since_torch("2.13")
@on_every_rank
def test_a_new_group_counts_ranks_in_its_own_order():
    group = dist.new_group([2, 0], sort_ranks=False)
    if dist.get_rank() == 1:
        assert group == dist.GroupMember.NON_GROUP_MEMBER
        return
    gathered, part, copy = torch.empty(2, 4), torch.empty(1, 4), own(4)
    dist.all_gather_single(gathered, own(1, 4), group)
    dist.reduce_scatter_single(part, own(2, 4), group=group)
    dist.broadcast(copy, 2, group)
    assert_close(gathered, torch.stack([of(2, 4), of(0, 4)]))
    assert_close(part[0], (of(0, 2, 4) + of(2, 2, 4))[group.rank()])
    assert_close(copy, of(2, 4))
    dist.destroy_process_group(group)


@on_every_rank
def test_a_groups_own_methods_take_bare_arguments():
    largest, copy = own(4), own(4)
    dist.group.WORLD.allreduce(largest, ReduceOp.MAX).wait()
    dist.group.WORLD.broadcast(copy, root=1).wait()
    assert_close(largest, torch.stack([of(rank, 4) for rank in RANKS]).amax(0))
    assert_close(copy, of(1, 4))


@on_every_rank
def test_autograd_sees_no_write_just_as_with_gloo():
    leaf = torch.zeros(2, requires_grad=True)
    saved = leaf.exp()
    dist.all_reduce(saved, ReduceOp.MAX)
    dist.broadcast(leaf, 0)
    saved.sum().backward()
    with torch.inference_mode():
        frozen = torch.ones(2)
        dist.all_reduce(frozen, async_op=True).wait()
    assert leaf.grad.tolist() == [1, 1] and frozen.tolist() == [3, 3]


@on_every_rank
def test_ranks_that_disagree_all_raise_and_can_go_on():
    with pytest.raises(flodl_py.SchemaMismatchError) as caught:
        dist.all_reduce(torch.ones(2 + (dist.get_rank() == 1)))
    assert isinstance(caught.value, RuntimeError)
    dist.barrier()


@on_every_rank
def test_a_receiver_with_the_wrong_split_is_told_who_sent_what():
    if dist.get_rank():
        dist.all_to_all_single(torch.empty(3), torch.ones(3))
        return
    output = torch.zeros(3)
    with pytest.raises(flodl_py.SchemaMismatchError, match=r"Rank 1 sent 1 elements .* holds 2"):
        dist.all_to_all_single(output, torch.ones(3), [1, 2, 0])
    assert not output.any()


REFUSED = {
    "ReduceOp.PREMUL_SUM": lambda: dist.all_reduce(own(1), dist._make_nccl_premul_sum(2.0)),
    "AVG on torch.int64": lambda: dist.all_reduce(own(1).long(), ReduceOp.AVG),
    "broadcast of a torch.sparse_coo": lambda: dist.broadcast(own(2).to_sparse(), 0),
    "sparse tensor with max": lambda: dist.all_reduce(own(2).to_sparse(), ReduceOp.MAX),
    "send of a meta": lambda: dist.isend(own(1).to("meta"), 0),
    "all_reduce of 2 tensors": lambda: dist.group.WORLD.allreduce([own(1), own(1)]),
    "monitored_barrier": lambda: dist.group.WORLD.monitored_barrier(),
    "split_group": lambda: dist.group.WORLD.split_group([0]),
    "pg_options": lambda: dist.new_group(pg_options=object()),
}
MISTAKEN = {
    "names rank 7": lambda: dist.broadcast(own(1), 7),
    "each of the 3 ranks, but got 2": lambda: dist.all_gather([own(1), own(1)], own(1)),
    "output with 6, but it has 5": lambda: dist.all_gather_single(own(5), own(2)),
    "one dtype": lambda: dist.reduce_scatter_single(own(1), own(3).double()),
    "evenly": lambda: dist.all_to_all_single(own(4), own(4)),
    "add up to 3 rows": lambda: dist.all_to_all_single(own(3), own(3), [1, 1, 2]),
}


@pytest.mark.parametrize("name", REFUSED)
@on_every_rank
def test_what_is_unsupported_is_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=f"does not support .*{name}"):
        REFUSED[name]()


@pytest.mark.parametrize("cause", MISTAKEN)
@on_every_rank
def test_a_mistake_is_named_before_anything_is_sent(cause):
    with pytest.raises(flodl_py.ConfigError, match=cause) as caught:
        MISTAKEN[cause]()
    assert isinstance(caught.value, RuntimeError)


@on_every_rank
def test_a_sparse_sum_is_an_ordinary_tensor():
    sparse = torch.sparse_coo_tensor([[dist.get_rank()]], [1.0], (3,), check_invariants=True)
    dist.all_reduce(sparse)
    assert sparse.coalesce().values().tolist() == [1, 1, 1]


@on_every_rank
def test_an_all_to_all_may_overwrite_its_input_and_leaves_its_output_resizable():
    rank = dist.get_rank()
    memory, output = torch.arange(7.0) + 10 * rank, torch.empty(6)
    expected = [10 * source + 2 * rank + at for source in range(3) for at in range(2)]
    dist.all_to_all_single(output, memory[:6])
    dist.all_to_all_single(memory[1:], memory[:6])
    assert output.tolist() == memory[1:].tolist() == expected
    output.resize_(100)


@on_every_rank
def test_a_rank_that_cannot_stage_its_all_to_all_tells_the_others_why():
    tensor = torch.zeros(3, dtype=torch.float32 if dist.get_rank() else torch.float8_e5m2fnuz)
    kind = flodl_py.PeerFailedError if dist.get_rank() else flodl_py.ConfigError
    with pytest.raises(kind, match="which a round cannot carry"):
        dist.all_to_all_single(tensor, tensor)
