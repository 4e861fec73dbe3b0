"""A model as the weights see it, whether it is torch's or the simulator's."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from flodl_py._reduce.dtypes import COMPLEX, F32, FLOATS, NARROW_FLOATS, Array, DType


@dataclass
class ModelTensor(ABC):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    is_weight: bool  # a parameter that can have a gradient; the others are treated as buffers

    @property
    def wide(self) -> DType:
        return F32 if self.dtype in NARROW_FLOATS else self.dtype

    @property
    def is_averaged(self) -> bool:
        return self.dtype in FLOATS or self.dtype in COMPLEX

    @property
    def is_present(self) -> bool:
        """Otherwise the script has replaced it, or has not made it yet, and a copy stands in."""
        return True

    @property
    @abstractmethod
    def is_trainable(self) -> bool: ...

    @abstractmethod
    def read(self) -> Array:
        """In C order. It may be the tensor's own memory."""

    @abstractmethod
    def overwrite(self, values: Array) -> None: ...


class Model(Protocol):
    @property
    def items(self) -> Mapping[str, ModelTensor]: ...

    @property
    def written(self) -> Collection[str]:
        """The weights that the script has lately written to between steps."""

    def stage(self, items: Sequence[Any], *, fetch: bool) -> list[Array]:
        """These of its items in host memory, until the next call. With their values if `fetch`."""

    def write_back(self, items: Sequence[Any]) -> None:
        """After their staged arrays were written."""
