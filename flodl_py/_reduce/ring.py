"""Where a host's fold is built: a few slots, reused chunk after chunk so that they stay in cache.

The contributors take turns at each chunk, in the plan's order. A rank that shares this memory adds
its tensors straight in, so they are read once and never copied. The relay adds for the others.
"""

from collections.abc import Iterable, Sequence

from flodl_py._reduce.dtypes import Array, Bytes
from flodl_py._reduce.fold import Fold
from flodl_py._reduce.layout import Chunk, Layout


def slot_bytes(fold: Fold, layout: Layout, chunk_bytes: int, contributors: int) -> int:
    if fold.concatenates:
        return chunk_bytes * max(contributors, 1)
    widening = (fold.sum_dtype(dtype).itemsize // dtype.itemsize for dtype in layout.lanes)
    return chunk_bytes * max(widening, default=1)


class SumRing:
    def __init__(self, memory: Bytes, slot_bytes: int, fold: Fold, chunks: Sequence[Chunk]) -> None:
        self.slots = len(memory) // slot_bytes
        self.slot_bytes = slot_bytes
        self._memory = memory
        self._fold = fold
        self._chunks = chunks

    def add(self, index: int, pieces: Iterable[Bytes], position: int, scale: float) -> bool:
        """Take the turn of the contributor at `position`, whose bytes of the chunk are `pieces`.

        Returns False if they hold a value that an average must not.
        """
        fold, chunk = self._fold, self._chunks[index]
        dtype = fold.input_dtype(chunk.dtype)
        total = self.part(index, position + 1)
        done = position * (chunk.stop - chunk.start) if fold.concatenates else 0
        for piece in pieces:
            values = piece.view(dtype)
            if not fold.add(values, scale, total[done : done + len(values)], first=not position):
                return False
            done += len(values)
        return True

    def part(self, index: int, contributors: int) -> Array:
        """The chunk's slot, as it is after the turns of this many contributors."""
        start, stop, dtype = self._chunks[index]
        sum_dtype = self._fold.sum_dtype(dtype)
        if self._fold.concatenates:
            nbytes = (stop - start) * contributors
        else:
            nbytes = (stop - start) // dtype.itemsize * sum_dtype.itemsize
        base = index % self.slots * self.slot_bytes
        return self._memory[base : base + nbytes].view(sum_dtype)
