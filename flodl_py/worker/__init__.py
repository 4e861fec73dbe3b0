"""Everything that touches a device: the accelerator and its kernels. Needs torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "flodl_py.worker needs PyTorch. Install the `torch` extra: pip install 'flodl-py[torch]'",
        name="torch",
    ) from None

from flodl_py.worker._accelerator import Accelerator
from flodl_py.worker._capabilities import Capabilities, Fallback, FallbackReason
from flodl_py.worker._diagnostics import sanitize_diagnostic
from flodl_py.worker._errors import GpuUnavailableError, KernelError
from flodl_py.worker._functions import pack_ternary, quantize_ternary, unpack_ternary

__all__ = [
    "Accelerator",
    "Capabilities",
    "Fallback",
    "FallbackReason",
    "GpuUnavailableError",
    "KernelError",
    "pack_ternary",
    "quantize_ternary",
    "sanitize_diagnostic",
    "unpack_ternary",
]
