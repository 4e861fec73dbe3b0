"""Sends a snapshot from one rank to others, leaving out every array that they already have.

Receivers collect it apart from their model, so a donor that dies leaves nothing half loaded.
"""

import math
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

import msgspec
import numpy as np
import xxhash

from flodl_py._base.limits import KIB, MIB
from flodl_py._localsgd.actions import OpenSpool, RunRound
from flodl_py._localsgd.lazy_array import Values, byte_pieces
from flodl_py._localsgd.snapshot import EXTRA, MODEL, Header, TrainingSnapshot
from flodl_py._localsgd.spool import Spool
from flodl_py._protocol.records import Outcome
from flodl_py._reduce.dtypes import BY_NAME, NAMES, U8, Bytes

Run: TypeAlias = Callable[[RunRound], Awaitable[Outcome]]

# In one round. They grow from the first, so that a slow link shows soon and a break costs little.
FIRST_PIECE_BYTES, PIECE_BYTES = 256 * KIB, 4 * MIB


class Entry(msgspec.Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    digest: int

    @staticmethod
    def of(values: Values) -> "Entry":
        digest = xxhash.xxh3_64()
        for piece in byte_pieces(values):
            digest.update(piece.data)
        return Entry(NAMES[values.dtype], values.shape, digest.intdigest())

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BY_NAME[self.dtype].itemsize


class Contents(msgspec.Struct, frozen=True):
    header: Header
    entries: dict[str, Entry]

    @staticmethod
    def of(snapshot: TrainingSnapshot) -> "Contents":
        return Contents(snapshot.header, {n: Entry.of(x) for n, x in snapshot.arrays.items()})


class Download:
    """What has come of some arrays. It outlasts a break, and a change of donor."""

    def __init__(self) -> None:
        self._spool: Spool | None = None
        self._spans: dict[Entry, tuple[int, int]] = {}  # the offset, and the bytes that have come

    def lacks(self, entry: Entry) -> int:
        """Bytes, at its end. Only the spool's last array can go on where it broke off."""
        offset, nbytes = self._spans.get(entry, (0, 0))
        is_usable = nbytes == entry.nbytes or (self._spool and offset + nbytes == self._spool.size)
        return entry.nbytes - nbytes if is_usable else entry.nbytes

    async def make_room(self, nbytes: int) -> None:
        if nbytes and self._spool is None:
            self._spool = await OpenSpool(nbytes)

    def add(self, spans: list[tuple[Entry, int, Bytes]]) -> None:
        """Each is of an array, from a start on."""
        if self._spool is None:
            return
        offset = self._spool.append(data for _, _, data in spans)
        for entry, start, data in spans:
            self._spans[entry] = offset - start, start + len(data)
            offset += len(data)

    def array(self, entry: Entry) -> Values:
        dtype = BY_NAME[entry.dtype]
        if self._spool is None or not entry.nbytes:
            return np.empty(entry.shape, dtype)
        return self._spool.array(self._spans[entry][0], dtype, entry.shape)


def digest_of_result(snapshot: TrainingSnapshot) -> int:
    """Of what all ranks must end with."""
    entries = [
        Entry.of(x) for name, x in snapshot.arrays.items() if name.startswith((MODEL, EXTRA))
    ]
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode((entries, snapshot.header.extra)))


async def send(
    run: Run, donor: int, contents: Contents, arrays: Mapping[str, Values]
) -> tuple[int, ...]:
    """The donor's side. Returns the ranks that saw it through."""
    text = np.frombuffer(zlib.compress(msgspec.msgpack.encode(contents)), U8)
    for array in (np.array([len(text)], np.int64), text):
        await run(RunRound("broadcast", [array], root=donor))
    tails = np.zeros(len(contents.entries), np.int64)
    outcome = await run(RunRound("max", [tails]))
    asked = ((arrays[name], int(tail)) for name, tail in zip(contents.entries, tails, strict=True))
    stream = _Stream(piece for values, tail in asked if tail for piece in _tail(values, tail))
    for nbytes in piece_sizes(int(tails.sum())):
        outcome = await run(RunRound("broadcast", [stream.read(nbytes)], root=donor))
    return outcome.ranks


