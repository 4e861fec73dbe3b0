"""Saves a training's state to a folder on this rank's own disk."""

import contextlib
import fcntl
import shlex
import shutil
import sys
from pathlib import Path

from msgspec.structs import replace

from flodl_py._base.variables import variable
from flodl_py._controller.checkpoints import RESCUE_PREFIX, CheckpointStore
from flodl_py._localsgd.checkpoint_actions import Rescue, WriteLocally
from flodl_py._protocol.records import Manifest
from flodl_py._training.checkpoint_files import CheckpointCodec
from flodl_py._training.spool import Spool
from flodl_py.errors import ConfigError

_SETTING = "FLODL_RESCUE_DIR"


class OwnDisk:
    def __init__(self) -> None:
        # Now, since the script may change its working directory.
        self._parent = Path(variable(_SETTING)).expanduser().absolute()
        self._script = [str(Path(name).absolute()) for name in sys.argv[:1]] + sys.argv[1:]
        self._has_script = bool(self._script) and Path(self._script[0]).is_file()

    def save(self, action: WriteLocally) -> Rescue:
        """Ranks that hold the same state and share a disk write it once."""
        folder = self._parent / f"{RESCUE_PREFIX}{action.digest:016x}"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (folder / "rescue.lock").open("a") as lock:
                with contextlib.suppress(OSError):  # without locks, each rank writes its own
                    fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    self._write(folder, action)
                finally:
                    if not CheckpointStore(folder).names():  # which would pass for a saved state
                        shutil.rmtree(folder, ignore_errors=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot write under {self._parent}: {error.strerror}. Make room there, or set "
                f"{_SETTING} to another folder."
            ) from None
        return Rescue(str(folder), self._command(folder, action.manifest))

    def further_on(self, manifest: Manifest) -> Rescue | None:
        """The folder of this unfinished run with most work, if that is more than `manifest`'s."""
        best = None
        for folder in sorted(self._parent.glob(f"{RESCUE_PREFIX}*/")):
            with contextlib.suppress(ConfigError):
                found = CheckpointStore(folder).newest(manifest.run)
                if (
                    found
                    and not found.manifest.finished
                    and found.manifest.history.outranks(manifest.history)
                ):
                    best, manifest = folder, found.manifest
        return Rescue(str(best), self._command(best, manifest)) if best else None

    def _write(self, folder: Path, action: WriteLocally) -> None:
        store, manifest = CheckpointStore(folder), action.manifest
        if (found := store.newest(manifest.run)) and found.manifest.history == manifest.history:
            return
        # Not among the temporary files, whose lack of room may be why it has come to this.
        with contextlib.closing(Spool(str(folder), _SETTING)) as spool:
            files = CheckpointCodec().encode(action.snapshot, spool)
            store.take_in(replace(manifest, files=files.describe()), files.read)

    def _command(self, folder: Path, manifest: Manifest) -> str:
        run = ["--run", manifest.run]
        if manifest.finished or not self._has_script:
            return shlex.join(["flodl", "export", str(folder), "model.safetensors", *run])
        ranks = ["-n", count] if (count := variable("LOCAL_WORLD_SIZE")) else []
        launch = ["flodl", "run", *ranks, "--state", str(folder), *run, *self._script]
        # The variable would make this host a standby of the controller that has gone.
        return shlex.join(["env", "-u", "FLODL_CONTROLLER", *launch])
