"""Keeps a standby's folder up with the controller's checkpoints, on a thread."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import get_logger
from flodl_py._base.salt import Salt
from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._controller.mirror import held_in, sync_run
from flodl_py._net.address import Address
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol.control_messages import AskRuns, Runs
from flodl_py._protocol.handshake import Service
from flodl_py.errors import ConnectionLostError, DeadlineError, FlodlError


class CheckpointCopies:
    def __init__(self, state: Path, host: str, salt: Salt, deadlines: Deadlines) -> None:
        self._store = CheckpointStore(state)
        self._host = host
        self._salt = salt
        self._deadlines = replace(deadlines, connect_s=deadlines.redial_s)
        self._log = get_logger("relay")
        self._copied: tuple[Address, int] | None = None  # or being copied
        self._client: ControlClient | None = None
        self._copying: asyncio.Task[None] | None = None
        self._has_warned = False
        self._store.sweep()

    def follow(self, controller: Address | None, deposits: int) -> None:
        """`controller` is None while there is none, or it is in this process."""
        if self._copied and self._copied[0] != controller:
            self._copied = None
            if self._client:
                self._client.interrupt()
        if controller and self._client is None and self._copied != (controller, deposits):
            self._start(controller, deposits)

    async def finish(self, controller: Callable[[], Address | None]) -> None:
        """Once more, since the heartbeat that tells of the last checkpoint may be yet to come."""
        for _ in range(2):
            if self._client is None and (address := controller()):
                self._start(address, -1)
            if self._copying:
                await self._copying

    def _start(self, controller: Address, deposits: int) -> None:
        self._copied = controller, deposits
        self._client = ControlClient(controller, self._salt, self._deadlines, Service.CONTROLLER)
        self._copying = asyncio.create_task(self._copy(self._client))

    async def _copy(self, client: ControlClient) -> None:
        try:
            await asyncio.to_thread(self._copy_runs, client)
        except (ConnectionLostError, DeadlineError):
            self._copied = None
        except (FlodlError, OSError) as error:  # the next checkpoint is tried all the same
            self._log.error("cannot copy the checkpoint", why=str(error))
        finally:
            self._client = None

    def _copy_runs(self, client: ControlClient) -> None:
        with client:
            names = client.ask(AskRuns(self._host, held_in(self._store)), Runs).names
            if names is None and not self._has_warned:
                self._has_warned = True
                self._log.warning(
                    "the controller has no --state, so there is no checkpoint to copy"
                )
            for run in () if names is None else sorted({*names, *self._store.names()}):
                if path := sync_run(client, self._store, run):
                    self._log.info("checkpoint copied", path=path)
