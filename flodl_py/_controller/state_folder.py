"""The controller's `--state` folder: one owner at a time, and a snapshot that is never torn."""

import contextlib
import fcntl
from pathlib import Path
from typing import TypeVar

from flodl_py._controller.documents import Format, sync_names
from flodl_py._controller.snapshot import Snapshot
from flodl_py.errors import ConfigError

T = TypeVar("T")

_FILE = "controller.json"
_SNAPSHOT = Format("flodl-controller-state", 2, Snapshot, "a controller's state")


class StateFolder:
    def __init__(self, path: Path, *, lasts: bool = True) -> None:
        """Unless the run `lasts` beyond this process, the folder holds only its checkpoints."""
        self.path = path
        self.lasts = lasts
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (path / "controller.lock").open("a")
        except OSError as error:
            raise ConfigError(
                f"Cannot use {path} as the state folder: {error.strerror}. Check --state, or "
                "`state` in the config file."
            ) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # released by any kind of exit
        except OSError as error:
            self._lock.close()
            held = isinstance(error, BlockingIOError)
            cause = "another controller is using it, or a standby" if held else error.strerror
            raise ConfigError(
                f"Cannot lock the state folder {path}: {cause}. Give this one its own --state."
            ) from None

    def load(self) -> Snapshot:
        advice = "Move it away to start without the run that it held, or choose another --state."
        return _SNAPSHOT.read(self.path / _FILE, advice) or Snapshot()

    def save(self, snapshot: Snapshot) -> None:
        self.replace(_FILE, _SNAPSHOT, snapshot)

    def invalidate(self) -> None:
        """For when a save fails: a stale snapshot could let an evicted rank back in."""
        self.remove(_FILE)

    def replace(self, name: str, kind: Format[T], value: T) -> None:
        draft = (self.path / name).with_suffix(".draft")
        kind.write(draft, value)
        draft.replace(self.path / name)
        sync_names(self.path)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self.path / name).unlink()
            sync_names(self.path)

    def close(self) -> None:
        self._lock.close()
