"""Flat arrays in temporary files, for a process that has room for only a part of the model."""

import weakref

import numpy as np

from flodl_py._reduce.dtypes import U8, Array, DType
from flodl_py._training.spool import Spool


class FileVector:
    """Zeros until it is written. Any thread may use it."""

    def __init__(self, spool: Spool, size: int, dtype: DType) -> None:
        self._spool, self._size, self._dtype = spool, size, np.dtype(dtype)
        self._offset = spool.reserve(size * self._dtype.itemsize)

    def __getitem__(self, span: slice, /) -> Array:
        offset, count = self._locate(span)
        return self._spool.read(offset, count * self._dtype.itemsize).view(self._dtype)

    def __setitem__(self, span: slice, values: Array, /) -> None:
        offset, count = self._locate(span)
        values = np.ascontiguousarray(values, self._dtype).reshape(count)
        self._spool.overwrite(offset, values.view(U8))

    def _locate(self, span: slice) -> tuple[int, int]:
        start, stop, _ = span.indices(self._size)
        return self._offset + start * self._dtype.itemsize, max(stop - start, 0)


class Copies:
    """Vectors that are made and dropped together. They share files, which go with the last."""

    def __init__(self, file_bytes: int) -> None:
        self._file_bytes = file_bytes
        self._latest: weakref.ref[Spool] | None = None

    def of(self, values: Array) -> FileVector:
        spool = self._latest() if self._latest else None
        if spool is None or spool.size >= self._file_bytes:
            self._latest = weakref.ref(spool := Spool())
        vector = FileVector(spool, len(values), values.dtype)
        vector[:] = values
        return vector
