"""What torch and this machine offer, and why the GPU is not used when it is not."""

import re
import warnings
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

import torch

from flodl_py._base.variables import variable
from flodl_py.worker._diagnostics import sanitize_diagnostic


class FallbackReason(StrEnum):
    """Why the backend is the CPU. The first that applies, in this order, is reported."""

    CUDA_FEATURE_NOT_BUILT = "cuda_feature_not_built"
    DRIVER_RUNTIME_FAILURE = "driver_runtime_failure"
    DEVICE_UNAVAILABLE = "device_unavailable"
    UNSUPPORTED_HARDWARE = "unsupported_hardware"
    KERNEL_SPECIALIZATION_UNAVAILABLE = "kernel_specialization_unavailable"


@dataclass(frozen=True)
class Fallback:
    """A reason for programs and a sanitised detail for people."""

    reason: FallbackReason
    detail: str


@dataclass(frozen=True)
class Capabilities:
    """The facts that chose the backend. `None` means that a fact is not known."""

    cuda_built: bool = False
    runtime_available: bool = False
    device_available: bool = False
    device_name: str | None = None
    compute_capability: tuple[int, int] | None = None
    minimum_compute_capability: tuple[int, int] | None = None
    kernels_available: bool | None = None
    usable_devices: tuple[int, ...] = ()
    fallback: Fallback | None = None

    @property
    def backend(self) -> Literal["cuda", "cpu"]:
        return "cuda" if self.fallback is None else "cpu"


def probe(index: int | None = None) -> Capabilities:
    """Report on CUDA device `index` (default: this rank's), and list all usable devices.

    No context is created and no kernel is tried, so a launcher holds no device memory afterwards.
    """
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        detail = f"torch {torch.__version__} was built without CUDA"
        return failed(Capabilities(), FallbackReason.CUDA_FEATURE_NOT_BUILT, detail)
    report = Capabilities(cuda_built=True)
    try:
        # torch warns about old drivers and devices; the report says the same, sanitised.
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()  # type: ignore[no-untyped-call]
        report = replace(report, runtime_available=True, minimum_compute_capability=_floor())
        return _probe_devices(report, default_index() if index is None else index)
    except Exception as error:  # torch raises several unrelated types for a broken driver
        return failed(report, classify(error), str(error))


def default_index() -> int:
    """The device that a launcher gave this rank, else the current one. Extra ranks share."""
    local_rank = variable("LOCAL_RANK") or variable("SLURM_LOCALID")
    if local_rank.isdecimal():
        return int(local_rank) % max(torch.cuda.device_count(), 1)
    return torch.cuda.current_device()


def _probe_devices(report: Capabilities, index: int) -> Capabilities:
    found = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    floor = report.minimum_compute_capability or (0, 0)
    report = replace(report, usable_devices=tuple(i for i, cc in enumerate(found) if cc >= floor))
    if index >= len(found):
        detail = f"CUDA device {index} was asked for, and {len(found)} are visible"
        return failed(report, FallbackReason.DEVICE_UNAVAILABLE, detail)
    report = replace(
        report,
        device_available=True,
        device_name=torch.cuda.get_device_name(index),
        compute_capability=found[index],
    )
    if found[index] < floor:
        detail = "compute capability {}.{} is below {}.{}, the oldest that this torch supports"
        return failed(
            report, FallbackReason.UNSUPPORTED_HARDWARE, detail.format(*found[index], *floor)
        )
    return report


def _floor() -> tuple[int, int] | None:
    """The oldest architecture in names such as `sm_75`, `sm_90a` and `compute_120`."""
    names = " ".join(torch.cuda.get_arch_list())
    numbers = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", names)]
    return divmod(min(numbers), 10) if numbers else None


_REASON_BY_MESSAGE = {
    "no cuda gpus are available": FallbackReason.DEVICE_UNAVAILABLE,
    "no cuda-capable device": FallbackReason.DEVICE_UNAVAILABLE,
    "busy or unavailable": FallbackReason.DEVICE_UNAVAILABLE,
    "invalid device ordinal": FallbackReason.DEVICE_UNAVAILABLE,
    "out of memory": FallbackReason.DEVICE_UNAVAILABLE,
    "no kernel image": FallbackReason.KERNEL_SPECIALIZATION_UNAVAILABLE,
    "invalid device function": FallbackReason.KERNEL_SPECIALIZATION_UNAVAILABLE,
    "ptx": FallbackReason.KERNEL_SPECIALIZATION_UNAVAILABLE,
}


def classify(error: Exception) -> FallbackReason:
    """The reason that a CUDA error names. torch passes on CUDA's wording and not always a code."""
    message = str(error).lower()
    named = (reason for words, reason in _REASON_BY_MESSAGE.items() if words in message)
    return next(named, FallbackReason.DRIVER_RUNTIME_FAILURE)


def failed(report: Capabilities, reason: FallbackReason, detail: str) -> Capabilities:
    """Record a failure, and correct the older facts that it contradicts."""
    match reason:
        case FallbackReason.DRIVER_RUNTIME_FAILURE:
            report = replace(report, runtime_available=False, usable_devices=())
        case FallbackReason.DEVICE_UNAVAILABLE:
            report = replace(report, runtime_available=True, device_available=False)
        case FallbackReason.KERNEL_SPECIALIZATION_UNAVAILABLE:
            report = replace(report, kernels_available=False)
    return replace(report, fallback=Fallback(reason, sanitize_diagnostic(detail.strip())))