async def hear_contents(run: Run, donor: int) -> Contents:
    size = np.zeros(1, np.int64)
    await run(RunRound("broadcast", [size], root=donor))
    text = np.empty(size[0], U8)
    await run(RunRound("broadcast", [text], root=donor))
    return msgspec.msgpack.decode(zlib.decompress(text.data), type=Contents)


async def receive(
    run: Run,
    donor: int,
    contents: Contents,
    held: Mapping[str, Values],
    wanted: list[str],
    download: Download,
) -> tuple[dict[str, Values], tuple[int, ...]]:
    """The `wanted` arrays, from among those `held` or from the donor, and who saw it through."""
    entries = contents.entries
    arrays = {n: held[n] for n in wanted if n in held and Entry.of(held[n]) == entries[n]}
    # Equal arrays come once. One that broke off is finished first, or else begun again.
    names = {entries[name]: name for name in wanted if name not in arrays}
    lacks = {name: download.lacks(entry) for entry, name in names.items()}
    missing = [name for name in entries if lacks.get(name)]
    own = {name: entries[name].nbytes for name in missing} | {n: lacks[n] for n in missing[:1]}
    await download.make_room(sum(own.values()))
    tails = np.array([own.get(name, 0) for name in entries], np.int64)
    outcome = await run(RunRound("max", [tails]))
    for spans in _rounds(entries, tails.tolist()):
        data, kept, at = np.empty(sum(nbytes for _, _, nbytes in spans), U8), [], 0
        outcome = await run(RunRound("broadcast", [data], root=donor))
        for name, start, nbytes in spans:
            skip = max(entries[name].nbytes - own.get(name, 0) - start, 0)  # what others asked for
            if skip < nbytes:
                kept.append((entries[name], start + skip, data[at + skip : at + nbytes]))
            at += nbytes
        download.add(kept)
    fetched = {name: download.array(entries[name]) for name in wanted if name not in arrays}
    return arrays | fetched, outcome.ranks


def piece_sizes(total: int) -> Iterator[int]:
    nbytes = min(FIRST_PIECE_BYTES, PIECE_BYTES)
    while total:
        yield min(nbytes, total)
        total, nbytes = max(total - nbytes, 0), min(2 * nbytes, PIECE_BYTES)


def _rounds(entries: Mapping[str, Entry], tails: list[int]) -> Iterator[list[tuple[str, int, int]]]:
    """For each, the arrays that it has a part of, with that part's start and length."""
    asked, name, left = zip(entries, tails, strict=True), "", 0
    for room in piece_sizes(sum(tails)):
        spans = []
        while room:
            while not left:
                name, left = next(asked)
            spans.append((name, entries[name].nbytes - left, nbytes := min(left, room)))
            left, room = left - nbytes, room - nbytes
        yield spans


def _tail(values: Values, nbytes: int) -> Iterator[Bytes]:
    skip = values.nbytes - nbytes
    for piece in byte_pieces(values):
        yield piece[skip:]
        skip = max(skip - len(piece), 0)


class _Stream:
    """Pieces of any sizes, read in others."""

    def __init__(self, pieces: Iterable[Bytes]) -> None:
        self._pieces = iter(pieces)
        self._rest = np.empty(0, U8)

    def read(self, nbytes: int) -> Bytes:
        data, done = np.empty(nbytes, U8), 0
        while done < nbytes:
            while not len(self._rest):
                self._rest = next(self._pieces)
            taken, self._rest = self._rest[: nbytes - done], self._rest[nbytes - done :]
            data[done : (done := done + len(taken))] = taken
        return data
