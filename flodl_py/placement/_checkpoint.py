"""Finding a checkpoint's files, and the file that holds each tensor."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import msgspec

from flodl_py.placement._errors import CheckpointError, listing
from flodl_py.placement._files import PathLike, as_path, read_text
from flodl_py.placement._header import JSON_ERRORS, StoredTensor, read_header

_NAMES_IN_A_FOLDER = ("model.safetensors", "model.safetensors.index.json")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint(Mapping[str, StoredTensor]):
    """Maps each tensor's name to its `shape`, `dtype` and `nbytes`, without reading any tensor.

    `path` is a safetensors file, an index of shards, or a folder that holds either. A shard is
    first opened when one of its tensors is looked up, so a host needs only the shards that it
    reads. No file is kept open.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = _entry_file(as_path(path, CheckpointError))
        self._headers: dict[Path, dict[str, StoredTensor]] = {}
        if self.path.suffix.lower() == ".json":
            self._files = _read_index(self.path)
        else:
            self._headers[self.path] = read_header(self.path)
            self._files = dict.fromkeys(self._headers[self.path], self.path)

    def file(self, name: str) -> Path:
        """The file that holds the tensor, whether or not this host has it."""
        return self._files[name]

    def __getitem__(self, name: str) -> StoredTensor:
        file = self._files[name]
        if file not in self._headers:
            try:
                self._headers[file] = read_header(file)
            except CheckpointError as error:
                raise CheckpointError(
                    f"{error} ({self.path.name} puts tensor {name!r} in this shard)"
                ) from None
        if name not in self._headers[file]:
            raise CheckpointError(
                f"{file}: has no tensor {name!r}, though {self.path.name} says so; "
                "the two may be from different versions of the model"
            )
        return self._headers[file][name]

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def as_checkpoint(checkpoint: PathLike | Checkpoint) -> Checkpoint:
    return checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)


def _entry_file(path: Path) -> Path:
    try:
        if path.is_fifo():  # opening one would wait for a writer
            raise CheckpointError(f"{path}: is a pipe; a checkpoint must be a file")
        if not path.is_dir():
            return path
        found = sorted(entry.name for entry in path.iterdir() if ".safetensors" in entry.name)
    except OSError as cause:
        raise CheckpointError(f"{path}: cannot be read: {cause.strerror}") from None
    for name in _NAMES_IN_A_FOLDER:
        if name in found:
            return path / name
    advice = f"; it has {listing(found)}: give the file's own path" if found else ""
    raise CheckpointError(f"{path}: holds neither {' nor '.join(_NAMES_IN_A_FOLDER)}{advice}")


def _read_index(path: Path) -> dict[str, Path]:
    text = read_text(path, CheckpointError)
    try:
        weight_map = msgspec.json.decode(text, type=_Index).weight_map
    except JSON_ERRORS as cause:
        raise CheckpointError(f"{path}: is not a safetensors index: {cause}") from None
    shards: dict[str, Path] = {}
    for name, shard in weight_map.items():
        if shard in shards:
            continue
        # Judged by its spelling and not resolved, because model caches link shards to elsewhere.
        relative = PurePosixPath(shard)
        if relative.is_absolute() or ".." in relative.parts or "\0" in shard:
            raise CheckpointError(
                f"{path}: puts tensor {name!r} in {shard!r}, which is not in the index's folder"
            )
        shards[shard] = path.parent / relative
    return {name: shards[shard] for name, shard in weight_map.items()}
