"""Where a host's fold is built: in a ring of slots that stay in cache, or in the result itself.

The contributors take turns at each chunk, in the plan's order. A rank that shares this memory adds
its tensors straight in, so they are read once and never copied. The relay adds for the others.
"""

from collections.abc import Iterable

from msgspec import Struct

from flodl_py._reduce.dtypes import Array, Bytes
from flodl_py._reduce.fold import Fold
from flodl_py._reduce.layout import Chunk, Layout


class Turn(Struct, frozen=True, array_like=True):
    """One contributor's part in a fold."""

    position: int  # among the host's contributors
    scale: float
    slot_bytes: int  # of the ring, or 0 for a fold in the result
    base: int = 0  # in the result
    finishes: bool = False  # it is the last, and leaves the mean in place of the sum


def slot_bytes(fold: Fold, layout: Layout, chunk_bytes: int, contributors: int) -> int:
    if fold.concatenates:
        return chunk_bytes * max(contributors, 1)
    widening = (fold.sum_dtype(dtype).itemsize // dtype.itemsize for dtype in layout.lanes)
    return chunk_bytes * max(widening, default=1)


def ring_part(
    memory: Bytes, slot_bytes: int, fold: Fold, index: int, chunk: Chunk, contributors: int
) -> Array:
    """The chunk's slot, as it is after the turns of this many contributors."""
    sum_dtype = fold.sum_dtype(chunk.dtype)
    if fold.concatenates:
        nbytes = (chunk.stop - chunk.start) * contributors
    else:
        nbytes = chunk.elements * sum_dtype.itemsize
    base = index % (len(memory) // slot_bytes) * slot_bytes
    return memory[base : base + nbytes].view(sum_dtype)


def take_turn(
    memory: Bytes, fold: Fold, turn: Turn, index: int, chunk: Chunk, pieces: Iterable[Bytes]
) -> bool:
    """Add a contributor's bytes of the chunk. False if they hold what an average must not.

    Call with numpy's floating-point warnings off. May raise SumOverflowError.
    """
    dtype, done = fold.input_dtype(chunk.dtype), 0
    if turn.slot_bytes:
        total = ring_part(memory, turn.slot_bytes, fold, index, chunk, turn.position + 1)
        done = turn.position * (chunk.stop - chunk.start) if fold.concatenates else 0
    else:
        total = memory[turn.base + chunk.start : turn.base + chunk.stop].view(dtype)
    for piece in pieces:
        values = piece.view(dtype)
        place = total if len(values) == len(total) else total[done : done + len(values)]
        if not fold.add(values, turn.scale, place, first=not turn.position):
            return False
        done += len(values)
    if turn.finishes:
        fold.finish([total], dtype, total)
    return True
