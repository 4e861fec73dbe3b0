import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_py import ConfigError
from flodl_py.worker._ternary import _f32_products_are_rounded

seeded = settings(derandomize=True, deadline=None, max_examples=100)
problems = {
    "m": st.integers(0, 9),
    "k": st.integers(0, 100),
    "n": st.integers(0, 4),
    "group_size": st.integers(1, 110) | st.sampled_from([4, 8, 12, 32, 128]),
    "skip_zeros": st.booleans(),
    "seed": st.integers(0, 2**32 - 1),
}


def random_problem(m, k, n, group_size, seed):
    """Words are random bits, so they hold the unused code and junk in their padding."""
    rng = np.random.default_rng(seed)
    return (
        rng.integers(0, 2**32, (m, math.ceil(k / 16)), np.uint32),
        rng.uniform(-1, 1, (m, math.ceil(k / group_size))).astype(np.float32),
        rng.normal(size=(k, n)).astype(np.float32),
    )


def reference(packed, scales, b, group_size, skip_zeros=False):
    total = np.zeros((len(packed), b.shape[1]))
    for k in range(len(b)):
        trits = np.array([0.0, 1.0, -1.0, 0.0])[(packed[:, k // 16] >> 2 * (k % 16)) & 3]
        with np.errstate(invalid="ignore"):
            terms = np.outer(trits * scales[:, k // group_size], b[k])
            total += np.where(trits[:, None] == 0, 0, terms) if skip_zeros else terms
    return total


def check_products(acc, packed, scales, b, group_size, skip_zeros=False):
    expected = reference(packed, scales, b, group_size, skip_zeros)
    results = [(acc.ternary_gemm(packed, scales, b, group_size, skip_zeros=skip_zeros), expected)]
    if b.shape[1]:
        y = acc.ternary_gemv(packed, scales, b[:, 0], group_size, skip_zeros=skip_zeros)
        results.append((y, expected[:, 0]))
    for actual, wanted in results:
        assert (actual.shape, actual.dtype) == (wanted.shape, torch.float32)
        np.testing.assert_allclose(actual.cpu(), wanted, rtol=1e-5, atol=1e-4)


@pytest.mark.usefixtures("tiling")
class TestAgainstReference:
    @seeded
    @given(**problems)
    def test_finite_inputs(self, acc, m, k, n, group_size, skip_zeros, seed):
        check_products(acc, *random_problem(m, k, n, group_size, seed), group_size, skip_zeros)

    @seeded
    @given(**problems)
    def test_non_finite_inputs(self, acc, m, k, n, group_size, skip_zeros, seed):
        packed, scales, b = random_problem(m, k, n, group_size, seed)
        rng = np.random.default_rng(seed + 1)
        for values in (scales, b):
            for _ in range(rng.integers(0, 4) if values.size else 0):
                values.flat[rng.integers(values.size)] = rng.choice([np.inf, -np.inf, np.nan, 0])
        check_products(acc, packed, scales, b, group_size, skip_zeros)


@pytest.mark.parametrize("group_size", [1, 100, 128, 4099, 5000])
def test_a_matrix_larger_than_a_real_tile(acc, group_size):
    check_products(acc, *random_problem(520, 4203, 2, group_size, seed=0), group_size)


def test_known_answer(acc):
    packed, x = np.array([[0x49]], np.int32), torch.tensor([1.0, 2.0, 4.0, 8.0])
    assert acc.ternary_gemv(packed, torch.tensor([[0.5]]), x).tolist() == [3.5]
    assert acc.ternary_gemv(packed, torch.tensor([[0.5]]), x, 10**30).tolist() == [3.5]
    assert acc.ternary_gemv(packed, torch.tensor([[1.0, 10.0]]), x, 2).tolist() == [79.0]


def test_skip_zeros_keeps_a_zero_trit_from_meeting_infinity(acc):
    arguments = acc.pack_ternary(torch.tensor([[1, 0], [1, -1]])), torch.ones(2, 1)
    x = torch.tensor([3.0, math.inf])
    assert acc.ternary_gemv(*arguments, x, skip_zeros=True).tolist() == [3.0, -math.inf]
    assert acc.ternary_gemv(*arguments, x).isnan().tolist() == [True, False]


def test_an_empty_sum_zeroes_the_result_and_nothing_else(acc):
    packed, scales, b = random_problem(2, 0, 2, 128, seed=0)
    out = torch.ones(5)
    acc.ternary_gemv(packed, scales, b[:, 0], out=out)
    assert out.tolist() == [0, 0, 1, 1, 1]
    acc.ternary_gemm(packed, scales, b, out=out)
    assert out.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_programs_precision_settings_neither_apply_nor_change(acc, precision):
    devices = torch.device("cpu"), torch.device("cuda")
    assert not any(map(_f32_products_are_rounded, devices))
    torch.set_float32_matmul_precision(precision)
    try:
        assert all(map(_f32_products_are_rounded, devices))
        with torch.autocast(acc.device.type, torch.bfloat16):
            check_products(acc, *random_problem(64, 512, 64, 128, seed=0), 128)
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_size": 0}, "group_size must be at least 1"),
        ({"group_size": 1.5}, "group_size must be an integer"),
        ({"group_size": 16}, r"scales must have shape \[3, 3\] for K=40 and group_size=16"),
        ({"scales": torch.ones(2, 1)}, r"scales must have shape \[3, 1\]"),
        ({"scales": torch.ones(3, 1).half()}, "scales must be float32"),
        ({"packed": torch.ones(3, 40)}, "packed must be uint32 or int32"),
        ({"packed": np.ones(3, np.uint32)}, "packed must be a matrix"),
        ({"x": torch.ones(49)}, r"3 words a row, and K=49 \(the length of x\) takes 4"),
        ({"x": torch.ones(40, 1)}, r"x must have shape \[K\]"),
    ],
)
def test_bad_arguments_leave_the_output_alone(acc, changes, message):
    packed, scales, b = random_problem(3, 40, 1, 128, seed=0)
    out = torch.ones(3)
    with pytest.raises(ConfigError, match=message):
        acc.ternary_gemv(**{"packed": packed, "scales": scales, "x": b[:, 0], "out": out} | changes)
    assert out.tolist() == [1, 1, 1]


def test_gemm_takes_only_a_matrix(acc):
    packed, scales, b = random_problem(3, 40, 1, 128, seed=0)
    with pytest.raises(ConfigError, match=r"b must have shape \[K, N\], got \[40\]"):
        acc.ternary_gemm(packed, scales, b[:, 0])
