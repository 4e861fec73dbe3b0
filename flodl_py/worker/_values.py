"""Single tensors to and from host memory, and questions about their values."""

from collections.abc import Iterable

import torch

from flodl_py._reduce.dtypes import Array
from flodl_py.worker._staging import as_array, as_tensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def to_host(tensor: torch.Tensor, *, copy: bool = False) -> Array:
    """In C order. Unless `copy`, it may be the tensor's own memory."""
    tensor = tensor.detach().resolve_conj()
    return as_array(tensor.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous())


def overwrite(tensor: torch.Tensor, values: Array) -> None:
    # An expanded tensor has one value along each axis of stride 0.
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor[once].copy_(as_tensor(values)[once])


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Of their bits."""
    reals = (torch.view_as_real(x) if x.is_complex() else x for x in map(torch.detach, tensors))
    words = (real.view(_WORDS[real.element_size()]) for real in reals)
    sums = [each.sum(dtype=each.dtype) for each in words]  # queued before any is read
    return list(map(int, sums))


@torch.no_grad()
def is_copy_of(copy: torch.Tensor, weight: torch.Tensor) -> bool:
    """As far as the weight's dtype can tell. Zeros would match any momentum that has not moved."""
    is_alike = copy.shape == weight.shape and copy.is_floating_point() and not copy.is_sparse
    return is_alike and torch.equal(copy.to(weight), weight) and bool(weight.any())


@torch.no_grad()
def update_copy(copy: torch.Tensor, weight: torch.Tensor) -> None:
    """Where the weight has not changed, a wider copy keeps its further digits."""
    values = weight.to(copy.device)
    copy.copy_(torch.where(copy.to(weight.dtype) == values, copy, values))


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    answers = [_dense(tensor).isfinite().all() for tensor in tensors]  # queued before any is read
    return all(map(bool, answers))


def are_zero(tensors: Iterable[torch.Tensor]) -> bool:
    return not any(_dense(tensor).any() for tensor in tensors)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor
