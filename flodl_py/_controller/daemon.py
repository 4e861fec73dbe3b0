"""The controller on an event loop."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator
from typing import NamedTuple, cast

from flodl_py._base.logs import Logger, get_logger
from flodl_py._base.salt import Salt
from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.control_service import ControlService
from flodl_py._controller.guests import GuestService
from flodl_py._controller.history import History
from flodl_py._controller.machine import Arrival, Controller
from flodl_py._controller.replication import StartAfresh, StepDown
from flodl_py._controller.rounds import Committed
from flodl_py._controller.snapshot import SaveSnapshot, Snapshot
from flodl_py._controller.standby_offers import StandbyOffers
from flodl_py._controller.state_folder import StateFolder
from flodl_py._controller.status_keeper import StatusKeeper
from flodl_py._net.connection import Connection
from flodl_py._net.driver import Driver
from flodl_py._net.handshake_limiter import HandshakeLimiter
from flodl_py._net.listener import accepting
from flodl_py._protocol import handshake, invitation
from flodl_py._protocol.actions import Action, Peer
from flodl_py._protocol.control_messages import AskInvitation, Request
from flodl_py._protocol.messages import Message
from flodl_py._protocol.overview import Overview
from flodl_py._protocol.parsing import Parser, read
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import ConfigError

_SAVE_RETRY_S = 1.0


class Accession(NamedTuple):
    """How a standby comes to be the controller."""

    name: str
    host: str
    absent_s: float  # for which it waits for the other hosts
    history: History | None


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


def _locate(peer: Peer) -> Arrival:
    connection = cast(Connection, peer)
    is_local = connection.loopback or connection.address.host == connection.local_address.host
    return Arrival(connection.round_trip_s(), is_local, connection.address.port)


class ControllerDesk:
    """Takes a controller's connections, at whichever port they have come."""

    def __init__(
        self,
        machine: Controller,
        driver: Driver,
        service: ControlService,
        guests: GuestService,
        status: StatusKeeper,
        ended: asyncio.Future[StepDown | StartAfresh],
    ) -> None:
        self.crashed = driver.crashed
        self.ended = ended
        self.admit_guest = guests.admit
        self._machine = machine
        self._driver = driver
        self._service = service
        self._guests = guests
        self._status = status
        self._connections: set[Connection] = set()

    def serve(self, connection: Connection, first: Message, payload: Bytes | None) -> Parser[None]:
        self._connections.add(connection)
        connection.on_gone.append(lambda: self._connections.discard(connection))
        if isinstance(first, AskInvitation):
            yield from self._guests.invite(connection)
        if isinstance(first, Request):
            yield from self._service.serve(connection, first)
        self._driver.watch(connection, connection)
        self._driver.receive(connection, first, payload)
        yield from self._driver.serve(connection, connection)

    async def overview(self) -> Overview:
        return self._status.overview()

    def is_needed(self, *, may_hand_over: bool) -> bool:
        """By other hosts, once this one has left."""
        machine = self._machine
        is_spare = not machine.roster.members or machine.replication.can_be_replaced
        can_go = not machine.hosts.by_peer or (may_hand_over and is_spare)
        return self._service.has_clients or not can_go

    async def close(self) -> None:
        self._driver.stop()
        await self._service.close()
        for connection in list(self._connections):
            connection.abort("the controller stopped")


@contextlib.asynccontextmanager
async def serving_as_controller(
    salt: Salt,
    config: ControllerConfig,
    stored: Snapshot,
    folder: StateFolder | None,
    status: socket.socket | None,
    accession: Accession | None = None,
) -> AsyncIterator[ControllerDesk]:
    now, deadlines = asyncio.get_running_loop().time, config.deadlines
    # A standby's relay stores the state for it, and a restart then needs an election.
    snapshots = folder if folder and folder.lasts and not stored.mandate.term else None
    ended: asyncio.Future[StepDown | StartAfresh] = asyncio.get_running_loop().create_future()
    absent_s, history = (accession.absent_s, accession.history) if accession else (None, None)
    machine = Controller(config, stored, now(), lambda: secrets.token_hex(8), _locate, absent_s)
    keeper = StatusKeeper(machine, folder.path if folder else None, history)
    log = keeper.log
    if accession:
        log.warning("took over", host=accession.name)
    writer = _SnapshotWriter(snapshots, log)

    def perform(action: Action) -> None:
        if isinstance(action, Committed):
            keeper.add_round(action.summary)
        elif isinstance(action, StepDown | StartAfresh):
            if not ended.done():
                ended.set_result(action)
        else:
            assert isinstance(action, SaveSnapshot)
            writer.store(action)

    driver = Driver(machine, log, perform, writer.retry)
    store = CheckpointStore(folder.path) if folder else None
    interval_s = config.checkpoint_every_s
    offers = StandbyOffers(machine, accession.host if accession else None, deadlines.silence_s)
    service = ControlService(store, machine, driver, keeper, offers, interval_s, deadlines, log)
    desk = ControllerDesk(machine, driver, service, GuestService(salt, log), keeper, ended)
    async with contextlib.AsyncExitStack() as stack:
        if status:
            from flodl_py._status.server import serving_controller  # aiohttp is slow to import

            await stack.enter_async_context(serving_controller(status, desk.overview, log))
        await stack.enter_async_context(keeper.running())
        driver.flush()
        try:
            yield desk
        finally:
            await desk.close()


@contextlib.asynccontextmanager
async def running_controller(
    sock: socket.socket,
    salt: Salt,
    config: ControllerConfig,
    stored: Snapshot,
    folder: StateFolder | None,
    status: socket.socket | None,
) -> AsyncIterator[ControllerDesk]:
    """Serve on `sock` inside the block."""
    limiter = HandshakeLimiter(config.deadlines.handshake_s)

    def serve(connection: Connection) -> Parser[None]:
        limiter.enter(connection)
        if (magic := bytes((yield from read(len(handshake.MAGIC))))) == invitation.MAGIC:
            yield from desk.admit_guest(connection)
        yield from connection.accept(salt, handshake.Service.CONTROLLER, magic)
        limiter.leave(connection)
        yield from desk.serve(connection, *(yield from connection.receive()))

    async with (
        serving_as_controller(salt, config, stored, folder, status) as desk,
        accepting(sock, serve, config.deadlines, get_logger("controller")),
    ):
        try:
            yield desk
        finally:
            await desk.close()  # first, so that closing the sockets does not look like losses
