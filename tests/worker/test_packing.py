import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_py import ConfigError
from flodl_py.worker import pack_ternary, quantize_ternary, unpack_ternary

seeded = settings(derandomize=True, deadline=None, max_examples=50)
shapes = st.tuples(st.integers(0, 6), st.integers(0, 70))
seeds = st.integers(0, 2**32 - 1)


def pack_row(row):
    words = [0] * math.ceil(len(row) / 16)
    for column, trit in enumerate(row):
        words[column // 16] |= {0: 0b00, 1: 0b01, -1: 0b10}[trit] << 2 * (column % 16)
    return words


def quantize_row(row, group_size):
    trits, scales = [], []
    for start in range(0, len(row), group_size):
        group = row[start : start + group_size]
        threshold = 0.7 * sum(map(abs, group)) / len(group)
        kept = [abs(weight) for weight in group if abs(weight) > threshold]
        trits += [(weight > threshold) - (weight < -threshold) for weight in group]
        scales.append(sum(kept) / len(kept) if kept else 0.0)
    return trits, scales


@pytest.mark.usefixtures("tiling")
class TestAgainstReference:
    @seeded
    @given(shape=shapes, dtype=st.sampled_from([np.int8, np.int64, np.float32]), seed=seeds)
    def test_pack_and_unpack(self, acc, shape, dtype, seed):
        trits = np.random.default_rng(seed).integers(-1, 2, shape).astype(dtype)
        packed = acc.pack_ternary(trits)
        assert packed.tolist() == [pack_row(row) for row in trits.tolist()]
        assert unpack_ternary(packed, shape[1]).tolist() == trits.tolist()

    @seeded
    @given(shape=shapes, group_size=st.integers(1, 80), seed=seeds)
    def test_quantize(self, acc, shape, group_size, seed):
        rng = np.random.default_rng(seed)
        weights = (rng.normal(size=shape) * rng.integers(0, 3, shape)).astype(np.float32)
        packed, scales = acc.quantize_ternary(weights, group_size)
        expected = [quantize_row(row, group_size) for row in weights.tolist()]
        assert packed.tolist() == [pack_row(trits) for trits, _ in expected]
        np.testing.assert_allclose(scales.tolist(), [row for _, row in expected], rtol=1e-6)


def test_known_words():
    packed = pack_ternary(torch.tensor([1, -1, 0, 1]))
    assert (packed.dtype, packed.tolist()) == (torch.uint32, [0x49])
    assert pack_ternary(-torch.ones(2, 17)).tolist() == [[0xAAAAAAAA, 0b10]] * 2


def test_the_unused_code_reads_as_zero():
    assert unpack_ternary(np.array([0b10_11_01_11], np.uint32), 4).tolist() == [0, 1, 0, -1]


def test_leading_axes_are_kept():
    packed, scales = quantize_ternary(torch.ones(2, 3, 130))
    assert (packed.shape, scales.shape) == ((2, 3, 9), (2, 3, 2))
    assert torch.equal(unpack_ternary(packed, 130), torch.ones(2, 3, 130, dtype=torch.int8))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_ternary_weights_survive_quantising(dtype):
    packed, scales = quantize_ternary(np.array([[0.5, -0.5, 0, 0.5]], dtype), 10**30)
    assert (packed.tolist(), scales.tolist()) == ([[0x49]], [[0.5]])


def test_the_largest_weights_do_not_overflow_their_scale():
    largest = torch.finfo(torch.float32).max
    assert quantize_ternary(torch.full((128,), largest))[1].tolist() == [largest]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (pack_ternary, (torch.tensor([[0, 1], [2, 3]]),), r"got 2 at \[1, 0\]"),
        (pack_ternary, (torch.tensor([0.5]),), "got 0.5"),
        (pack_ternary, (torch.tensor([math.nan]),), "got nan"),
        (pack_ternary, (torch.tensor([255], dtype=torch.uint8),), "trits must be int8"),
        (pack_ternary, (torch.tensor(1),), "at least one axis"),
        (unpack_ternary, (np.zeros(1, np.uint32), 17), "1 words a row, and columns=17 takes 2"),
        (unpack_ternary, (np.zeros(1, np.uint32), -1), "columns must be at least 0"),
        (quantize_ternary, (torch.tensor([1, math.nan]),), r"finite.*nan at \[1\]"),
        (quantize_ternary, (torch.tensor([-math.inf, 1]),), "finite"),
        (quantize_ternary, (np.array([1e300]),), "finite in float32"),
        (quantize_ternary, (torch.ones(4), 0), "group_size must be at least 1"),
    ],
)
def test_bad_arguments_are_refused(function, arguments, message):
    with pytest.raises(ConfigError, match=message):
        function(*arguments)
