import functools

import numpy as np
import pytest
import torch

from flodl_py import ConfigError
from tests.harness.cluster import each, errors_of

UFUNCS = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def random_bits(seed, shape, dtype):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), dtype).reshape(shape).copy()


@pytest.mark.parametrize("op", UFUNCS)
def test_all_reduce_is_exact_for_integers_and_booleans(groups, op):
    tensors = [
        [random_bits(rank, 300_001, kind) for kind in ("i8", "u1", "i2")]
        + [random_bits(rank, 9, "u1") > 127]
        for rank in range(3)
    ]
    expected = [functools.reduce(UFUNCS[op], column) for column in zip(*tensors, strict=True)]
    each(groups, lambda g: g.all_reduce(tensors[g.rank], op))
    assert all(all(map(np.array_equal, mine, expected)) for mine in tensors)


@pytest.mark.parametrize(("op", "result"), [("sum", 6), ("min", 1), ("max", 3), ("prod", 6)])
def test_nan_passes_through_all_reduce(groups, op, result):
    tensors = [np.array([rank + 1, np.nan if rank == 1 else 1], "f2") for rank in range(3)]
    done = each(groups, lambda g: g.all_reduce([tensors[g.rank]], op))
    assert done[0].rejected == ()
    assert all(np.array_equal(mine, [result, np.nan], equal_nan=True) for mine in tensors)


def test_halves_are_summed_in_f32_and_complex_numbers_work(groups):
    tensors = [[np.array([v], "f2"), np.array([v * 1j], "c16")] for v in (60000, 60000, -60000)]
    each(groups, lambda g: g.all_reduce(tensors[g.rank]))
    assert [t.item() for t in tensors[1]] == [60000, 60000j]


@pytest.mark.parametrize("root", [0, 1, 2])
def test_broadcast_is_bit_exact_from_any_root(groups, root):
    tensors = [
        [random_bits(rank, 4_000_001, "f4"), random_bits(rank, (5, 7), "f8").T, np.array(rank == 1)]
        for rank in range(3)
    ]
    expected = [tensor.tobytes() for tensor in tensors[root]]
    tensors[root][0].flags.writeable = False
    each(groups, lambda g: g.broadcast(tensors[g.rank], root))
    assert all([tensor.tobytes() for tensor in mine] == expected for mine in tensors)


def test_a_root_that_is_no_member_is_an_error_for_all(groups):
    for error in errors_of(groups, lambda g: g.broadcast([np.zeros(1)], root=7)):
        assert isinstance(error, ConfigError)
        assert "but is 7" in str(error)


def test_a_dtype_that_the_operation_lacks_is_an_error_for_all(groups):
    for error in errors_of(groups, lambda g: g.average([np.zeros(1, "i4")])):
        assert isinstance(error, ConfigError)
        assert "needs floating-point tensors" in str(error)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (1_500_001,)])
def test_all_gather_returns_a_new_tensor_for_each_rank(groups, shape):
    mine = [random_bits(rank, shape, "f4") for rank in range(3)]
    results = each(groups, lambda g: g.all_gather(mine[g.rank]))
    each(groups, lambda g: g.all_gather(np.zeros(shape, "f4")))  # must not write over them
    for gathered in results:
        assert list(gathered) == [0, 1, 2]
        assert [(t.shape, t.tobytes()) for t in gathered.values()] == [
            (shape, t.tobytes()) for t in mine
        ]


def test_nobody_leaves_a_barrier_before_all_have_come(groups):
    arrived = []
    seen = each(groups, lambda g: (arrived.append(g.rank), g.barrier(), len(arrived))[-1])
    assert seen == [3, 3, 3]


def test_torch_tensors_of_any_layout_mix_with_numpy(groups):
    def tensors_of(rank):
        image = torch.arange(120.0).view(2, 3, 4, 5) + rank
        return [
            torch.nn.Parameter(image.contiguous(memory_format=torch.channels_last)),
            torch.full((3, 2), rank, dtype=torch.bfloat16).T,
            torch.tensor(float(rank)) if rank else np.array(0, "f4"),
            torch.full((4,), complex(0, -rank)).conj().imag,  # a view that numpy cannot take
            torch.empty(0, 2),
        ]

    tensors = [tensors_of(rank) for rank in range(3)]
    each(groups, lambda g: g.average(tensors[g.rank]))
    for mine in tensors:
        assert mine[0].is_contiguous(memory_format=torch.channels_last)
        assert mine[0].requires_grad
        assert [t.tolist() for t in mine] == [t.tolist() for t in tensors_of(1)]


def test_autograd_notices_that_a_round_changed_a_saved_tensor(groups):
    weights = [torch.ones(2, requires_grad=True) for _ in groups]
    loss = (weights[0] ** 2).sum()
    each(groups, lambda g: g.average([weights[g.rank]]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_all_gather_gives_torch_for_torch(groups):
    gathered = each(groups, lambda g: g.all_gather(torch.tensor(g.rank, dtype=torch.bfloat16)))[0]
    assert [(t.dtype, t.shape, t.item()) for t in gathered.values()] == [
        (torch.bfloat16, (), rank) for rank in range(3)
    ]
