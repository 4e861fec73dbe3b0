"""A snapshot as the files of a checkpoint. Its frozen tensors, the base, are a file apart."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import safetensors.torch

from flodl_py._base.limits import KIB
from flodl_py._localsgd.checkpoint_format import (
    HEADER_FILE,
    TENSORS_FILE,
    WEIGHTS_FILE,
    decode_header,
    encode_header,
    trained_in,
)
from flodl_py._localsgd.lazy_array import Values, whole
from flodl_py._localsgd.snapshot import MODEL, TrainingSnapshot
from flodl_py._localsgd.transfer import Entry
from flodl_py._net.control_client import describe_file
from flodl_py._protocol.records import BASE_FILE, StoredFile
from flodl_py.worker._staging import as_array, as_tensor

_LEAST_BASE_BYTES = 64 * KIB  # less is not worth a file that two checkpoints depend on


@dataclass
class _Base:
    entries: dict[str, Entry]
    file: StoredFile | None = None  # once its checksum is known


class Files:
    def __init__(self, data: dict[str, bytes], base: _Base, frozen: Mapping[str, Values]) -> None:
        self._data = data
        self._base = base
        self._frozen = frozen

    def describe(self) -> dict[str, StoredFile]:
        files = {name: describe_file(data) for name, data in self._data.items()}
        self._base.file = files.get(BASE_FILE, self._base.file)
        return files | ({BASE_FILE: self._base.file} if self._base.file else {})

    def read(self, name: str) -> bytes:
        """A known base is read from the model only now. If it has changed, its checksum fails."""
        return self._data.get(name) or _save(self._frozen)


class CheckpointCodec:
    """Remembers the last base, so that the same one is neither copied nor sent again."""

    def __init__(self) -> None:
        self._base = _Base({})
        self._written: set[str] = set()  # frozen, yet changing, as a teacher's weights do

    def encode(self, snapshot: TrainingSnapshot) -> Files:
        header, rest = snapshot.header, dict(snapshot.arrays)
        weights = {
            n.removeprefix(MODEL): rest.pop(n) for n in snapshot.arrays if n.startswith(MODEL)
        }
        self._choose_base(weights, {*header.trained, *header.replicated.shared})
        frozen = {name: weights.pop(name) for name in self._base.entries}
        tied = {name: each.tied_to for name, each in header.tensors.items() if each.tied_to}
        data = {
            WEIGHTS_FILE: _save(weights, {"format": "pt", "tied": json.dumps(tied)}),
            TENSORS_FILE: _save(rest),
            HEADER_FILE: encode_header(header, self._base.entries),
        }
        if frozen and not self._base.file:
            data[BASE_FILE] = _save(frozen)
        return Files(data, self._base, frozen)

    def decode(
        self, read: Callable[[str], bytes], held: Mapping[str, Values], path: str
    ) -> TrainingSnapshot:
        """The base is not read if it is among the arrays `held`."""
        stored = decode_header(read(HEADER_FILE), path)
        weights = _load(read(WEIGHTS_FILE))
        if stored.base:  # so that the next checkpoint has the same one
            self._written = weights.keys() - trained_in(stored.header)
        own = {name: held[MODEL + name] for name in stored.base if MODEL + name in held}
        has_base = {name: Entry.of(array) for name, array in own.items()} == stored.base
        weights |= own if has_base else _load(read(BASE_FILE))
        arrays = {MODEL + name: array for name, array in weights.items()}
        return TrainingSnapshot(stored.header, arrays | _load(read(TENSORS_FILE)))

    def _choose_base(self, weights: Mapping[str, Values], trained: set[str]) -> None:
        last, changing = self._base.entries, trained | self._written
        entries = {name: Entry.of(array) for name, array in weights.items() if name not in changing}
        self._written |= {name for name, entry in entries.items() if last.get(name, entry) != entry}
        entries = {name: entry for name, entry in entries.items() if name not in self._written}
        if sum(entry.nbytes for entry in entries.values()) < _LEAST_BASE_BYTES:
            entries = {}
        if entries != last:
            self._base = _Base(entries)


def _save(arrays: Mapping[str, Values], metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save(
        {n: as_tensor(whole(array)) for n, array in arrays.items()}, metadata
    )


def _load(data: bytes) -> dict[str, Values]:
    return {name: as_array(t) for name, t in safetensors.torch.load(data).items()}
