"""Bytes that are only ever appended to. A large spool is a file, which the driver provides."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate, chain
from typing import Protocol

import numpy as np

from flodl_py._localsgd.lazy_array import Values, byte_pieces
from flodl_py._reduce.dtypes import U8, Bytes, DType


class Spool(Protocol):
    """One thread appends, and any may read."""

    @property
    def size(self) -> int: ...

    def append(self, pieces: Iterable[Bytes]) -> int:
        """Returns their offset."""

    def read(self, offset: int, nbytes: int) -> Bytes: ...

    def array(self, offset: int, dtype: DType, shape: tuple[int, ...]) -> Values: ...


class MemorySpool:
    def __init__(self) -> None:
        self._data = bytearray()

    @property
    def size(self) -> int:
        return len(self._data)

    def append(self, pieces: Iterable[Bytes]) -> int:
        start = self.size
        for piece in pieces:
            self._data += piece.data
        return start

    def read(self, offset: int, nbytes: int) -> Bytes:
        return np.frombuffer(self._data[offset : offset + nbytes], U8)

    def array(self, offset: int, dtype: DType, shape: tuple[int, ...]) -> Values:
        return self.read(offset, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def copy_to(spool: Spool, arrays: Mapping[str, Values]) -> dict[str, Values]:
    """The same arrays, which then stay as they are now."""
    first = spool.append(chain.from_iterable(map(byte_pieces, arrays.values())))
    offsets = accumulate((each.nbytes for each in arrays.values()), initial=first)
    pairs = zip(arrays.items(), offsets, strict=False)
    return {name: spool.array(at, each.dtype, each.shape) for (name, each), at in pairs}
