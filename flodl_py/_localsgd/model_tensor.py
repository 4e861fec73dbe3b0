"""A model as the weights see it, whether it is torch's or the simulator's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from flodl_py._localsgd.lazy_array import Values
from flodl_py._reduce.dtypes import COMPLEX, F32, FLOATS, NARROW_FLOATS, Array, DType


@dataclass(eq=False)
class ModelTensor(ABC):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    is_weight: bool  # a parameter that can have a gradient; the others are treated as buffers

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def wide(self) -> DType:
        return F32 if self.dtype in NARROW_FLOATS else self.dtype

    @property
    def is_averaged(self) -> bool:
        return self.dtype in FLOATS or self.dtype in COMPLEX

    @property
    @abstractmethod
    def is_trainable(self) -> bool: ...

    @abstractmethod
    def read(self) -> Values:
        """It may be the tensor's own memory."""

    @abstractmethod
    def overwrite(self, values: Values) -> None: ...


class Piece(NamedTuple):
    item: ModelTensor
    rows: slice | None  # None for all of it
    start: int  # in the fragment


@dataclass(eq=False, frozen=True)
class Fragment:
    """A part of the model as one vector, with zeros in any gaps between its pieces."""

    dtype: DType  # as wide as an anchor
    span: slice  # of its flat buffer
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)


class Vector(Protocol):
    """A flat array, or one in a file. So what is changed must be assigned back."""

    def __getitem__(self, span: slice, /) -> Array: ...

    def __setitem__(self, span: slice, values: Array, /) -> None: ...


class Model(Protocol):
    @property
    def items(self) -> Mapping[str, ModelTensor]: ...

    @property
    def absent(self) -> Collection[ModelTensor]:
        """The script has replaced these, or has not made them yet, and a copy stands in."""

    @property
    def trainable(self) -> frozenset[str]:
        """The very same object, for as long as it does not change."""

    @property
    def written(self) -> Collection[str]:
        """The weights that the script has lately written to between steps."""

    def zeros(self, size: int, dtype: DType) -> Vector:
        """For what is kept beside the weights."""

    def keep(self, values: Array) -> Vector:
        """These themselves, or a copy out of memory, for as long as a window lasts."""

    def read(self, fragment: Fragment, out: Array) -> None: ...

    def read_sparse(self, fragment: Fragment, old: Array) -> Array:
        """What the sparse wire keeps of its change since `old`."""

    def write(self, fragment: Fragment, values: Array) -> None: ...

    def rebase(self, fragment: Fragment, old: Array, new: Array) -> None:
        """Put its change since `old` on top of `new`."""
