"""The relay on an event loop: it accepts ranks, and keeps a link to the controller."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Protocol, cast

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import MAX_UNVERIFIED_BYTES, Sizing
from flodl_py._base.log_backoff import LogBackoff
from flodl_py._base.logs import get_logger
from flodl_py._base.memory import available_bytes
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address, parse_address
from flodl_py._net.connection import Connection
from flodl_py._net.dialing import Dialer
from flodl_py._net.driver import Driver
from flodl_py._net.handshake_limiter import HandshakeLimiter
from flodl_py._net.listener import accepting
from flodl_py._net.locating import known_standbys, record_standbys
from flodl_py._net.shared_memory import create_segment
from flodl_py._protocol import flodl_frames
from flodl_py._protocol.actions import Action, unexpected
from flodl_py._protocol.control_messages import Request
from flodl_py._protocol.handshake import MAGIC, Service
from flodl_py._protocol.messages import AskLastRound, Hello, LastRound, ProxyHello
from flodl_py._protocol.overview import RelayFacts
from flodl_py._protocol.parsing import Parser, read
from flodl_py._relay.ballot import Ballot, SaveBallot
from flodl_py._relay.flodl_rank import FlodlRank, FlodlService
from flodl_py._relay.machine import Relay
from flodl_py._relay.native_rank import NativeRank
from flodl_py._relay.peer_port import Peering, PeerPort
from flodl_py._relay.peers import Dial
from flodl_py._relay.search import DialStandby
from flodl_py._relay.session import ShareSegment
from flodl_py._relay.standby_port import Desk, StandbyPort
from flodl_py._relay.succession import SELF, Follow, Footing, StopLeading, TakeOver
from flodl_py._relay.tunnel import Tunnel
from flodl_py.errors import ConnectionLostError, DeadlineError, FlodlError

_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.25


class Standby(Protocol):
    """What a state folder adds to a relay."""

    ballot: Ballot | None  # as it was stored, with the address
    address: str | None

    @property
    def desk(self) -> Desk | None: ...
    async def open(self, relay: "RelayDaemon") -> None: ...
    def save(self, ballot: Ballot | None, address: str | None) -> None: ...
    def take_over(self, order: TakeOver, relay: "RelayDaemon") -> None: ...
    def stop_leading(self) -> None: ...
    def check(self, relay: "RelayDaemon") -> None: ...
    async def before_leaving(self, relay: "RelayDaemon") -> None: ...
    async def after_leaving(self) -> None: ...
    async def close(self) -> None: ...


class RelayDaemon:
    def __init__(
        self,
        origin: Address | None,
        name: str,
        salt: Salt,
        deadlines: Deadlines,
        peering: Peering,
        standby: Standby | None,
        hints: tuple[str, ...],
    ) -> None:
        """`origin` is its --controller, and None in the first controller's own process."""
        self.log, self.name = get_logger("relay"), name
        host, now = secrets.token_hex(8), asyncio.get_running_loop().time()
        ballot = standby.ballot if standby else None
        footing = Footing(str(origin or ""), hints, standby is not None, ballot)
        self.relay = Relay(host, name, deadlines, Sizing(), create_segment, now, footing)
        self.driver = Driver(self.relay, self.log, self._perform, self._check)
        self._dialer = Dialer(salt, deadlines, self.log)
        self.port = PeerPort(peering, self.relay, self.driver, self._dialer)
        self._origin = origin
        self._standby = standby
        self._recorded = hints
        self._linking: asyncio.Task[None] | None = None
        self._tunnels: set[Connection] = set()
        if standby:
            succession = self.relay.succession
            self.port.standby = StandbyPort(
                succession, self.driver, lambda: standby.desk, self._forward
            )
            if standby.address and self.port.reopen(standby.address):
                succession.address = standby.address
        self._limiter = HandshakeLimiter(deadlines.handshake_s)
        unverified_room = min(MAX_UNVERIFIED_BYTES, available_bytes() // 2)
        self._flodl = FlodlService(
            self.relay, self.driver, salt, deadlines, HandshakeLimiter(None), unverified_room
        )
        self._ranks: set[NativeRank | FlodlRank] = set()
        self._link_in_doubt = asyncio.Event()

    def serve(self, connection: Connection) -> Parser[None]:
        self._limiter.enter(connection)
        magic = bytes((yield from read(len(MAGIC))))
        if magic == flodl_frames.HELLO_MAGIC:
            flodl_rank = FlodlRank(connection, self._flodl)
            yield from flodl_rank.handshake()
            self._limiter.leave(connection)
            self._flodl.limiter.enter(connection)
            self._track(flodl_rank, connection)
            yield from flodl_rank.serve()
        yield from connection.accept(self._dialer.salt, Service.RELAY, magic)
        first, _ = yield from connection.receive()
        self._limiter.leave(connection)
        if isinstance(first, Hello):
            rank = NativeRank(connection, first, self.relay, self.driver)
            self._track(rank, connection)
            yield from self.driver.serve(connection, rank)
        if isinstance(first, ProxyHello):
            session = self.relay.sessions.get(first.session)
            if session and isinstance(session.peer, NativeRank):
                yield from session.peer.serve_proxy(connection)
        if isinstance(first, AskLastRound):
            connection.send(self._last_round(first.rank))
            first, _ = yield from connection.receive()  # until it closes
        if isinstance(first, Request):
            yield from self._tunnel(connection, first)
        raise unexpected(first)

    def _last_round(self, rank: int) -> LastRound:
        for each in self._ranks:
            if isinstance(each, FlodlRank) and each.rank == rank:
                return LastRound(each.last_ranks)
        raise ConnectionLostError(f"Rank {rank} is no longer in the run. Connect again.")

    def remote_controller(self) -> Address | None:
        """None if it has none that answers, or is the controller itself."""
        relay = self.relay
        is_led = relay.uplink.is_led and not relay.uplink.is_orphaned(self.driver.now())
        return self._controller() if is_led and not relay.succession.leads else None

    def _controller(self) -> Address | None:
        target = self.relay.succession.target
        if target == SELF:
            return self.port.own_address()
        return parse_address(target, "A standby's address") if target else None

    def _forward(self, connection: Connection, first: Request) -> Parser[None] | None:
        return self._tunnel(connection, first) if self.remote_controller() else None

    def _tunnel(self, connection: Connection, first: Request) -> Parser[None]:
        controller = self._controller()
        assert controller
        self._tunnels.add(connection)
        connection.on_closed.append(lambda _: self._tunnels.discard(connection))
        return Tunnel(connection, controller, self._dialer).serve(first)

    def facts(self) -> RelayFacts:
        relay = self.relay
        connected = not relay.uplink.wants_dial(self.driver.now())
        return RelayFacts(connected, len(relay.sessions), len(relay.peers.by_host))

    def _track(self, rank: NativeRank | FlodlRank, connection: Connection) -> None:
        self._ranks.add(rank)
        connection.on_closed.append(lambda _: self._ranks.discard(rank))

    def _perform(self, action: Action) -> None:
        match action:
            case ShareSegment(peer, segment):
                cast(NativeRank | FlodlRank, peer).share(segment)
            case Dial():
                self.port.dial(action)
            case DialStandby(address):
                self.port.search(address)
            case Follow():
                self._link_afresh()
            case SaveBallot(ballot) if self._standby:
                self._standby.save(ballot, self.relay.succession.address)
            case TakeOver() if self._standby:
                self._standby.take_over(action, self)
            case StopLeading() if self._standby:
                self._standby.stop_leading()

    def _check(self) -> None:
        now = self.driver.now()
        for rank in list(self._ranks):
            rank.check(now)
        if self.relay.uplink.wants_dial(now):
            self._link_in_doubt.set()
        self._record_standbys()
        if self._standby:
            self._standby.check(self)

    def _record_standbys(self) -> None:
        """For this user's commands, which know only the first controller's address."""
        mandate = self.relay.succession.ballot.replica.mandate
        if self._origin and mandate.index and mandate.addresses() != self._recorded:
            self._recorded = mandate.addresses()
            try:
                record_standbys(self._origin, self._recorded)
            except OSError as error:
                self.log.debug("cannot record the standbys", why=str(error))

    def _link_afresh(self) -> None:
        """Also ends what waits for the old controller, which may never say that it has gone."""
        if self._linking:
            self._linking.cancel()
        self._linking = asyncio.create_task(self._stay_linked())
        self._linking.add_done_callback(self.driver.crash_with)
        for tunnel in list(self._tunnels):
            tunnel.refuse(ConnectionLostError("Another controller has taken over."))

    async def _stay_linked(self) -> None:
        """Fails only if a controller that was never reached turns this relay away."""
        uplink, now, deadlines = self.relay.uplink, self.driver.now, self._dialer.deadlines
        log_backoff = LogBackoff(deadlines.late_notice_s)
        while controller := self._controller():
            self._link_in_doubt.clear()
            if not uplink.wants_dial(now()):
                await self._link_in_doubt.wait()
                continue
            try:
                await self._dialer.dial(Service.CONTROLLER, controller, self._serve_uplink)
            except FlodlError as error:
                passing = isinstance(error, ConnectionLostError | DeadlineError)
                if not passing and not uplink.dials:
                    raise
                if log_backoff.due(uplink.heard_at, now()):
                    where = str(controller)
                    self.log.warning("waiting for the controller", address=where, why=str(error))
                # Quick at first, since a reset link has only moments to come back.
                pause_s = min(_FIRST_PAUSE_S + (now() - uplink.heard_at) / 16, _LONGEST_PAUSE_S)
                await asyncio.sleep(pause_s if passing else 1)

    def _serve_uplink(self, connection: Connection) -> Parser[None]:
        relay, succession = self.relay, self.relay.succession
        if relay.uplink.wants_dial(self.driver.now()):
            self.driver.watch(connection, connection)
            connection.on_closed.append(lambda _: self._link_in_doubt.set())
            address, is_to_origin = succession.address, succession.target == succession.origin
            if succession.target != SELF:
                address = self.port.address_for(connection, is_to_origin=is_to_origin)
            relay.link(connection, address, self.driver.now(), connection.local_address.port)
            self.driver.flush()
        else:
            connection.close("the old link came back first")
        yield from self.driver.serve(connection, connection)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Future[None]]:
        """The future fails if the relay cannot go on."""
        if self._standby:
            await self._standby.open(self)
        self._link_afresh()
        self.driver.flush()
        try:
            yield self.driver.crashed
        finally:
            await self._leave()

    async def _leave(self) -> None:
        standby = None if self.driver.crashed.done() else self._standby
        if standby:
            await standby.before_leaving(self)
        assert self._linking
        self._linking.cancel()
        link = cast(Connection | None, self.relay.uplink.peer)
        self.relay.shut_down()
        self.driver.flush()
        if standby:
            await standby.after_leaving()
        self.driver.stop()
        await asyncio.wait([self._linking])  # the loop writes the last words meanwhile
        if self._standby:
            await self._standby.close()
        await self.port.close()
        if link:
            link.abort("the daemon stopped")


@contextlib.asynccontextmanager
async def running_relay(
    sock: socket.socket,
    controller: Address,
    name: str,
    salt: Salt,
    deadlines: Deadlines,
    peering: Peering,
    *,
    status: socket.socket | None = None,
    standby: Standby | None = None,
) -> AsyncIterator[asyncio.Future[None]]:
    """Serve on `sock` inside the block. The future fails if the relay cannot go on."""
    hints = known_standbys(controller)
    daemon = RelayDaemon(controller, name, salt, deadlines, peering, standby, hints)
    async with contextlib.AsyncExitStack() as stack:
        if status:
            from flodl_py._status.server import serving_relay  # aiohttp is slow to import

            await stack.enter_async_context(serving_relay(status, daemon.facts, daemon.log))
        await stack.enter_async_context(accepting(sock, daemon.serve, deadlines, daemon.log))
        yield await stack.enter_async_context(daemon.running())
