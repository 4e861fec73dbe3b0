import ml_dtypes
import numpy as np
import pytest

from flodl_py import SchemaMismatchError
from tests.harness.cluster import each, errors_of

LARGE = 5_000_003  # more than the ring and the window hold, and not a whole number of chunks


def average(groups, tensors, weights=(1, 1, 1), **options):
    rounds = each(groups, lambda g: g.average(tensors[g.rank], weights[g.rank], **options))
    assert rounds[0] == rounds[1] == rounds[2]
    return rounds[0]


def assert_identical(tensors):
    for theirs in tensors[1:]:
        assert [t.tobytes() for t in theirs] == [t.tobytes() for t in tensors[0]]


@pytest.mark.parametrize("size", [2, 50_000, LARGE])
@pytest.mark.parametrize(("wire", "tolerance"), [("f32", 1e-6), ("bf16", 2**-6)])
def test_the_weighted_mean_is_the_same_to_the_bit_on_every_rank(groups, size, wire, tolerance):
    values = np.random.default_rng(size).random((3, size), np.float32)
    exact = np.average(values.astype(np.float64), axis=0, weights=(3, 5, 0.5))
    tensors = [[row] for row in values]
    done = average(groups, tensors, (3, 5, 0.5), wire=wire)
    assert (done.mass, done.ranks, done.rejected) == (8.5, (0, 1, 2), ())
    assert np.abs(values[0] - exact).max() < tolerance
    assert_identical(tensors)


def test_rounds_are_numbered_in_order(groups):
    numbers = [average(groups, [[], [], []]).number for _ in range(3)]
    assert numbers == [numbers[0] + step for step in range(3)]


def test_dtypes_mix_in_one_call_and_f64_is_never_narrowed(groups):
    dtypes = [np.float16, np.float64, ml_dtypes.bfloat16, np.float32, ml_dtypes.float8_e4m3fn]
    tensors = [[np.full(700_001, 2 * rank, dtype) for dtype in dtypes] for rank in range(3)]
    for mine in tensors:
        mine[1] += 2.0**-40
    average(groups, tensors, wire="bf16")
    assert [set(np.unique(t.astype(np.float64))) for t in tensors[0]] == [
        {2}, {2 + 2.0**-40}, {2}, {2}, {2}
    ]  # fmt: skip
    assert_identical(tensors)


def test_strided_tensors_keep_their_layout_and_their_neighbours(groups):
    bases = [np.arange(600 * 900, dtype=np.float32).reshape(600, 900) + rank for rank in range(3)]
    expected = bases[0].copy()
    expected[::2, 1:-1] += 1
    # The same elements in each rank's own order in memory.
    bases[1] = np.asfortranarray(bases[1])
    bases[2] = bases[2].astype(">f4")
    average(groups, [[base[::2, 1:-1].T[::-1]] for base in bases])
    assert np.array_equal(bases[0], expected)
    assert np.array_equal(bases[2][::2, 1:-1], expected[::2, 1:-1])


def test_empty_and_zero_dimensional_tensors_keep_their_shapes(groups):
    tensors = [[np.empty((0, 4), "f4"), np.array(rank * 2.0), np.empty(0)] for rank in range(3)]
    average(groups, tensors)
    assert [t.shape for t in tensors[0]] == [(0, 4), (), (0,)]
    assert [float(mine[1]) for mine in tensors] == [2, 2, 2]


@pytest.mark.parametrize("weight", [1e-200, 1, 1e200])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_values_at_the_limits_of_their_type_survive_any_weight(groups, dtype, weight):
    info = ml_dtypes.finfo(dtype)
    for values in ([info.max, -info.max], [info.smallest_subnormal, info.smallest_normal]):
        tensors = [[np.array(values, dtype)] for _ in range(3)]
        average(groups, tensors, [weight] * 3)
        ratios = tensors[0][0].astype(np.float64) / np.array(values, np.float64)
        assert np.abs(ratios - 1).max() <= float(info.eps)


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_value_in_the_last_chunk_leaves_out_the_whole_rank(groups, size, bad):
    tensors = [[np.full(size, rank * 10, np.float32)] for rank in range(3)]
    tensors[1][0][-1] = bad
    done = average(groups, tensors, (1, 100, 3))
    assert (done.mass, done.ranks, done.rejected) == (4, (0, 2), (1,))
    assert all((mine[0] == 15).all() for mine in tensors)


def test_with_no_mass_the_tensors_are_left_alone(groups):
    tensors = [[np.array([rank, np.nan])] for rank in range(3)]
    assert average(groups, tensors, (0, 0, 0)).rejected == ()
    done = average(groups, tensors)
    assert (done.mass, done.ranks, done.rejected) == (0, (), (0, 1, 2))
    assert [mine[0][0] for mine in tensors] == [0, 1, 2]


@pytest.mark.parametrize("worker", [0, 2])
def test_an_idle_rank_gets_the_result(groups, worker):
    tensors = [[np.full(LARGE, 7 if rank == worker else np.nan, "f4")] for rank in range(3)]
    done = average(groups, tensors, [2.0 * (rank == worker) for rank in range(3)])
    assert (done.mass, done.ranks, done.rejected) == (2, (0, 1, 2), ())
    assert all((mine[0] == 7).all() for mine in tensors)


@pytest.mark.parametrize(
    ("odd_call", "words"),
    [
        (
            lambda g, ts: g.average([ts[0], ts[1].reshape(2, -1)]),
            "tensor 1: float32[2000000] on rank 0, rank 2; float32[2, 1000000] on rank 1",
        ),
        (lambda g, ts: g.average([ts[0].astype("f8"), ts[1]]), "float64[4] on rank 1"),
        (lambda g, ts: g.average([ts[0].astype("i4"), ts[1]]), "int32[4] on rank 1"),
        (lambda g, ts: g.average(ts[:1]), "numbers of tensors: 2 on rank 0, rank 2; 1 on rank 1"),
        (lambda g, ts: g.all_reduce(ts, "max"), "all_reduce(op='max') on rank 1"),
        (lambda g, ts: g.average(ts, wire="bf16"), "average(wire='bf16') on rank 1"),
        (lambda g, ts: g.barrier(), "barrier() on rank 1"),
    ],
    ids=["shape", "dtype", "integers", "count", "operation", "wire", "barrier"],
)
def test_a_mismatch_is_one_error_for_all_and_the_group_stays_usable(groups, odd_call, words):
    tensors = [[np.full(size, rank, "f4") for size in (4, 2_000_000)] for rank in range(3)]
    errors = errors_of(
        groups, lambda g: (odd_call if g.rank == 1 else type(g).average)(g, tensors[g.rank])
    )
    assert all(isinstance(error, SchemaMismatchError) for error in errors)
    assert len({str(error) for error in errors}) == 1
    assert words in str(errors[0])
    assert all((t == rank).all() for rank in range(3) for t in tensors[rank])
    average(groups, tensors)
    assert (tensors[2][1] == 1).all()
