"""What all kernels promise about their arguments, `out=` and `non_blocking`."""

import numpy as np
import pytest
import torch

from flodl_py import ConfigError
from flodl_py.worker import KernelError, quantize_ternary, unpack_ternary

WEIGHTS = torch.arange(120.0).cos().view(3, 40)
PACKED, SCALES = quantize_ternary(WEIGHTS, 16)
ASSIGNMENT = (WEIGHTS > 0).byte()
NUMBERS = torch.tensor([[5, 2], [1, 8], [7, 0]], dtype=torch.int32)

CALLS = {
    "poisson_encode": (WEIGHTS, 42),
    "sat_best": (ASSIGNMENT, NUMBERS[:, 0].clone(), NUMBERS),
    "sat_extract": (ASSIGNMENT, 2),
    "pack_ternary": (WEIGHTS.sign(),),
    "quantize_ternary": (WEIGHTS, 16),
    "ternary_gemv": (PACKED, SCALES, WEIGHTS[0], 16),
    "ternary_gemm": (PACKED, SCALES, WEIGHTS.T.contiguous(), 16),
}
every_kernel = pytest.mark.parametrize("name", CALLS)


def run(acc, name, convert=lambda tensor: tensor, buffers=None, **options):
    """The results of a kernel, always as a tuple."""
    if buffers is not None:
        options["out"] = tuple(buffers) if len(buffers) > 1 else buffers[0]
    arguments = [convert(a) if isinstance(a, torch.Tensor) else a for a in CALLS[name]]
    results = getattr(acc, name)(*arguments, **options)
    return results if isinstance(results, tuple) else (results,)


def values(tensors):
    return [tensor.tolist() for tensor in tensors]


def sevens(like, *shape):
    return torch.full(shape, 7, device=like.device).to(like.dtype)


def strided(tensor):
    return sevens(tensor, *tensor.shape, 2)[..., 0].copy_(tensor)


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


@every_kernel
@pytest.mark.parametrize("non_blocking", [False, True])
def test_the_surplus_of_a_buffer_is_untouched(acc, name, non_blocking):
    expected = run(acc, name)
    buffers = [sevens(result, result.numel() + 3) for result in expected]
    results = run(acc, name, buffers=buffers, non_blocking=non_blocking)
    acc.synchronize()
    assert values(results) == values(expected)
    assert values(buffers) == [[*result.flatten().tolist(), 7, 7, 7] for result in expected]


@every_kernel
@pytest.mark.parametrize("convert", [torch.clone, strided, lambda tensor: tensor.cpu().numpy()])
def test_a_buffer_of_the_right_shape_is_filled_wherever_it_lies(acc, name, convert):
    expected = run(acc, name)
    buffers = [convert(sevens(result, *result.shape)) for result in expected]
    run(acc, name, buffers=buffers)
    assert values(buffers) == values(expected)


@every_kernel
def test_a_short_buffer_is_refused_before_any_is_written(acc, name):
    *others, last = run(acc, name)
    buffers = [
        *(sevens(result, *result.shape) for result in others),
        sevens(last, last.numel() - 1),
    ]
    before = values(buffers)
    with pytest.raises(ConfigError, match=f"too small: it needs {last.numel()} elements"):
        run(acc, name, buffers=buffers)
    assert values(buffers) == before


@every_kernel
@pytest.mark.parametrize(
    "convert",
    [
        strided,
        read_only,
        lambda tensor: np.flip(np.flip(tensor.numpy()).copy()),
        lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()),
    ],
)
def test_inputs_may_have_any_layout(acc, name, convert):
    results = run(acc, name, convert)
    assert values(results) == values(run(acc, name))
    assert all(result.device == acc.device and not result.requires_grad for result in results)


@every_kernel
def test_inputs_are_left_as_they_were(acc, name):
    copies = []

    def on_device(tensor):
        copies.append((tensor.tolist(), tensor.to(acc.device, copy=True)))
        return copies[-1][1]

    run(acc, name, on_device)
    assert all(tensor.tolist() == before for before, tensor in copies)


