"""Copying part of a stored tensor into a new array, in bounded memory.

The safetensors package maps a whole file, so slicing columns makes all of it resident. Here long
runs are read straight into the result, and short ones, for which a system call each would be
several times slower, are copied out of a small mapping that moves along the tensor.
"""

import math
import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from flodl_py.placement._errors import CheckpointError
from flodl_py.placement._files import opened
from flodl_py.placement._header import StoredTensor, file_version
from flodl_py.placement._placements import Shape

MAX_THREADS = 4  # each holds a window, or half of one and two copies: under 100 MiB in all
WINDOW_BYTES = 16 << 20  # the most of a file that one thread has mapped
PIECE_BYTES = 16 << 20  # a larger result is shared among the threads
MIN_THREADED_BYTES = 256 << 10  # for less, passing the GIL around costs more than the copy
HUGE_PAGE_BYTES = 2 << 20
LONG_RUN_BYTES = 128 << 10  # from here on, a system call costs little beside its copy

Array: TypeAlias = NDArray[Any]
Picks: TypeAlias = tuple[Sequence[int], ...]  # per axis, a range of step 1 or a list of positions


@dataclass(frozen=True)
class TensorPart:
    """The positions to take along each axis of a stored tensor."""

    tensor: StoredTensor
    dtype: np.dtype[Any]
    picks: Picks

    @classmethod
    def whole(cls, tensor: StoredTensor) -> Self:
        return cls(tensor, tensor.dtype, tuple(range(length) for length in tensor.shape))

    def take(self, axis: int, positions: Sequence[int]) -> Self:
        """Narrow one axis further. `positions` count within this part."""
        held = self.picks[axis]
        if isinstance(positions, range):
            kept = held[positions.start : positions.stop]
        else:
            kept = [held[position] for position in positions]
        return replace(self, picks=(*self.picks[:axis], kept, *self.picks[axis + 1 :]))

    @property
    def shape(self) -> Shape:
        return tuple(len(pick) for pick in self.picks)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        return read_parts([self])[0]


def read_parts(parts: Sequence[TensorPart]) -> list[Array]:
    """Large reads run on a few threads, which spend their time outside the GIL."""
    arrays = [_allocate(part) for part in parts]
    pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1), "flodl-read")
    try:
        running = []
        for part, array in zip(parts, arrays, strict=True):
            if array.nbytes >= MIN_THREADED_BYTES:
                running += [pool.submit(_fill, *piece) for piece in _pieces(part, array)]
            elif array.size:
                _fill(part, array)
        for future in running:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return arrays


