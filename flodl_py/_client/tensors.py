"""The caller's tensors as numpy arrays. torch is touched only if the caller brought it."""

import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from flodl_py._reduce.dtypes import NAMES, Array
from flodl_py._reduce.layout import encode_schema, layout_of
from flodl_py._reduce.packing import Packed
from flodl_py.errors import ConfigError

if TYPE_CHECKING:
    from flodl_py.worker._staging import Staging

Tensor: TypeAlias = Any  # a numpy array or a torch tensor


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_list(tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, list):
        return list(tensors)
    if isinstance(tensors, np.ndarray) or is_torch(tensors):
        return [tensors]  # iterating would give its rows
    if isinstance(tensors, Mapping):
        raise ConfigError("Expected a list of tensors, but got a mapping. Pass its .values().")
    if not isinstance(tensors, Iterable):
        raise ConfigError(f"Expected a list of tensors, but got {type(tensors).__name__}.")
    return list(tensors)


def _dtype_name(index: int, array: Array) -> str:
    name = NAMES.get(array.dtype) or NAMES.get(array.dtype.newbyteorder("="))
    if name is None:
        raise ConfigError(f"Tensor {index} has dtype {array.dtype}, which a round cannot carry.")
    return name


def _checked_array(index: int, value: object, in_place: bool) -> Array:
    if not isinstance(value, np.ndarray | np.generic):  # a scalar is read-only
        raise ConfigError(
            f"Tensor {index} must be a numpy array or a torch tensor, not {type(value).__name__}."
        )
    if in_place and not value.flags.writeable:
        raise ConfigError(f"Tensor {index} is read-only, but the result goes into it. Pass a copy.")
    return np.asarray(value)


class Stager:
    """One for each client, so that its staging is reused from round to round."""

    @cached_property
    def staging(self) -> "Staging":
        from flodl_py.worker._staging import Staging

        return Staging()

    def arrays(self, tensors: list[Tensor], *, fetch: bool, in_place: bool) -> list[Array]:
        """Each tensor in host memory. A device's values are fetched only if they will be sent."""
        arrays, theirs = list(tensors), {}
        for index, tensor in enumerate(tensors):
            if is_torch(tensor):
                theirs[index] = tensor
            else:
                arrays[index] = _checked_array(index, tensor, in_place)
        if theirs:
            staged = self.staging.checked_arrays(theirs, fetch=fetch, in_place=in_place)
            for index, array in zip(theirs, staged, strict=True):
                arrays[index] = array
        return arrays

    def pack(self, tensors: list[Tensor], *, fetch: bool, in_place: bool) -> tuple[bytes, Packed]:
        arrays = self.arrays(tensors, fetch=fetch, in_place=in_place)
        schema = encode_schema(
            [(_dtype_name(i, array), array.shape) for i, array in enumerate(arrays)]
        )
        return schema, Packed(arrays, layout_of(schema))

    def write_back(self, tensors: list[Tensor]) -> None:
        if theirs := list(filter(is_torch, tensors)):
            self.staging.write_back(theirs)


def as_torch(array: Array) -> Tensor:
    from flodl_py.worker._staging import as_tensor

    return as_tensor(array)


def like(array: Array, model: Tensor) -> Tensor:
    """`array` as the same kind of tensor as `model`, on its device."""
    return as_torch(array).to(model.device) if is_torch(model) else array
