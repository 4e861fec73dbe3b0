"""Errors of the worker. Their messages are sanitised."""

from collections.abc import Iterator
from contextlib import contextmanager

from flodl_py.errors import FlodlError
from flodl_py.worker._capabilities import FallbackReason
from flodl_py.worker._diagnostics import sanitize_diagnostic

_HINTS = {
    FallbackReason.CUDA_FEATURE_NOT_BUILT: "Install a CUDA build of torch",
    FallbackReason.DRIVER_RUNTIME_FAILURE: "Check the driver with nvidia-smi",
    FallbackReason.DEVICE_UNAVAILABLE: "Check CUDA_VISIBLE_DEVICES and what else uses the GPU",
    FallbackReason.UNSUPPORTED_HARDWARE: "Install a torch that supports this GPU",
    FallbackReason.KERNEL_SPECIALIZATION_UNAVAILABLE: "Install a torch built for this GPU",
}


class GpuUnavailableError(FlodlError):
    """The policy is `require_gpu`, and `reason` rules the GPU out."""

    def __init__(self, reason: FallbackReason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return (
            f"a GPU is required and none can be used ({self.reason}): {self.detail}. "
            f'{_HINTS[self.reason]}, or pass policy="prefer_gpu" to compute on the CPU.'
        )


class KernelError(FlodlError):
    """torch or the device failed while running valid arguments. Outputs may be partly written."""


@contextmanager
def as_kernel_error(name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Not chained: a traceback would print the original message, unsanitised.
        raise KernelError(f"{name} failed: {sanitize_diagnostic(str(error).strip())}") from None