def _allocate(part: TensorPart) -> Array:
    if not part.nbytes or part.nbytes % HUGE_PAGE_BYTES:
        return np.empty(part.shape, part.dtype)
    # Unaligned ends would be faulted in 4 KiB at a time, which takes a quarter of a load. This
    # stays with malloc, and not mmap, so that memory which the process has freed is used again.
    memory = np.empty(part.nbytes + HUGE_PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE_BYTES
    return memory[start : start + part.nbytes].view(part.dtype).reshape(part.shape)


def _pieces(part: TensorPart, out: Array) -> Iterator[tuple[TensorPart, Array]]:
    rows = max(1, PIECE_BYTES // out[0].nbytes)
    for start in range(0, len(out), rows):
        yield part.take(0, range(start, start + rows)), out[start : start + rows]


def _fill(part: TensorPart, out: Array) -> None:
    tensor = part.tensor
    # As plain integers, since numpy copies those fastest and never alters a NaN's bits.
    words = out.view(f"u{out.itemsize}")
    try:
        with opened(tensor.path, CheckpointError) as file:
            if file_version(file) != tensor.file_version:
                raise EOFError
            _gather(file.fileno(), tensor.offset, tensor.shape, part.picks, words)
    except EOFError:
        raise CheckpointError(
            f"{tensor.path}: changed before tensor {tensor.name!r} was read; "
            "load it once its writer has finished"
        ) from None
    except CheckpointError as error:
        raise CheckpointError(f"{error} (while reading tensor {tensor.name!r})") from None


def _gather(fd: int, offset: int, shape: Shape, picks: Picks, out: Array) -> None:
    """Fill `out` with `picks` of the array of this shape that starts at `offset`."""
    first = _start_of_single_run(shape, picks)
    if first is not None:
        _read_into(fd, offset + first * out.itemsize, out)
        return

    row_shape, row_picks = shape[1:], picks[1:]
    row_bytes = math.prod(row_shape) * out.itemsize
    rows_are_long_runs = (
        out[0].nbytes >= LONG_RUN_BYTES and _start_of_single_run(row_shape, row_picks) is not None
    )
    makes_copies = not all(isinstance(pick, range) for pick in picks)
    window_bytes = WINDOW_BYTES // 2 if makes_copies else WINDOW_BYTES
    if rows_are_long_runs or row_bytes > window_bytes:
        for slot, row in enumerate(picks[0]):
            _gather(fd, offset + row * row_bytes, row_shape, row_picks, out[slot, ...])
        return

    slices = [slice(p.start, p.stop) if isinstance(p, range) else slice(None) for p in row_picks]
    lists = {axis: np.array(p) for axis, p in enumerate(row_picks, 1) if not isinstance(p, range)}
    for span, rows, slots in _batches(picks[0], window_bytes // row_bytes):
        window = _window(fd, offset + span.start * row_bytes, len(span) * row_bytes)
        block = window.view(out.dtype).reshape(len(span), *row_shape)[rows, *slices]
        for axis, positions in lists.items():
            block = block[(slice(None),) * axis + (positions,)]
        out[slots] = block
        del window, block  # unmaps this window before the next is mapped


def _start_of_single_run(shape: Shape, picks: Picks) -> int | None:
    """The flat position of the first element, if the picked ones lie back to back."""
    first = 0
    spans_rows = False
    for length, pick in zip(shape, picks, strict=True):
        if len(pick) > 1 and not isinstance(pick, range):
            return None
        if spans_rows and len(pick) < length:
            return None
        spans_rows |= len(pick) > 1
        first = first * length + pick[0]
    return first


def _batches(
    rows: Sequence[int], rows_per_window: int
) -> Iterator[tuple[range, slice | Array, slice | Array]]:
    """Yield, in file order: a span of stored rows, those wanted of it, and their slots."""
    if isinstance(rows, range):
        for slot in range(0, len(rows), rows_per_window):
            slots = slice(slot, slot + rows_per_window)
            yield rows[slots], slice(None), slots
        return
    stored = np.array(rows)
    order = np.argsort(stored)
    window_starts = np.flatnonzero(np.diff(stored[order] // rows_per_window)) + 1
    for batch in np.split(order, window_starts):
        wanted = stored[batch]
        yield range(wanted[0], wanted[-1] + 1), wanted - wanted[0], batch


def _window(fd: int, offset: int, nbytes: int) -> Array:
    lead = offset % mmap.ALLOCATIONGRANULARITY
    try:
        mapping = mmap.mmap(fd, lead + nbytes, access=mmap.ACCESS_READ, offset=offset - lead)
    except (OSError, ValueError):
        # Some FUSE and network file systems cannot map. A file that has shrunk fails here too.
        window = np.empty(nbytes, np.uint8)
        _read_into(fd, offset, window)
        return window
    return np.frombuffer(mapping, np.uint8, offset=lead)


def _read_into(fd: int, offset: int, out: Array) -> None:
    unfilled = out.reshape(-1).data.cast("B")
    while unfilled:
        count = os.preadv(fd, [unfilled[: 1 << 30]], offset)  # some systems refuse 2 GiB at once
        if count == 0:
            raise EOFError
        unfilled = unfilled[count:]
        offset += count
