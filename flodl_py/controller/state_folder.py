"""The controller's `--state` folder: one owner at a time, and a snapshot that is never torn."""

import contextlib
import fcntl
import hashlib
import os
from pathlib import Path

import msgspec

from flodl_py.controller.snapshot import Snapshot
from flodl_py.errors import ConfigError

FORMAT = "flodl-controller-state"
VERSION = 1


class _Header(msgspec.Struct):
    format: str
    version: int


class _File(_Header):
    sha256: str  # of `state`, byte for byte
    state: msgspec.Raw


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path / "controller.json"
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (path / "controller.lock").open("a")
        except OSError as error:
            raise ConfigError(
                f"Cannot use {path} as the state folder: {error.strerror}. Check --state."
            ) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # released by any kind of exit
        except OSError as error:
            self._lock.close()
            held = isinstance(error, BlockingIOError)
            cause = "another controller is using it" if held else error.strerror
            raise ConfigError(
                f"Cannot lock the state folder {path}: {cause}. Give this one its own --state."
            ) from None

    def load(self) -> Snapshot:
        try:
            data = self._file.read_bytes()
        except FileNotFoundError:
            return Snapshot()
        except OSError as error:
            raise self._unusable(f"cannot be read ({error.strerror})") from None
        try:
            header = msgspec.json.decode(data, type=_Header)
            if header.format != FORMAT:
                raise self._unusable(f"has the format {header.format!r}, not {FORMAT!r}")
            if header.version != VERSION:
                raise self._unusable(
                    f"has version {header.version}, but this flodl-py reads version {VERSION}"
                )
            file = msgspec.json.decode(data, type=_File)
            if hashlib.sha256(file.state).hexdigest() != file.sha256:
                raise self._unusable("is damaged: its checksum does not match")
            return msgspec.json.decode(file.state, type=Snapshot)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self._unusable(f"is cut off or is not a controller's state ({error})") from None

    def _unusable(self, what: str) -> ConfigError:
        return ConfigError(
            f"{self._file} {what}. It was left as it is. Move it away to start without the run "
            "that it held, or choose another --state."
        )

    def save(self, snapshot: Snapshot) -> None:
        state = msgspec.json.encode(snapshot)
        file = _File(FORMAT, VERSION, hashlib.sha256(state).hexdigest(), msgspec.Raw(state))
        draft = self._file.with_suffix(".draft")
        with draft.open("wb") as out:
            out.write(msgspec.json.encode(file) + b"\n")
            out.flush()
            os.fsync(out.fileno())
        draft.replace(self._file)
        self._sync_names()

    def invalidate(self) -> None:
        """For when a save fails: a stale snapshot could let an evicted rank back in."""
        with contextlib.suppress(FileNotFoundError):
            self._file.unlink()
            self._sync_names()

    def _sync_names(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        self._lock.close()
