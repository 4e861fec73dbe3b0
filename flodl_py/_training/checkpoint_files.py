"""A snapshot as the files of a checkpoint. Its frozen tensors, the base, are a file apart.

Only the copy into a spool holds the script up. Laying the files out, hashing them and sending them
read the spool, from any thread.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from flodl_py._base.limits import KIB, MAX_PAYLOAD_BYTES
from flodl_py._localsgd.checkpoint_actions import BaseWantedError
from flodl_py._localsgd.checkpoint_format import (
    HEADER_FILE,
    TENSORS_FILE,
    WEIGHTS_FILE,
    decode_header,
    encode_header,
    trained_in,
)
from flodl_py._localsgd.lazy_array import Values, byte_pieces
from flodl_py._localsgd.snapshot import MODEL, TrainingSnapshot
from flodl_py._localsgd.tensor_file import Span, decode_head, encode_head
from flodl_py._localsgd.transfer import Entry
from flodl_py._net.checkpoint_transfer import FileReader
from flodl_py._protocol.records import BASE_FILE, StoredFile
from flodl_py._reduce.dtypes import NAMES, U8, Bytes
from flodl_py._training.spool import Spool

_LEAST_BASE_BYTES = 64 * KIB  # less is not worth a file that two checkpoints depend on


@dataclass
class _Base:
    entries: dict[str, Entry]
    file: StoredFile | None = None  # while the controller is taken to have it


@dataclass
class Files:
    spool: Spool
    spans: dict[str, Span]  # of the snapshot's arrays in the spool
    header: bytes
    tied: dict[str, str]
    base: _Base

    def describe(self) -> dict[str, StoredFile]:
        files = {name: _describe(self.read(name)) for name in self._contents}
        self.base.file = files.get(BASE_FILE, self.base.file)
        return files | ({BASE_FILE: self.base.file} if self.base.file else {})

    def read(self, name: str) -> Iterator[Bytes]:
        if name not in self._contents:
            self.base.file = None
            raise BaseWantedError
        head, extents = self._contents[name]
        for start in range(0, len(head), MAX_PAYLOAD_BYTES):
            yield np.frombuffer(head, U8)[start : start + MAX_PAYLOAD_BYTES]
        batch, room = [], MAX_PAYLOAD_BYTES  # since each piece costs a round trip
        for start, stop in extents:
            while start < stop:
                batch.append(self.spool.read(start, count := min(stop - start, room)))
                start, room = start + count, room - count
                if not room:
                    yield _joined(batch)
                    batch, room = [], MAX_PAYLOAD_BYTES
        if batch:
            yield _joined(batch)

    @cached_property
    def _contents(self) -> dict[str, tuple[bytes, list[tuple[int, int]]]]:
        """Each file's first bytes, and where the rest lie in the spool."""
        rest = dict(self.spans)
        weights = {n.removeprefix(MODEL): rest.pop(n) for n in self.spans if n.startswith(MODEL)}
        frozen = {name: weights.pop(name) for name in self.base.entries if name in weights}
        contents = {
            WEIGHTS_FILE: _lay_out(weights, {"format": "pt", "tied": json.dumps(self.tied)}),
            TENSORS_FILE: _lay_out(rest),
            HEADER_FILE: (self.header, []),
        }
        return contents | ({BASE_FILE: _lay_out(frozen)} if frozen else {})


class CheckpointCodec:
    """Remembers the last base, so that the same one is neither copied nor sent again."""

    def __init__(self) -> None:
        self._base = _Base({})
        self._written: set[str] = set()  # frozen, yet changing, as a teacher's weights do

    def encode(self, snapshot: TrainingSnapshot, spool: Spool) -> Files:
        """Reads each array once, in order. Raises BaseWantedError if the base has changed."""
        header, arrays, last = snapshot.header, snapshot.arrays, self._base
        changing = {*header.trained, *header.replicated.shared, *self._written}
        weights = (name.removeprefix(MODEL) for name in arrays if name.startswith(MODEL))
        digests = {MODEL + name: xxhash.xxh3_64() for name in weights if name not in changing}
        is_known = last.file is not None and digests.keys() == {MODEL + n for n in last.entries}
        spans: dict[str, Span] = {}

        def pieces() -> Iterator[Bytes]:
            start = spool.size
            for name, values in arrays.items():
                digest = digests.get(name)
                if is_copied := digest is None or not is_known:
                    spans[name] = Span(values.dtype, values.shape, start)
                for piece in byte_pieces(values):
                    if digest is not None:
                        digest.update(piece.data)
                    if is_copied:
                        start += len(piece)
                        yield piece

        spool.append(pieces())
        entries = {
            n.removeprefix(MODEL): Entry(NAMES[arrays[n].dtype], arrays[n].shape, x.intdigest())
            for n, x in digests.items()
        }
        if not (is_known and entries == last.entries):
            self._choose_base(entries)
            if is_known:
                raise BaseWantedError
        tied = {name: each.tied_to for name, each in header.tensors.items() if each.tied_to}
        return Files(spool, spans, encode_header(header, self._base.entries), tied, self._base)

    def decode(self, read: FileReader, held: Mapping[str, Values], path: str) -> TrainingSnapshot:
        """The base is not read if it is among the arrays `held`."""
        stored = decode_header(b"".join(piece.data for piece in read(HEADER_FILE)), path)
        spool = Spool()
        weights = _spooled(read(WEIGHTS_FILE), spool)
        if stored.base:  # so that the next checkpoint has the same one
            self._written = weights.keys() - trained_in(stored.header)
        own = {name: held[MODEL + name] for name in stored.base if MODEL + name in held}
        has_base = {name: Entry.of(array) for name, array in own.items()} == stored.base
        weights |= own if has_base else _spooled(read(BASE_FILE), spool)
        arrays = {MODEL + name: array for name, array in weights.items()}
        return TrainingSnapshot(stored.header, arrays | _spooled(read(TENSORS_FILE), spool))

    def _choose_base(self, entries: Mapping[str, Entry]) -> None:
        last = self._base.entries
        self._written |= {name for name, entry in entries.items() if last.get(name, entry) != entry}
        frozen = {name: entry for name, entry in entries.items() if name not in self._written}
        is_worth_it = sum(entry.nbytes for entry in frozen.values()) >= _LEAST_BASE_BYTES
        self._base = _Base(frozen if is_worth_it else {})


def _lay_out(
    spans: Mapping[str, Span], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, list[tuple[int, int]]]:
    head, order = encode_head(spans, metadata)
    extents: list[tuple[int, int]] = []
    for span in map(spans.__getitem__, order):
        start = extents.pop()[0] if extents and extents[-1][1] == span.start else span.start
        extents.append((start, span.start + span.nbytes))
    return head, extents


def _joined(pieces: list[Bytes]) -> Bytes:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _describe(pieces: Iterable[Bytes]) -> StoredFile:
    digest, nbytes = hashlib.sha256(), 0
    for piece in pieces:
        digest.update(piece.data)
        nbytes += len(piece)
    return StoredFile(nbytes, digest.hexdigest())


def _spooled(file: Iterable[Bytes], spool: Spool) -> dict[str, Values]:
    start = spool.append(file)
    spans = decode_head(lambda offset, count: spool.read(start + offset, count).tobytes())
    return {name: spool.array(start + x.start, x.dtype, x.shape) for name, x in spans.items()}
