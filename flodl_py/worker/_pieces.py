"""A tensor's values in host memory, with no large copy."""

from collections.abc import Iterator

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from flodl_py._reduce.dtypes import Array, DType
from flodl_py.worker._staging import _DTYPES
from flodl_py.worker._values import to_host


def dtype_of(tensor: torch.Tensor) -> DType | None:
    """None unless the tensor holds values that an array can."""
    return None if tensor.is_meta or tensor.is_nested else _DTYPES.get(tensor.dtype)


def view_of(tensor: torch.Tensor) -> Array | None:
    """Of its own memory, if that is in C order on the host. It is good until the tensor is resized.

    Through DLPack, since `numpy()` would forbid resizing for good.
    """
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not (is_plain and tensor.is_cpu and tensor.is_contiguous()):
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    raw = from_dlpack(to_dlpack(tensor.detach().view(-1).view(torch.uint8)))
    return raw.numpy().view(_DTYPES[tensor.dtype]).reshape(tensor.shape)


def host_pieces(tensor: torch.Tensor, nbytes: int) -> Iterator[Array]:
    """Copies of at most `nbytes` each, in C order. A sparse tensor is made dense as a whole."""
    tensor = tensor.detach().to_dense()
    if tensor.nbytes <= nbytes:
        yield to_host(tensor, copy=True)
    elif rows := nbytes // tensor[0].nbytes:
        for start in range(0, len(tensor), rows):
            yield to_host(tensor[start : start + rows], copy=True)
    else:
        for index in range(len(tensor)):
            yield from host_pieces(tensor[index], nbytes)