@every_kernel
def test_the_default_dtype_makes_no_difference(acc, name):
    expected = values(run(acc, name))
    torch.set_default_dtype(torch.float64)
    try:
        assert values(run(acc, name)) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_single_word_may_have_any_stride():
    assert (
        unpack_ternary(PACKED.T[:1, :1], 16).tolist()
        == unpack_ternary(PACKED, 40)[:1, :16].tolist()
    )


def test_results_can_feed_autograd(acc):
    gain = torch.ones(3, device=acc.device, requires_grad=True)
    (y,) = run(acc, "ternary_gemv")
    (gain * y).sum().backward()
    assert torch.equal(gain.grad, y)


def test_strided_state_is_updated_in_place(acc):
    spikes, weights, traces = torch.tensor([1.0, 0.0]), torch.ones(2, 2), torch.ones(2, 2)
    expected = torch.ones(2, 2), torch.ones(2), torch.ones(2)
    acc.stdp_update(expected[0], spikes, spikes, *expected[1:], 5)
    acc.stdp_update(weights.T, spikes, spikes, traces[:, 0], traces[:, 1], 5)
    assert values([weights.T, *traces.T]) == values(expected)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_empty_work_writes_nothing(acc, non_blocking):
    out = torch.full((2,), 7.0)
    options = {"out": out, "non_blocking": non_blocking}
    results = [
        acc.poisson_encode(torch.ones(0), 7, **options),
        acc.ternary_gemv(PACKED[:0], SCALES[:0], WEIGHTS[0], 16, **options),
        acc.ternary_gemm(PACKED, SCALES, torch.ones(40, 0), 16, **options),
    ]
    acc.synchronize()
    assert [result.shape for result in results] == [(0,), (0,), (3, 0)]
    assert out.tolist() == [7, 7]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint32, torch.int64, torch.float32])
def test_spikes_take_the_type_of_their_buffer(acc, dtype):
    out = torch.empty(2, dtype=dtype)
    assert acc.poisson_encode(torch.tensor([1.0, 0.0]), 0, out=out) is out
    assert out.tolist() == [1, 0]


def test_a_written_buffer_may_touch_an_input_but_not_overlap_it(acc):
    pool = torch.ones(8)
    assert acc.poisson_encode(pool[:4], 0, out=pool[4:]).all()
    with pytest.raises(ConfigError, match="out is written and shares memory with stimuli"):
        acc.poisson_encode(pool[:4], 0, out=pool[3:])
    with pytest.raises(ConfigError, match="pre_traces is written and shares memory with post"):
        acc.stdp_update(torch.ones(4, 4), pool[:4], pool[:4], pool[4:], pool[4:], 1)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ([0, 0], "must be a tensor or a numpy array, got list"),
        (np.array(["a", "b"]), "cannot be used as a tensor"),
        (read_only(torch.ones(2)), "read-only"),
        (torch.ones(2).half(), "got torch.float16"),
        (torch.ones(1).expand(2), "expanded"),
        (torch.ones(6)[::2], "contiguous"),
        (torch.ones(2, device="meta"), "holds data"),
        (torch.ones(2).to_sparse(), "dense"),
    ],
)
def test_unusable_buffers_are_refused(acc, out, message):
    with pytest.raises(ConfigError, match=message):
        acc.poisson_encode(torch.ones(2), 0, out=out)


def test_several_results_take_a_tuple_of_buffers(acc):
    with pytest.raises(ConfigError, match="tuple of 2 buffers: packed, scales"):
        acc.quantize_ternary(WEIGHTS, out=torch.ones(9))
    scales = torch.empty(3, 1)
    assert acc.quantize_ternary(WEIGHTS, out=(None, scales))[1] is scales


def test_a_result_too_large_for_memory_is_a_kernel_error(acc):
    packed, scales = quantize_ternary(torch.empty(2**28, 0))
    with pytest.raises(KernelError, match="allocating a result"):
        acc.ternary_gemm(packed, scales, torch.empty(0, 2**28))
