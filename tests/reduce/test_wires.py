import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from flodl_py._reduce import error_feedback
from flodl_py._reduce.codecs import SumOverflowError
from flodl_py._reduce.dtypes import F32, U8
from flodl_py._reduce.layout import Chunk
from flodl_py._reduce.wires import GROUP, LOSSY, Int8, Ternary
from flodl_py.worker import quantize_ternary

FINITE = st.floats(width=32, allow_nan=False, allow_infinity=False)
VALUES = hnp.arrays(F32, st.integers(1, 3 * GROUP), elements=FINITE)


def groups(values):
    return np.split(values.astype(np.float64), range(GROUP, len(values), GROUP))


@np.errstate(all="ignore")
def round_trip(codec, values):
    payload = codec.encode(values)
    assert len(payload) == codec.nbytes(len(values))
    return codec.decode(payload, len(values))


@given(VALUES)
def test_int8_is_within_half_a_step_of_each_value(values):
    for exact, decoded in zip(groups(values), groups(round_trip(Int8(), values)), strict=True):
        assert abs(decoded - exact).max() <= abs(exact).max() / 253 + 2e-43


@given(VALUES)
def test_ternary_keeps_signs_and_never_adds_to_the_error(values):
    for exact, decoded in zip(groups(values), groups(round_trip(Ternary(), values)), strict=True):
        assert len(set(abs(decoded)) - {0}) <= 1
        assert (decoded * exact >= 0).all()
        assert np.linalg.norm(decoded - exact) <= 0.95 * np.linalg.norm(exact) + 2e-37


@pytest.mark.parametrize("codec", LOSSY.values(), ids=LOSSY)
@given(VALUES, st.integers(0, 9000), st.integers(-150, 125))
def test_what_was_decoded_is_encoded_again_to_the_same_bits(codec, odd, count, exponent):
    noise = np.ldexp(np.random.default_rng(count).normal(size=count), exponent).astype(F32)
    once = round_trip(codec, np.concatenate([odd, noise])).astype(F32)
    assert round_trip(codec, once).astype(F32).tobytes() == once.tobytes()


@pytest.mark.parametrize("count", [1, 4, 17, 128, 1000])
def test_the_ternary_wire_is_the_workers_packed_form(count):
    values = np.random.default_rng(count).normal(size=count).astype(F32)
    packed, scales = (np.asarray(each) for each in quantize_ternary(values))
    payload = Ternary().encode(values)
    assert np.allclose(payload[: scales.nbytes].view(F32), scales, rtol=1e-6)
    assert np.array_equal(payload[scales.nbytes :], packed.view(U8))


def test_the_packing_matches_the_published_example():
    assert Ternary().encode(np.array([1, -1, 0, 1], F32))[4:].tolist() == [0x49, 0, 0, 0]


@pytest.mark.parametrize("codec", [Int8(), Ternary(), LOSSY["sparse"]])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_sum_that_is_not_finite_is_never_encoded(codec, bad):
    with pytest.raises(SumOverflowError):
        round_trip(codec, np.array([*range(200), bad], F32))


@pytest.mark.parametrize(("limit", "value"), [("MAX_FEEDBACK_KEYS", 3), ("MAX_FEEDBACK_BYTES", 16)])
def test_the_least_recently_used_errors_go_first(monkeypatch, limit, value):
    monkeypatch.setattr(error_feedback, limit, value)
    store = error_feedback.Feedback()
    for key in "abcad":
        store.commit(store.residual(key, [Chunk(0, 16, F32)]))
    assert list(store.errors) == ["c", "a", "d"]


@pytest.mark.parametrize("scale", [1e-30, 1.0, -1e15])
def test_errors_take_two_bytes_and_lose_no_trickle_however_small_beside_them(scale):
    store, start = error_feedback.Feedback(), np.linspace(1, 2, 50, dtype=F32) * np.float32(scale)
    for number in range(2001):
        residual = store.residual("key", [Chunk(0, start.nbytes, F32)])
        residual.renew(0, residual.owed(0) + start / 2000 if number else start.copy())
        store.commit(residual)
    assert store.errors["key"].nbytes == 2 * len(start)
    assert store.errors["key"].astype(F32) / start == pytest.approx(np.full(50, 2), rel=0.05)
