"""The sparse wire: the largest 128 of each block of 4,096 values, as one of two magnitudes.

A block takes 160 bytes, and a shorter last one keeps the same share of its values:

- Two f32 magnitudes, the low one first.
- A byte for each kept value, in order of position. It has the position's low six bits, a bit for
  the high magnitude, and a bit for the sign.
- The positions' upper bits in Elias-Fano form: kept value `i` sets bit `i + (position >> 6)`.

Zeros are never kept, so a block that is already sparse passes unchanged, at any scale.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flodl_py._reduce.codecs import SumOverflowError
from flodl_py._reduce.dtypes import F32, U8, Array, Bytes
from flodl_py.errors import ProtocolError

BLOCK = 4096
ONE_IN = 32
LOW_BITS = 6
LOW_MASK = (1 << LOW_BITS) - 1
HEAD_BYTES = 2 * F32.itemsize
# A value's key is its magnitude's top bits over its position, so no two tie, and selecting keys
# finds the positions too.
MAGNITUDE_MASK = 0x7FFFFFFF & -BLOCK

_POSITIONS = np.arange(BLOCK, dtype=np.int32)
_CACHED_BLOCKS = 16  # whose keys are made and selected at a time


class Blocks(NamedTuple):
    """A run of blocks of one width."""

    start: int  # of the first, in values
    rows: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.width

    @property
    def kept(self) -> int:
        return -(-self.width // ONE_IN)

    @property
    def bitmap_bytes(self) -> int:
        return -(-(self.kept + (self.width - 1 >> LOW_BITS)) // 8)

    @property
    def nbytes(self) -> int:
        return self.rows * (HEAD_BYTES + self.kept + self.bitmap_bytes)


def blocks_of(count: int) -> Iterator[Blocks]:
    rows, tail = divmod(count, BLOCK)
    if rows:
        yield Blocks(0, rows, BLOCK)
    if tail:
        yield Blocks(count - tail, 1, tail)


class Sparse:
    def nbytes(self, count: int) -> int:
        return sum(blocks.nbytes for blocks in blocks_of(count))

    def encode(self, values: Array) -> Bytes:
        payload, is_finite = pack(values)
        if not is_finite:
            raise SumOverflowError
        return payload

    def decode(self, payload: Bytes, count: int) -> Array:
        values = np.zeros(count, F32)
        for blocks in blocks_of(count):
            records, payload = payload[: blocks.nbytes], payload[blocks.nbytes :]
            _unpack(records.reshape(blocks.rows, -1), blocks, values[blocks.start : blocks.stop])
        return values


@np.errstate(all="ignore")
def pack(values: Array) -> tuple[Bytes, bool]:
    """The payload, and whether it is finite. If not, neither is what it decodes to."""
    pieces, is_finite = [np.empty(0, U8)], True
    for blocks in blocks_of(len(values)):
        flat = values[blocks.start : blocks.stop]
        positions = _select(flat.reshape(blocks.rows, -1), blocks.kept)
        is_kept = positions < BLOCK
        chosen = flat.take((positions & BLOCK - 1) + _starts(blocks.rows, blocks.width))
        levels, is_high = _levels(np.abs(chosen) * is_kept, is_kept)
        codes = positions.astype(U8) & LOW_MASK
        codes |= is_high.view(U8) * np.uint8(0x40) | (chosen < 0).view(U8) * np.uint8(0x80)
        bitmap = _bitmap(positions, is_kept, blocks)
        pieces.append(np.hstack([levels.view(U8), codes * is_kept, bitmap]).reshape(-1))
        is_finite &= bool(np.isfinite(levels).all())
    return np.concatenate(pieces), is_finite


def _starts(rows: int, width: int) -> Array:
    return np.arange(0, rows * width, width)[:, None]


def _select(rows: Array, kept: int) -> Array:
    """Each row's positions in rising order. Those of zeros come last, with BLOCK added."""
    width = rows.shape[1]
    largest = np.empty((len(rows), kept), np.int32)
    for start in range(0, len(rows), _CACHED_BLOCKS):
        keys = rows[start : start + _CACHED_BLOCKS].view(np.int32) & MAGNITUDE_MASK
        keys |= _POSITIONS[:width]
        keys.partition(width - kept)
        largest[start : start + _CACHED_BLOCKS] = keys[:, width - kept :]
    positions: Array = largest & BLOCK - 1 | (largest < BLOCK) * np.int32(BLOCK)
    positions.sort()
    return positions


def _levels(magnitudes: Array, is_kept: Array) -> tuple[Array, Array]:
    """The means of those up to the mean and of those above it, and which are above.

    In f64 a sum cannot overflow and is exact for equal values, so two magnitudes come back as such.
    """
    wide = magnitudes.astype(np.float64)
    marks = is_kept.astype(np.float64)
    is_high = wide > _mean(wide, marks)
    high_marks = is_high.astype(np.float64)
    marks -= high_marks
    return np.hstack([_mean(wide, marks), _mean(wide, high_marks)]).astype(F32), is_high


def _mean(rows: Array, marks: Array) -> Array:
    means: Array = np.einsum("ij,ij->i", rows, marks) / np.maximum(np.einsum("ij->i", marks), 1)
    return means[:, None]


def _bitmap(positions: Array, is_kept: Array, blocks: Blocks) -> Bytes:
    width = blocks.kept + (2 * BLOCK >> LOW_BITS)  # zeros are written too, as unset bits
    bits = np.zeros(blocks.rows * width, bool)
    places = (positions >> LOW_BITS) + _POSITIONS[: blocks.kept]
    bits[places + _starts(blocks.rows, width)] = is_kept
    used = bits.reshape(-1, width)[:, : 8 * blocks.bitmap_bytes]
    return np.packbits(used, axis=1, bitorder="little")


def _unpack(records: Bytes, blocks: Blocks, out: Array) -> None:
    codes_end = HEAD_BYTES + blocks.kept
    bits = np.unpackbits(records[:, codes_end:], axis=1, bitorder="little").view(bool)
    counts = bits.sum(axis=1)
    if counts.max() > blocks.kept:
        raise ProtocolError(f"A sparse block holds {blocks.kept} values, but marks {counts.max()}.")
    is_kept = _POSITIONS[: blocks.kept] < counts[:, None]
    places = np.zeros(is_kept.shape, np.intp)
    places[is_kept] = np.flatnonzero(bits)
    places -= _starts(*bits.shape) + _POSITIONS[: blocks.kept]
    codes = records[:, HEAD_BYTES:codes_end]
    positions = (places << LOW_BITS | codes & LOW_MASK) * is_kept
    if positions.max() >= blocks.width:
        raise ProtocolError(f"A sparse block of {blocks.width} values has a position past its end.")
    levels = records[:, :HEAD_BYTES].copy().view(F32)
    values = np.hstack([levels, -levels]).take((codes >> LOW_BITS) + _starts(blocks.rows, 4))
    out[(positions + _starts(blocks.rows, blocks.width))[is_kept]] = values[is_kept]
