import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flodl_py._reduce.dtypes import F32, U8
from flodl_py._reduce.sparse import BLOCK, Sparse
from flodl_py.errors import ProtocolError
from flodl_py.worker import _sparse

CODEC = Sparse()
COUNTS = st.integers(1, 3 * BLOCK) | st.sampled_from([BLOCK, 17 * BLOCK + 1])


def noise(count, density=1.0):
    rng = np.random.default_rng(count)
    return (rng.standard_t(3, count) * (rng.random(count) < density)).astype(F32)


def round_trip(values):
    payload = CODEC.encode(values)
    assert len(payload) == CODEC.nbytes(len(values))
    return CODEC.decode(payload, len(values))


@given(COUNTS, st.sampled_from([0, 0.01, 1]))
def test_each_block_keeps_its_largest_values_as_two_magnitudes(count, density):
    values, cuts = noise(count, density), range(BLOCK, count, BLOCK)
    for exact, sent in zip(np.split(values, cuts), np.split(round_trip(values), cuts), strict=True):
        kept = sent != 0
        assert kept.sum() == min(-(-len(exact) // 32), np.count_nonzero(exact))
        assert abs(exact[~kept]).max(initial=0) <= abs(exact[kept]).min(initial=np.inf) * 1.001
        assert np.array_equal(np.sign(sent[kept]), np.sign(exact[kept]))
        levels = set(abs(sent[kept]))
        assert len(levels) <= 2
        for level in levels:
            assert level == pytest.approx(abs(exact[abs(sent) == level]).mean(), rel=1e-5)


@given(COUNTS, st.floats(1e-20, 1e20))
def test_a_sparse_part_passes_unchanged_at_any_weight(count, weight):
    part = round_trip(noise(count)) * np.float32(weight)
    assert np.array_equal(round_trip(part), part)


def test_neighbouring_magnitudes_are_told_apart():
    for highs in range(129):
        values = np.zeros(BLOCK, F32)
        values[:128], values[:highs] = 0.3, np.nextafter(np.float32(0.3), np.float32(1))
        assert np.array_equal(round_trip(values), values)


def test_the_bytes_of_a_known_block():
    values = np.zeros(96, F32)
    values[[3, 70]] = 1, -2
    assert CODEC.encode(values).tobytes().hex(" ", -4) == "0000803f 00000040 03c60005"
    assert CODEC.nbytes(BLOCK) == 160


@pytest.mark.parametrize("tail", [[0, 0b11], [40, 0b1], [0, 0b10]])
def test_marks_past_a_blocks_end_are_refused(tail):
    with pytest.raises(ProtocolError, match="sparse block"):
        CODEC.decode(np.array([0] * 8 + tail, U8), 32)


@pytest.mark.parametrize("encode", [_sparse.encode, _sparse.encode_with_torch])
class TestTheWorkersEncoder:
    @pytest.mark.parametrize("count", [0, 1, 100, BLOCK, 3 * BLOCK + 777])
    @pytest.mark.parametrize("density", [0, 0.01, 1])
    def test_it_agrees_with_the_relays(self, encode, count, density):
        values = noise(count, density)
        sent = CODEC.decode(encode(torch.from_numpy(values)).numpy(), count)
        np.testing.assert_allclose(sent, round_trip(values), rtol=1e-6)
        assert np.array_equal(round_trip(sent), sent)

    @pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
    def test_what_is_not_finite_stays_so(self, encode, bad):
        values = torch.from_numpy(noise(5000)).index_fill(0, torch.tensor(7), bad)
        assert not np.isfinite(CODEC.decode(encode(values).numpy(), 5000)[7])


def test_the_workers_encoder_reads_no_value_on_the_host():
    payload = _sparse.encode(torch.empty(3, 5000, device="meta", dtype=torch.bfloat16))
    assert (payload.device.type, len(payload)) == ("meta", CODEC.nbytes(15000))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_encodes_alike_and_is_not_waited_for():
    values = noise(40 * BLOCK + 5)
    on_device = torch.from_numpy(values).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        payload = _sparse.encode(on_device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    sent = CODEC.decode(payload.cpu().numpy(), len(values))
    np.testing.assert_allclose(sent, round_trip(values), rtol=1e-6)
