"""Sends a parcel from one rank to others, leaving out every array that they already have.

Receivers collect it apart from their model, so a donor that dies leaves nothing half loaded.
"""

import math
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
import xxhash

from flodl_py._base.limits import MIB
from flodl_py._reduce.dtypes import BY_NAME, U8, Array, Bytes
from flodl_py._training.link import Link
from flodl_py._training.state import Header, Parcel

PIECE_BYTES = 64 * MIB  # in one round, which bounds what a bystander must hold


class Entry(msgspec.Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    digest: int

    @staticmethod
    def of(array: Array) -> "Entry":
        return Entry(array.dtype.name, array.shape, xxhash.xxh3_64_intdigest(_bytes(array).data))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BY_NAME[self.dtype].itemsize


class Contents(msgspec.Struct, frozen=True):
    header: Header
    entries: dict[str, Entry]


def _bytes(array: Array) -> Bytes:
    return array.reshape(-1).view(U8)


def announce(link: Link, donor: int, parcel: Parcel | None) -> Contents:
    """Only the donor passes a parcel."""
    text = b""
    if parcel:
        entries = {name: Entry.of(array) for name, array in parcel.arrays.items()}
        text = msgspec.msgpack.encode(Contents(parcel.header, entries))
    size = np.array([len(text)], np.int64)
    link.call("broadcast", [size], root=donor)
    buffer = np.frombuffer(text, U8) if parcel else np.empty(size[0], U8)
    link.call("broadcast", [buffer], root=donor)
    return msgspec.msgpack.decode(buffer.data, type=Contents)


def deliver(
    link: Link, donor: int, contents: Contents, held: Mapping[str, Array], wanted: list[str]
) -> tuple[dict[str, Array], tuple[int, ...]]:
    """The `wanted` arrays, from among those `held` or from the donor, and who saw it through."""
    entries = contents.entries
    arrays = {n: held[n] for n in wanted if n in held and Entry.of(held[n]) == entries[n]}
    lacking = {
        n: np.empty(entries[n].shape, BY_NAME[entries[n].dtype]) for n in wanted if n not in arrays
    }
    asked = np.array([name in lacking for name in entries], bool)
    outcome = link.call("or", [asked])
    ours = held if link.rank == donor else lacking
    sizes = {name: entries[name].nbytes for name, flag in zip(entries, asked, strict=True) if flag}
    for spans in _rounds(sizes):
        pieces = [
            _bytes(ours[name])[start:stop] if name in ours else np.empty(stop - start, U8)
            for name, start, stop in spans
        ]
        outcome = link.call("broadcast", pieces, root=donor)
    return arrays | lacking, outcome.ranks


def _rounds(sizes: Mapping[str, int]) -> Iterator[list[tuple[str, int, int]]]:
    spans, room = [], PIECE_BYTES
    for name, size in sizes.items():
        start = 0
        while start < size:
            stop = min(start + room, size)
            spans.append((name, start, stop))
            room, start = room - (stop - start), stop
            if not room:
                yield spans
                spans, room = [], PIECE_BYTES
    if spans:
        yield spans
