"""Checkpoints on disk. Each is a folder that appears whole, by one rename, and never changes.

STATE/runs/NAME/checkpoint-000007/{manifest.json, the files that it lists but the base}
STATE/runs/NAME/displaced-000004, the same for another history, which has less work
STATE/runs/NAME/base-DIGEST.safetensors, for as long as a manifest in that folder lists it
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np

from flodl_py._base.limits import MAX_PAYLOAD_BYTES
from flodl_py._base.logs import get_logger
from flodl_py._base.run_name import check_run_name, finished_error, no_origin_error
from flodl_py._controller import retention
from flodl_py._controller.documents import Format, sync_names
from flodl_py._net.checkpoint_transfer import FileReader
from flodl_py._protocol.records import BASE_FILE, CHECKPOINT_VERSION, Manifest, StoredFile
from flodl_py._reduce.dtypes import U8, Bytes
from flodl_py.errors import ConfigError, ProtocolError

RESCUE_PREFIX = "flodl-rescue-"  # of a state folder that a rank has made on its own disk

_MANIFEST = Format("flodl-checkpoint", CHECKPOINT_VERSION, Manifest, "a checkpoint's manifest")
_MANIFEST_FILE = "manifest.json"
_DRAFT, _CHECKPOINT, _DISPLACED = "draft-", "checkpoint", "displaced"
_EITHER = f"{_CHECKPOINT}|{_DISPLACED}"
_HEADROOM = 3  # checkpoints: the next, a rank's copy of it on the same disk, and one to spare
_BASE_ADVICE = (
    "It holds the run's frozen tensors. A script that loads the same values itself resumes without "
    "it and stores it again, and `flodl export --trainable` gives what the run has trained."
)


def _serials(folder: Path, kinds: str = _CHECKPOINT) -> dict[int, Path]:
    """A run's checkpoints, oldest first."""
    try:
        names = [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ConfigError(f"Cannot read {folder}: {error.strerror}.") from None
    found = (re.fullmatch(f"(?:{kinds})-([0-9]+)", name) for name in names)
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

    @staticmethod
    def at(path: Path) -> "StoredCheckpoint":
        manifest = _MANIFEST.read(path / _MANIFEST_FILE, _advice(path))
        if manifest is None:
            raise ConfigError(f"{path} has lost its {_MANIFEST_FILE}. {_advice(path)}")
        return StoredCheckpoint(path, manifest)

    @property
    def is_displaced(self) -> bool:
        return self.path.name.startswith(_DISPLACED)

    @property
    def stored_at(self) -> float:
        return (self.path / _MANIFEST_FILE).stat().st_mtime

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

    def pieces(self, name: str) -> Iterator[Bytes]:
        with self.open(name) as file:
            while data := file.read(MAX_PAYLOAD_BYTES):
                yield np.frombuffer(data, U8)


class CheckpointStore:
    """Only the holder of the state folder's lock may write."""

    def __init__(self, state: Path) -> None:
        self._root = state.absolute() / "runs"

    def names(self) -> list[str]:
        return sorted(path.name for path in self._root.glob("*/") if _serials(path))

    def folder(self, run: str) -> Path:
        return self._root / check_run_name(run)

    def paths(self, run: str) -> dict[int, Path]:
        """By number, oldest first, with those of other histories."""
        return _serials(self.folder(run), _EITHER)

    def newest(self, run: str) -> StoredCheckpoint | None:
        paths = list(_serials(self.folder(run)).values())
        return StoredCheckpoint.at(paths[-1]) if paths else None

    def later_displaced(self, run: str) -> int:
        """The number of its last checkpoint if that lost to an earlier one, or else 0."""
        last = max(self.paths(run), default=0)
        return 0 if last in _serials(self.folder(run)) else last

    def holds(self, manifest: Manifest) -> bool:
        for path in reversed(self.paths(manifest.run).values()):
            with contextlib.suppress(ConfigError):
                held = StoredCheckpoint.at(path).manifest
                if held == manifest or held.history.supersedes(manifest.history):
                    return True
        return False

    def find(self, wanted: str) -> StoredCheckpoint | None:
        """`RUN:NUMBER`, or `RUN` for its newest. None if the run has none at all."""
        run, _, number = wanted.partition(":")
        if not (number and (paths := self.paths(run))):
            return self.newest(run)
        if path := paths.get(int(number) if number.isdecimal() else -1):
            return StoredCheckpoint.at(path)
        raise ConfigError(
            f"The run {run!r} has no checkpoint {number}. It has {', '.join(map(str, paths))}, "
            "which `flodl checkpoints` describes."
        )

    def take_in(self, manifest: Manifest, read: FileReader) -> Path:
        """As `Draft.commit`."""
        draft = Draft(self, manifest)
        try:
            while draft.wanted:
                for piece in read(draft.wanted):
                    draft.write(piece.data)
            return draft.commit()
        finally:
            draft.discard()

    def refuse_if_finished(self, run: str) -> None:
        if (newest := self.newest(run)) and newest.manifest.finished:
            raise finished_error(run, str(newest.path))

    def refuse_if_no_origin(self, run: str, origin: str) -> None:
        if not (self.newest(run) or self.find(origin)):
            raise no_origin_error(origin, self.names())

    def bases_like(self, base: StoredFile) -> list[Path]:
        """Of every run. They may be damaged."""
        return sorted(self._root.glob(f"*/{_base_name(base)}"))

    def sweep(self) -> None:
        """As a controller starts: remove what was half written, and take in what ranks saved."""
        retention.budget_bytes()  # so that a bad one is refused now
        for draft in self._root.glob(f"*/{_DRAFT}*"):
            shutil.rmtree(draft, ignore_errors=True)
        for folder in sorted(self._root.parent.glob(f"{RESCUE_PREFIX}*/")):
            try:
                self._take_in_rescue(folder)
            except (OSError, ConfigError) as error:
                event = "cannot take in a state that a rank saved"
                get_logger("controller").error(event, folder=str(folder), why=str(error))

    def _take_in_rescue(self, folder: Path) -> None:
        rescue = CheckpointStore(folder)
        if (folder / "controller.lock").exists():  # it has become a state folder of its own
            return
        found = filter(None, map(rescue.newest, rescue.names()))
        if paths := [self.take_in(each.manifest, each.pieces) for each in found]:
            shutil.rmtree(folder)
            event = "took in a state that a rank saved"
            get_logger("controller").info(event, folder=str(folder), newest=str(paths[-1]))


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
        self._missing = deque(sorted(manifest.files, key=lambda name: name != BASE_FILE))
        self._hash = hashlib.sha256()
        try:
            # Now, so that another's commit leaves the base that this counts on.
            _MANIFEST.write(self._path / _MANIFEST_FILE, manifest)
            if (base := manifest.files.get(BASE_FILE)) and self._find_base(base):
                self._missing.remove(BASE_FILE)
            _thin(self._folder, sum(manifest.files[name].nbytes for name in self._missing))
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
        """Returns the run's newest checkpoint, which is another if that one has more work."""
        manifest, newest = self._manifest, self._store.newest(self._manifest.run)
        if newest and newest.manifest.history.supersedes(manifest.history):
            return newest.path
        winner = newest if newest and newest.manifest.history.outranks(manifest.history) else None
        if (base := self._path / BASE_FILE).exists():
            base.replace(self._folder / _base_name(manifest.files[BASE_FILE]))
            sync_names(self._folder)
        sync_names(self._path)
        number = max(self._store.paths(manifest.run), default=0) + 1
        kind = _DISPLACED if winner else _CHECKPOINT
        path = self._path.rename(self._folder / f"{kind}-{number:06}")
        for folder in (self._folder, *self._folder.parents[:2]):
            sync_names(folder)
        if winner:
            _tell_of_displaced(path)
        with contextlib.suppress(OSError):
            _keep_the_last_of_other_histories(self._folder)
        _thin(self._folder, sum(file.nbytes for file in manifest.files.values()))
        return winner.path if winner else path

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


def _keep_the_last_of_other_histories(folder: Path) -> None:
    found = []
    for path in _serials(folder, _EITHER).values():
        with contextlib.suppress(ConfigError):
            found.append(StoredCheckpoint.at(path))
    newest = [each for each in found if not each.is_displaced][-1].manifest.history
    for index, each in enumerate(found):
        history = each.manifest.history
        if not each.is_displaced and history.is_part_of(newest):
            continue
        if any(history.is_part_of(later.manifest.history) for later in found[index + 1 :]):
            _remove(each.path)
        elif not each.is_displaced:
            name = each.path.name.replace(_CHECKPOINT, _DISPLACED)
            _tell_of_displaced(each.path.rename(folder / name))


def _tell_of_displaced(path: Path) -> None:
    event = "the run has two histories, and the one with less work is kept aside"
    get_logger("controller").warning(event, path=str(path))


def _thin(folder: Path, next_bytes: int) -> None:
    """Older checkpoints never keep the next one from fitting."""
    with contextlib.suppress(OSError, ConfigError):  # a damaged manifest may list any base
        while True:
            paths = _serials(folder)
            older = {paths[number] for number in retention.older(list(paths))}
            files = _files_of(older) - _files_of(set(paths.values()) - older)
            lacks_room = shutil.disk_usage(folder).free < _HEADROOM * next_bytes
            lacks_room |= sum(file.stat().st_size for file in files) > retention.budget_bytes()
            number = retention.next_to_remove(list(paths), lacks_room=lacks_room)
            if number is None:
                return _remove_unused_bases(folder)
            _remove(paths[number])
            with contextlib.suppress(ConfigError):
                _remove_unused_bases(folder)


def _files_of(checkpoints: Iterable[Path]) -> set[Path]:
    files = set()
    for path in checkpoints:
        files |= set(path.iterdir())
        with contextlib.suppress(ConfigError):  # it has no base, or no sound manifest
            files.add(StoredCheckpoint.at(path).locate(BASE_FILE))
    return {file for file in files if file.exists()}


def _remove(path: Path) -> None:
    """Renamed first, so that none is ever half there."""
    shutil.rmtree(path.rename(path.with_name(_DRAFT + path.name)))


def _remove_unused_bases(folder: Path) -> None:
    unused = {path.name for path in folder.glob("base-*.safetensors")}
    for path in folder.glob(f"*/{_MANIFEST_FILE}"):
        if (manifest := _MANIFEST.read(path, "")) and BASE_FILE in manifest.files:
            unused.discard(_base_name(manifest.files[BASE_FILE]))
    for name in unused:
        (folder / name).unlink()
