"""Checks on a kernel's arguments, and the checked call that they produce."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from flodl_py.errors import ConfigError
from flodl_py.worker._errors import as_kernel_error

Array: TypeAlias = torch.Tensor | npt.NDArray[Any]
Dtypes: TypeAlias = tuple[torch.dtype, ...]

F32: Dtypes = (torch.float32,)
INDICES: Dtypes = (torch.int32, torch.int64)
BITS: Dtypes = (torch.uint8, torch.bool)
FLOATS: Dtypes = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
SPIKES: Dtypes = (*BITS, torch.float32, torch.uint32, *INDICES)


@dataclass(frozen=True)
class KernelCall:
    """A kernel with checked arguments, to be run as `kernel(*reads, *updates, *outputs)`.

    The kernel gets contiguous tensors on one device. It overwrites `outputs` without reading them.
    """

    name: str
    kernel: Callable[..., None]
    reads: dict[str, torch.Tensor]
    outputs: dict[str, torch.Tensor]
    updates: dict[str, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        written = self.updates | self.outputs
        for name, target in written.items():
            for other_name, other in (self.reads | written).items():
                if other_name != name and _overlap(target, other):
                    raise ConfigError(
                        f"{name} is written and shares memory with {other_name}. "
                        "Give it a buffer of its own."
                    )


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.device != b.device or not a.numel() or not b.numel():
        return False
    if not (a.is_contiguous() and b.is_contiguous()):
        # Strided views may interleave without touching, and the kernel gets copies of them.
        return a.data_ptr() == b.data_ptr()
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def readable(
    name: str, value: object, dtypes: Dtypes, shape: tuple[int | str, ...] | None = None
) -> torch.Tensor:
    """`value` as a tensor outside autograd. A string in `shape` names an axis of any length."""
    if isinstance(value, np.ndarray):
        value = _from_numpy(name, value if _can_share(value) else value.copy())
    if not isinstance(value, torch.Tensor):
        raise ConfigError(f"{name} must be a tensor or a numpy array, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_meta or value.is_nested:
        raise ConfigError(f"{name} must be a dense tensor that holds data")
    if value.dtype not in dtypes:
        allowed = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ConfigError(f"{name} must be {allowed}, got {value.dtype}")
    if shape is not None and not _fits(value.shape, shape):
        raise ConfigError(f"{name} must have shape {_show(shape)}, got {_show(value.shape)}")
    return value.detach() if value.requires_grad else value


def writable(
    name: str, value: object, dtypes: Dtypes, shape: tuple[int | str, ...] | None = None
) -> torch.Tensor:
    """Like `readable`, but a write to the result is sure to reach `value`."""
    if isinstance(value, np.ndarray) and not _can_share(value):
        raise ConfigError(f"{name} is written, so it cannot be read-only, reversed or unaligned")
    tensor = readable(name, value, dtypes, shape)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and stride == 0 for size, stride in axes):
        raise ConfigError(f"{name} is written, so it cannot be an expanded view")
    return tensor


def output(
    name: str, buffer: object, dtypes: Dtypes, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """Where a result goes: a new tensor, all of `buffer`, or the start of a larger `buffer`."""
    if buffer is None:
        with as_kernel_error(f"allocating a result of shape {_show(shape)}"):
            return torch.empty(shape, dtype=dtypes[0], device=device)
    tensor = writable(name, buffer, dtypes)
    if tensor.shape == shape:
        return tensor
    count = math.prod(shape)
    if tensor.numel() < count:
        raise ConfigError(f"{name} is too small: it needs {count} elements, got {tensor.numel()}")
    if not tensor.is_contiguous():
        raise ConfigError(f"{name} must be contiguous unless its shape is {_show(shape)}")
    return tensor.view(-1)[:count].view(shape)


def output_buffers(out: object, *names: str) -> tuple[object, ...]:
    """The `out=` of a kernel with several results: one buffer or `None` for each."""
    if out is None:
        return (None,) * len(names)
    if not isinstance(out, tuple | list) or len(out) != len(names):
        raise ConfigError(f"out must be a tuple of {len(names)} buffers: {', '.join(names)}")
    return tuple(out)


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise ConfigError(f"{name} must be an integer, got {value!r}")
    if minimum is not None and number < minimum:
        raise ConfigError(f"{name} must be at least {minimum}, got {number}")
    return number


def _can_share(array: npt.NDArray[Any]) -> bool:
    return array.flags.writeable and array.flags.aligned and all(s >= 0 for s in array.strides)


def _from_numpy(name: str, array: npt.NDArray[Any]) -> torch.Tensor:
    try:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} cannot be used as a tensor: {error}") from None


def _fits(actual: tuple[int, ...], expected: tuple[int | str, ...]) -> bool:
    return len(actual) == len(expected) and all(
        isinstance(want, str) or size == want for size, want in zip(actual, expected, strict=True)
    )


def _show(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"
