"""Single tensors to and from host memory, and questions about their values."""

from collections.abc import Iterable

import torch

from flodl_py._reduce.dtypes import Array
from flodl_py.worker._staging import as_array, as_tensor


def to_host(tensor: torch.Tensor, *, copy: bool = False) -> Array:
    """In C order. Unless `copy`, it may be the tensor's own memory."""
    tensor = tensor.detach().resolve_conj()
    return as_array(tensor.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous())


def overwrite(tensor: torch.Tensor, values: Array) -> None:
    with torch.no_grad():
        tensor.copy_(as_tensor(values))


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    answers = [_dense(tensor).isfinite().all() for tensor in tensors]  # queued before any is read
    return all(map(bool, answers))


def are_zero(tensors: Iterable[torch.Tensor]) -> bool:
    return not any(_dense(tensor).any() for tensor in tensors)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor
