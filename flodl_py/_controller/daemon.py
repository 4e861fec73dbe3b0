"""The controller on an event loop."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator
from typing import cast

from flodl_py._base.logs import Logger
from flodl_py._base.salt import Salt
from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._controller.control_service import ControlService
from flodl_py._controller.guests import GuestService
from flodl_py._controller.machine import Controller, ControllerConfig
from flodl_py._controller.rounds import Committed
from flodl_py._controller.snapshot import SaveSnapshot, Snapshot
from flodl_py._controller.state_folder import StateFolder
from flodl_py._controller.status_keeper import StatusKeeper
from flodl_py._net.connection import Connection
from flodl_py._net.driver import Driver
from flodl_py._net.handshake_limiter import HandshakeLimiter
from flodl_py._net.listener import accepting
from flodl_py._protocol import handshake, invitation
from flodl_py._protocol.actions import Action, Peer
from flodl_py._protocol.messages import AskInvitation, Request
from flodl_py._protocol.parsing import Parser, read
from flodl_py.errors import ConfigError

_SAVE_RETRY_S = 1.0


class _SnapshotWriter:
    """Stores snapshots. A full disk costs the run its cover against a restart, and no more."""

    def __init__(self, folder: StateFolder | None, log: Logger) -> None:
        self._folder = folder
        self._log = log
        self._unsaved: Snapshot | None = None
        self._retry_at = 0.0

    def store(self, action: SaveSnapshot) -> None:
        if self._folder is None:
            return
        try:
            self._folder.save(action.snapshot)
        except OSError as error:
            self._retry_at = asyncio.get_running_loop().time() + _SAVE_RETRY_S
            if self._unsaved is None:
                self._log.error(
                    "cannot store the state; a restart would end the run", why=str(error)
                )
            self._unsaved = action.snapshot
            try:
                self._folder.invalidate()
            except OSError:
                raise ConfigError(
                    f"Cannot write to the state folder {self._folder.path}: {error.strerror}. "
                    "Repair it and start the controller again; the relays wait for it."
                ) from None
        else:
            if self._unsaved is not None:
                self._log.info("the state is stored again")
            self._unsaved = None

    def retry(self) -> None:
        if self._unsaved and asyncio.get_running_loop().time() >= self._retry_at:
            self.store(SaveSnapshot(self._unsaved))


def _locate(peer: Peer) -> tuple[float, bool]:
    connection = cast(Connection, peer)
    is_local = connection.loopback or connection.address.host == connection.local_address.host
    return connection.round_trip_s(), is_local


@contextlib.asynccontextmanager
async def running_controller(
    sock: socket.socket,
    salt: Salt,
    config: ControllerConfig,
    folder: StateFolder | None = None,
    checkpoint_every_s: float | None = None,
    *,
    status: socket.socket | None = None,
) -> AsyncIterator[asyncio.Future[None]]:
    """Serve on `sock` inside the block. The future fails if the controller cannot go on."""
    now, deadlines = asyncio.get_running_loop().time, config.deadlines
    snapshots = folder if folder and folder.lasts else None
    stored = snapshots.load() if snapshots else Snapshot()
    machine = Controller(config, stored, now(), lambda: secrets.token_hex(8), _locate)
    keeper = StatusKeeper(machine, folder.path if folder else None)
    log = keeper.log
    writer = _SnapshotWriter(snapshots, log)

    def perform(action: Action) -> None:
        if isinstance(action, Committed):
            keeper.add_round(action)
        else:
            assert isinstance(action, SaveSnapshot)
            writer.store(action)

    driver = Driver(machine, log, perform, writer.retry)
    limiter = HandshakeLimiter(deadlines.handshake_s)
    store = CheckpointStore(folder.path) if folder else None
    service = ControlService(store, machine, driver, keeper, checkpoint_every_s, deadlines, log)
    guests = GuestService(salt, log)

    def serve(connection: Connection) -> Parser[None]:
        limiter.enter(connection)
        if (magic := bytes((yield from read(len(handshake.MAGIC))))) == invitation.MAGIC:
            yield from guests.admit(connection)
        yield from connection.accept(salt, handshake.Service.CONTROLLER, magic)
        limiter.leave(connection)
        first, payload = yield from connection.receive()
        if isinstance(first, AskInvitation):
            yield from guests.invite(connection)
        if isinstance(first, Request):
            yield from service.serve(connection, first)
        driver.watch(connection, connection)
        driver.receive(connection, first, payload)
        yield from driver.serve(connection, connection)

    async with contextlib.AsyncExitStack() as stack:
        if status:
            from flodl_py._status.server import serving_controller  # aiohttp is slow to import

            await stack.enter_async_context(serving_controller(status, keeper.overview, log))
        await stack.enter_async_context(keeper.running())
        driver.flush()
        await stack.enter_async_context(accepting(sock, serve, deadlines, log))
        try:
            yield driver.crashed
        finally:
            driver.stop()
            await service.close()
