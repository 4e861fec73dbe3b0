"""Checkpoints on disk. Each is a folder that appears whole, by one rename, and never changes.

STATE/runs/NAME/checkpoint-000007/{manifest.json, the files that it lists but the base}
STATE/runs/NAME/base-DIGEST.safetensors, for as long as a manifest in that folder lists it
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections import deque
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from flodl_py._base.run_name import check_run_name, finished_error, no_origin_error
from flodl_py._controller.documents import Format, sync_names
from flodl_py._protocol.records import BASE_FILE, CHECKPOINT_VERSION, Manifest, StoredFile
from flodl_py.errors import ConfigError, ProtocolError

_MANIFEST = Format("flodl-checkpoint", CHECKPOINT_VERSION, Manifest, "a checkpoint's manifest")
_MANIFEST_FILE = "manifest.json"
_KEPT = 2  # so that a disk which damages the newest leaves one to go back to
_DRAFT = "draft-"
_BASE_ADVICE = (
    "It holds the run's frozen tensors. A script that loads the same values itself resumes without "
    "it and stores it again, and `flodl export --trainable` gives what the run has trained."
)


def _serials(folder: Path) -> dict[int, Path]:
    """A run's checkpoints, oldest first."""
    try:
        names = [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ConfigError(f"Cannot read {folder}: {error.strerror}.") from None
    found = (re.fullmatch(r"checkpoint-([0-9]+)", name) for name in names)
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def _advice(path: Path) -> str:
    earlier = [other for other in _serials(path.parent).values() if other != path]
    after = f"go back to {earlier[-1].name}" if earlier else "start the run afresh"
    return f"Move the folder {path} away to {after}."


def _base_name(base: StoredFile) -> str:
    return f"base-{base.sha256[:16]}.safetensors"


def _fault(file: BufferedReader, expected: StoredFile) -> str:
    if (size := os.fstat(file.fileno()).st_size) != expected.nbytes:
        return f"is damaged: it has {size} bytes, not {expected.nbytes}"
    if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
        return "is damaged: its checksum does not match"
    return ""


def _is_sound(path: Path, expected: StoredFile) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return not _fault(file, expected)
    return False


@dataclass(frozen=True)
class StoredCheckpoint:
    path: Path
    manifest: Manifest

    def locate(self, name: str) -> Path:
        if (file := self.manifest.files.get(name)) is None:
            raise ConfigError(f"The manifest of {self.path} lists no file {name!r}.")
        return self.path.with_name(_base_name(file)) if name == BASE_FILE else self.path / name

    def open(self, name: str) -> BufferedReader:
        """The file, once all of it has matched the manifest."""
        path = self.locate(name)
        try:
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(path.open("rb"))
                if not (fault := _fault(file, self.manifest.files[name])):
                    file.seek(0)
                    stack.pop_all()
                    return file
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        advice = _BASE_ADVICE if name == BASE_FILE else _advice(self.path)
        raise ConfigError(f"{path} {fault}. It was left as it is. {advice}")


class CheckpointStore:
    """Only the holder of the state folder's lock may write."""

    def __init__(self, state: Path) -> None:
        self._root = state.absolute() / "runs"

    def names(self) -> list[str]:
        return sorted(path.name for path in self._root.glob("*/") if _serials(path))

    def folder(self, run: str) -> Path:
        return self._root / check_run_name(run)

    def newest(self, run: str) -> StoredCheckpoint | None:
        if not (paths := list(_serials(self.folder(run)).values())):
            return None
        path = paths[-1]
        manifest = _MANIFEST.read(path / _MANIFEST_FILE, _advice(path))
        if manifest is None:
            raise ConfigError(f"{path} has lost its {_MANIFEST_FILE}. {_advice(path)}")
        return StoredCheckpoint(path, manifest)

    def refuse_if_finished(self, run: str) -> None:
        if (newest := self.newest(run)) and newest.manifest.finished:
            raise finished_error(run, str(newest.path))

    def refuse_if_no_origin(self, run: str, origin: str) -> None:
        if not (self.newest(run) or self.newest(origin)):
            raise no_origin_error(origin, self.names())

    def bases_like(self, base: StoredFile) -> list[Path]:
        """Of every run. They may be damaged."""
        return sorted(self._root.glob(f"*/{_base_name(base)}"))

    def sweep(self) -> None:
        """Remove what a controller that was killed had half written."""
        for draft in self._root.glob(f"*/{_DRAFT}*"):
            shutil.rmtree(draft, ignore_errors=True)


class Draft:
    """A checkpoint on its way in. Its methods may raise OSError."""

    def __init__(self, store: CheckpointStore, manifest: Manifest) -> None:
        for name, file in manifest.files.items():
            is_named = re.fullmatch(r"\w+\.\w+", name) and name != _MANIFEST_FILE
            if not (is_named and file.nbytes and re.fullmatch("[0-9a-f]{64}", file.sha256)):
                raise ProtocolError(f"A checkpoint cannot hold the file {name!r}.")
        self._store = store
        self._manifest = manifest
        self._folder = store.folder(manifest.run)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=self._folder))
        self._missing = deque(manifest.files)
        self._hash = hashlib.sha256()
        try:
            # Now, so that another's commit leaves the base that this counts on.
            _MANIFEST.write(self._path / _MANIFEST_FILE, manifest)
            if (base := manifest.files.get(BASE_FILE)) and self._find_base(base):
                self._missing.remove(BASE_FILE)
        except OSError:
            self.discard()
            raise

    @property
    def wanted(self) -> str:
        """The file that `write` goes on with, or "" once the draft is complete."""
        return self._missing[0] if self._missing else ""

    def write(self, piece: memoryview) -> None:
        name = self._missing[0]
        expected = self._manifest.files[name]
        with (self._path / name).open("ab") as file:
            file.write(piece)
            self._hash.update(piece)
            if file.tell() < expected.nbytes:
                return
            if self._hash.hexdigest() != expected.sha256:
                raise ProtocolError(f"The checkpoint's {name} does not match its checksum.")
            file.flush()
            os.fsync(file.fileno())
        self._missing.popleft()
        self._hash = hashlib.sha256()

    def commit(self) -> Path:
        """Returns the run's newest checkpoint, which is another if that one is further on."""
        manifest = self._manifest
        if newest := self._store.newest(manifest.run):
            if newest.manifest.lineage != manifest.lineage:
                raise ConfigError(
                    f"{newest.path} belongs to another training with the name {manifest.run!r}. "
                    "Move that run's folder away."
                )
            if newest.manifest.outranks(manifest):
                return newest.path
        if (base := self._path / BASE_FILE).exists():
            base.replace(self._folder / _base_name(manifest.files[BASE_FILE]))
            sync_names(self._folder)
        sync_names(self._path)
        older = _serials(self._folder)
        path = self._path.rename(self._folder / f"checkpoint-{max(older, default=0) + 1:06}")
        for folder in (self._folder, *self._folder.parents[:2]):
            sync_names(folder)
        for old in list(older.values())[: 1 - _KEPT]:
            with contextlib.suppress(OSError):  # renamed first, so that none is ever half there
                shutil.rmtree(old.rename(self._path))
        with contextlib.suppress(OSError, ConfigError):  # a damaged manifest may list any of them
            self._remove_unused_bases()
        return path

    def discard(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)

    def _find_base(self, base: StoredFile) -> bool:
        """It is read through each time, so that a damaged one is replaced while a rank has it."""
        own = self._folder / _base_name(base)
        if _is_sound(own, base):
            return True
        for other in self._store.bases_like(base):
            if other != own and _is_sound(other, base):
                with contextlib.suppress(OSError):  # without hard links, it is sent again
                    (self._path / BASE_FILE).hardlink_to(other)
                    return True
        return False

    def _remove_unused_bases(self) -> None:
        unused = {path.name for path in self._folder.glob("base-*.safetensors")}
        for path in self._folder.glob(f"*/{_MANIFEST_FILE}"):
            if (manifest := _MANIFEST.read(path, "")) and BASE_FILE in manifest.files:
                unused.discard(_base_name(manifest.files[BASE_FILE]))
        for name in unused:
            (self._folder / name).unlink()
