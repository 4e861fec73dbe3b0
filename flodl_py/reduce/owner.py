"""The owner of a chunk collects every host's part of it, folds them once, and forgets them."""

from collections.abc import Mapping, Sequence

import numpy as np

from flodl_py.errors import ProtocolError
from flodl_py.reduce.dtypes import U8, Array, Bytes
from flodl_py.reduce.fold import Fold
from flodl_py.reduce.layout import Chunk


class ChunkOwner:
    def __init__(
        self, fold: Fold, chunks: Sequence[Chunk], contributors: Mapping[str, int]
    ) -> None:
        """`contributors` counts each host's contributing ranks, in the order of the fold."""
        self._fold = fold
        self._chunks = chunks
        self._contributors = contributors
        self._parts: dict[int, dict[str, Array | None]] = {}

    def _elements(self, chunk: Chunk, contributors: int) -> int:
        size = chunk.stop - chunk.start
        if self._fold.concatenates:
            return size * contributors
        return size // chunk.dtype.itemsize if contributors else 0

    def add(self, host: str, index: int, payload: Bytes | None) -> Bytes | None:
        """The chunk's result, if this was its last part. May raise SumOverflowError."""
        if host not in self._contributors or index >= len(self._chunks):
            raise ProtocolError(f"A part of chunk {index} is not in the plan.")
        chunk = self._chunks[index]
        dtype = self._fold.part_dtype(chunk.dtype)
        expected = self._elements(chunk, self._contributors[host]) * dtype.itemsize
        if (size := 0 if payload is None else len(payload)) != expected:
            raise ProtocolError(f"A part of chunk {index} must be {expected} bytes, but is {size}.")
        parts = self._parts.setdefault(index, {})
        parts[host] = None if payload is None else payload.view(dtype)
        if len(parts) < len(self._contributors):
            return None
        del self._parts[index]
        ordered = [part for name in self._contributors if (part := parts[name]) is not None]
        elements = self._elements(chunk, sum(self._contributors.values()))
        result = np.empty(elements, self._fold.result_dtype(chunk.dtype))
        self._fold.finish(ordered, chunk.dtype, result)
        return result.view(U8)
