"""Takes a checkpoint's files to the controller and back, or to this rank's own disk."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import msgspec

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import get_logger
from flodl_py._base.run_name import finished_error, no_origin_error
from flodl_py._client.connecting import Destination
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd.connection import UNREACHABLE
from flodl_py._localsgd.snapshot import TrainingSnapshot
from flodl_py._net.checkpoint_transfer import deposit, fetch
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol import control_messages as m
from flodl_py._protocol.records import Manifest
from flodl_py._training.checkpoint_files import CheckpointCodec, Files
from flodl_py._training.rescue import OwnDisk
from flodl_py._training.spool import Spool
from flodl_py.errors import ConfigError, ConnectionLostError, FlodlError


class CheckpointClient:
    def __init__(self, destination: Destination, deadlines: Deadlines, run: str) -> None:
        self._destination = destination
        self._deadlines = replace(deadlines, connect_s=deadlines.redial_s)  # the machine retries
        self._run = run
        self._codec = CheckpointCodec()
        self._own_disk = OwnDisk()
        self._asked_at = float("-inf")
        self._clients: set[ControlClient] = set()  # that are connected, on any thread
        self._has_hung_up = False

    def perform(self, action: c.CheckpointAction[Any]) -> object:
        match action:
            case c.Encode(snapshot):
                return self._codec.encode(snapshot, Spool())
            case c.WriteLocally():
                return self._own_disk.save(action)
            case c.FindRescue(manifest):
                return self._own_disk.further_on(manifest)
            case c.Upload(manifest, files):
                self._upload(manifest, cast(Files, files))
                return None
        with self._connected() as client:
            match action:
                case c.FindCheckpoint(lineage):
                    return client.ask(m.Inquire(self._run, lineage), m.CheckpointInfo)
                case c.Download():
                    return self._download(client, action)
                case c.MarkFinished(lineage):
                    client.ask(m.Finish(lineage), m.Receipt)
                case c.TellOfRescue(advice):
                    client.ask(m.Rescued(advice.encode(errors="replace").decode()), m.Receipt)
        return None

    def refuse_if_finished(self) -> None:
        """For a rank that waits to join. It asks at once, and then now and then."""
        if time.monotonic() - self._asked_at < 1:
            return
        self._asked_at = time.monotonic()
        with contextlib.suppress(*UNREACHABLE), self._connected() as client:  # it may not be up yet
            if (found := client.ask(m.Inquire(self._run), m.CheckpointInfo)).finished:
                raise finished_error(self._run, found.path)

    def controller_answers(self) -> bool:
        """Within the time after which a silent host is lost. From any thread."""
        wait_s = self._deadlines.silence_s
        deadlines = replace(self._deadlines, handshake_s=wait_s, patience_s=wait_s)
        try:
            with ControlClient(
                self._destination.relay, self._destination.salt, deadlines
            ) as client:
                client.ask(m.AskStatus(), m.Status)  # which does not wait for the disk
        except FlodlError:
            return False
        self._has_hung_up = False
        return True

    def hang_up(self) -> None:
        """From any thread: make the requests that are under way fail, and any until it answers."""
        self._has_hung_up = True
        for client in tuple(self._clients):
            client.interrupt()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[ControlClient]:
        if self._has_hung_up:
            raise ConnectionLostError("The controller does not answer, and this rank must stop.")
        client = ControlClient(self._destination.relay, self._destination.salt, self._deadlines)
        self._clients.add(client)
        try:
            with client:
                yield client
        finally:
            self._clients.remove(client)

    def _upload(self, manifest: Manifest, files: Files) -> None:
        manifest = msgspec.structs.replace(manifest, files=files.describe())
        with self._connected() as client:
            receipt = deposit(client, manifest, files.read)
        if receipt.warning:
            get_logger("training").warning("checkpoint set aside", why=receipt.warning)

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
        read = partial(fetch, client, found.manifest)
        return self._codec.decode(read, action.held, found.path), found.path
