"""Choose the device: probe it, open its stream, and prove that kernels run on it."""

from dataclasses import replace

import torch

from flodl_py.worker import _capabilities as capabilities
from flodl_py.worker._executor import Executor
from flodl_py.worker._spiking import poisson_call
from flodl_py.worker._streams import device_stream
from flodl_py.worker._ternary import product_call


def start(index: int | None) -> tuple[capabilities.Capabilities, Executor]:
    """An executor on CUDA device `index`, or on the CPU with the reason in the report."""
    report = capabilities.probe(index)
    cpu = Executor(torch.device("cpu"))
    if report.fallback is not None:
        return report, cpu
    try:
        index = capabilities.default_index() if index is None else index
        device = torch.device("cuda", index)
        gpu = Executor(device, device_stream(device))
        if sample_results(gpu) == sample_results(cpu):
            return replace(report, kernels_available=True), gpu
        reason = capabilities.FallbackReason.KERNEL_SPECIALIZATION_UNAVAILABLE
        detail = "kernels gave other results on the GPU than on the CPU"
    except Exception as error:  # prefer_gpu promises an accelerator whatever the driver does
        reason, detail = capabilities.classify(error), str(error)
    others = tuple(device for device in report.usable_devices if device != index)
    return capabilities.failed(replace(report, usable_devices=others), reason, detail), cpu


def sample_results(executor: Executor) -> list[list[float]]:
    """Exact results that take both torch's own kernels and BLAS."""
    device = executor.device
    ramp = torch.arange(4, dtype=torch.float32, device="cpu")
    packed = torch.tensor([[0x49], [0x86]], dtype=torch.int32, device="cpu")
    calls = (
        poisson_call(ramp / 4, 42, None, device),
        product_call("ternary_gemv", packed, ramp.view(2, 2), ramp, 2, False, None, device),
    )
    return [executor.run(call)[0].tolist() for call in calls]
