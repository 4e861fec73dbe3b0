"""Sends a snapshot from one rank to others, leaving out every array that they already have.

Receivers collect it apart from their model, so a donor that dies leaves nothing half loaded.
"""

import math
import zlib
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
import xxhash

from flodl_py._base.limits import MIB
from flodl_py._localsgd.actions import RunRound
from flodl_py._localsgd.connection import run_round
from flodl_py._localsgd.lazy_array import Values, byte_pieces, whole
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.snapshot import EXTRA, MODEL, Header, TrainingSnapshot
from flodl_py._reduce.dtypes import BY_NAME, NAMES, U8, Bytes

PIECE_BYTES = 64 * MIB  # in one round, which bounds what a bystander must hold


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


def _bytes(values: Values) -> Bytes:
    return whole(values).reshape(-1).view(U8)


def digest_of_result(snapshot: TrainingSnapshot) -> int:
    """Of what all ranks must end with."""
    entries = [
        Entry.of(x) for name, x in snapshot.arrays.items() if name.startswith((MODEL, EXTRA))
    ]
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode((entries, snapshot.header.extra)))


async def send(local: LocalState, snapshot: TrainingSnapshot) -> tuple[int, ...]:
    """The donor's side. Returns the ranks that saw it through."""
    contents = Contents(snapshot.header, {n: Entry.of(a) for n, a in snapshot.arrays.items()})
    text = np.frombuffer(zlib.compress(msgspec.msgpack.encode(contents)), U8)
    for array in (np.array([len(text)], np.int64), text):
        await run_round(local, RunRound("broadcast", [array], root=local.rank))
    return (await deliver(local, local.rank, contents, snapshot.arrays, []))[1]


async def hear_contents(local: LocalState, donor: int) -> Contents:
    size = np.zeros(1, np.int64)
    await run_round(local, RunRound("broadcast", [size], root=donor))
    text = np.empty(size[0], U8)
    await run_round(local, RunRound("broadcast", [text], root=donor))
    return msgspec.msgpack.decode(zlib.decompress(text.data), type=Contents)


async def deliver(
    local: LocalState, donor: int, contents: Contents, held: Mapping[str, Values], wanted: list[str]
) -> tuple[dict[str, Values], tuple[int, ...]]:
    """The `wanted` arrays, from among those `held` or from the donor, and who saw it through."""
    entries = contents.entries
    arrays = {n: held[n] for n in wanted if n in held and Entry.of(held[n]) == entries[n]}
    lacking = {
        n: np.empty(entries[n].shape, BY_NAME[entries[n].dtype]) for n in wanted if n not in arrays
    }
    asked = np.array([name in lacking for name in entries], bool)
    outcome = await run_round(local, RunRound("or", [asked]))
    ours = held if local.rank == donor else lacking
    sizes = {name: entries[name].nbytes for name, flag in zip(entries, asked, strict=True) if flag}
    for spans in _rounds(sizes):
        pieces = [
            _bytes(ours[name])[start:stop] if name in ours else np.empty(stop - start, U8)
            for name, start, stop in spans
        ]
        outcome = await run_round(local, RunRound("broadcast", pieces, root=donor))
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
