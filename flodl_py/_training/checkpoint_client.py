"""Takes a checkpoint's files to the controller and back, or to this rank's own disk."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.run_name import finished_error, no_origin_error
from flodl_py._base.variables import variable
from flodl_py._client.connecting import Destination
from flodl_py._controller.checkpoints import CheckpointStore, Draft
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd.connection import UNREACHABLE
from flodl_py._localsgd.snapshot import TrainingSnapshot
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol import messages as m
from flodl_py._protocol.records import Manifest
from flodl_py._training.checkpoint_files import CheckpointCodec, Files
from flodl_py.errors import ConfigError


class CheckpointClient:
    def __init__(self, destination: Destination, deadlines: Deadlines, run: str) -> None:
        self._destination = destination
        self._deadlines = replace(deadlines, connect_s=deadlines.redial_s)  # the machine retries
        self._run = run
        self._codec = CheckpointCodec()
        self._asked_at = float("-inf")
        # Now, since the script may change its working directory.
        self._own_disk = Path(variable("FLODL_RESCUE_DIR")).expanduser().absolute()

    def perform(self, action: c.CheckpointAction[Any]) -> object:
        match action:
            case c.Encode(snapshot):
                return self._codec.encode(snapshot)
            case c.WriteLocally():
                return self._write_locally(*_described(action))
        with self._connect() as client:
            match action:
                case c.FindCheckpoint(lineage):
                    return client.ask(m.Inquire(self._run, lineage), m.CheckpointInfo)
                case c.Download():
                    return self._download(client, action)
                case c.Upload():
                    client.deposit(*_described(action))
                case c.MarkFinished(lineage):
                    client.ask(m.Finish(lineage), m.Receipt)
        return None

    def refuse_if_finished(self) -> None:
        """For a rank that waits to join. It asks at once, and then now and then."""
        if time.monotonic() - self._asked_at < 1:
            return
        self._asked_at = time.monotonic()
        with contextlib.suppress(*UNREACHABLE), self._connect() as client:  # it may not be up yet
            if (found := client.ask(m.Inquire(self._run), m.CheckpointInfo)).finished:
                raise finished_error(self._run, found.path)

    def _connect(self) -> ControlClient:
        return ControlClient(self._destination.relay, self._destination.salt, self._deadlines)

    def _download(self, client: ControlClient, action: c.Download) -> tuple[TrainingSnapshot, str]:
        found = client.ask(m.Inquire(action.run), m.CheckpointInfo)
        if not found.keeps_checkpoints:
            raise ConfigError(
                f"The controller keeps no checkpoints, so it has none of {action.run!r}. Start it "
                "with --state, or set FLODL_STATE."
            )
        if found.manifest is None and action.run != self._run:
            raise no_origin_error(action.run, found.others)
        if found.manifest is None:
            raise ConfigError(f"The checkpoint of {self._run!r} was removed as it was being read.")
        read = partial(client.fetch, found.manifest)
        return self._codec.decode(read, action.held, found.path), found.path

    def _write_locally(self, manifest: Manifest, read: Callable[[str], bytes]) -> str:
        try:
            self._own_disk.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as undo:
                folder = tempfile.mkdtemp(prefix="flodl-rescue-", dir=self._own_disk)
                undo.callback(shutil.rmtree, folder, ignore_errors=True)
                draft = Draft(CheckpointStore(Path(folder)), manifest)
                while draft.wanted:
                    draft.write(memoryview(read(draft.wanted)))
                draft.commit()
                undo.pop_all()
        except OSError as error:
            raise ConfigError(
                f"Cannot write under {self._own_disk}: {error.strerror}. FLODL_RESCUE_DIR names "
                "another place."
            ) from None
        return folder


def _described(action: c.Upload | c.WriteLocally) -> tuple[Manifest, Callable[[str], bytes]]:
    files = cast(Files, action.files)
    return msgspec.structs.replace(action.manifest, files=files.describe()), files.read
