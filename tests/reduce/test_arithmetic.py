import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from flodl_py import ProtocolError
from flodl_py._reduce.chunk_codec import ChunkCodec
from flodl_py._reduce.codecs import SumOverflowError, convert
from flodl_py._reduce.dtypes import BF16, F32, FLOATS, U8
from flodl_py._reduce.fold import Fold
from flodl_py._reduce.layout import Chunk
from flodl_py._reduce.owner import ChunkOwner
from flodl_py._reduce.ring import Turn, ring_part, take_turn
from flodl_py._reduce.scaling import scale_weights


@given(hnp.arrays(np.uint32, 64))
def test_bf16_rounds_to_the_nearest_and_ties_to_even(bits):
    bits[::4] = bits[::4] & 0xFFFF0000 | 0x8000  # ties
    values = bits.view(F32)
    with np.errstate(all="ignore"):
        narrowed = convert(values, BF16)
        widened = convert(narrowed, F32)
        exact = values.astype(np.float64)
        step = np.ldexp(1.0, np.maximum(np.frexp(exact)[1], -125) - 8)
        expected = (np.rint(exact / step) * step).astype(F32)
    assert np.array_equal(widened, expected, equal_nan=True)


def test_widening_is_exact_for_every_bf16():
    every = np.arange(1 << 16, dtype=np.uint16)
    assert np.array_equal(convert(every.view(BF16), F32).view(np.uint32), every.astype("u4") << 16)


@np.errstate(all="ignore")
def attempt(inputs, weights, hosts, wire, headroom):
    """One chunk through the ring of each host and then through its owner."""
    dtype = inputs[0].dtype
    scales, divisor = scale_weights(dict(enumerate(weights)), (), headroom=headroom)
    fold = Fold("average", wire, divisor, wire != "f32", screens_ranks=True)
    chunks = [Chunk(0, inputs[0].nbytes, dtype)]
    ranks_on = {str(host): range(host, len(inputs), hosts) for host in range(hosts)}
    chunk_codec = ChunkCodec(fold, chunks)
    owner = ChunkOwner(chunk_codec, {host: len(ranks) for host, ranks in ranks_on.items()})
    for host, ranks in reversed(ranks_on.items()):
        ring = np.empty(1024, U8)
        for position, rank in enumerate(ranks):
            turn, pieces = (
                Turn(position, scales[rank], 1024),
                np.array_split(inputs[rank].view(U8), 2),
            )
            assert take_turn(ring, fold, turn, 0, chunks[0], pieces)
        part = ring_part(ring, 1024, fold, 0, chunks[0], len(ranks)) if ranks else None
        parts = owner.add(host, 0, chunk_codec.write_part(0, part))
    return chunk_codec.read_result(0, owner.finish(0, parts), 1).astype(dtype)


@pytest.mark.parametrize("wire", ["f32", "bf16", "int8", "ternary"])
@pytest.mark.parametrize("dtype", sorted(FLOATS, key=str), ids=str)
@given(st.data())
def test_the_mean_matches_float64_over_the_whole_range(dtype, wire, data):
    info = ml_dtypes.finfo(dtype)
    weights = data.draw(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=6))
    weights = np.array(weights) * data.draw(st.sampled_from([1e-300, 1.0, 1e300]))
    size = data.draw(st.sampled_from([float(info.smallest_normal), 1.0, float(info.max)]))
    unit = data.draw(hnp.arrays(np.float64, (len(weights), 8), elements=st.floats(-1, 1)))
    inputs = list((unit * size).astype(dtype))
    hosts = data.draw(st.integers(1, 3))
    try:
        mean = attempt(inputs, weights, hosts, wire, headroom=False)
    except SumOverflowError:
        mean = attempt(inputs, weights, hosts, wire, headroom=True)
    exact = weights / weights.sum() @ (np.array(inputs).astype(np.float64) / size)
    loss = (
        0 if dtype == np.float64 else {"f32": 0, "bf16": 2**-6, "int8": 2**-6, "ternary": 2}[wire]
    )
    tolerance = float(info.eps) * (1 if dtype.itemsize < 4 else 8) + loss
    assert np.abs(mean.astype(np.float64) / size - exact).max() <= tolerance


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_the_screen_tells_large_values_from_bad_ones(bad):
    fold, total = Fold("average", screens_ranks=True), np.empty(2, F32)
    with np.errstate(all="ignore"):
        assert fold.add(np.array([3e38, -3e38], F32), 1.0, total, first=True)
        assert fold.add(np.array([3e38, 0], F32), 1.0, total, first=False)
        assert not fold.add(np.array([0, bad], F32), 0.0, total, first=False)


def test_the_order_of_arrival_does_not_change_the_bits():
    parts = {"a": 1e8, "b": 1.0, "c": -1e8}
    for arrival in ("abc", "cab", "bca"):
        owner = ChunkOwner(ChunkCodec(Fold("sum"), [Chunk(0, 4, F32)]), dict.fromkeys(parts, 1))
        *_, ordered = (owner.add(h, 0, np.array([parts[h]], F32).view(U8)) for h in arrival)
        assert (
            owner.finish(0, ordered).view(F32)[0] == 0
        )  # (a + b) + c, where (a + c) + b would be 1


@pytest.mark.parametrize(("host", "index", "size"), [("x", 0, 4), ("a", 1, 4), ("a", 0, 8)])
def test_an_owner_refuses_a_part_that_is_not_in_the_plan(host, index, size):
    owner = ChunkOwner(ChunkCodec(Fold("sum"), [Chunk(0, 4, F32)]), {"a": 1})
    with pytest.raises(ProtocolError):
        owner.add(host, index, np.zeros(size, U8))
