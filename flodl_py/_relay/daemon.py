"""The relay on an event loop: it accepts ranks, and keeps a link to the controller."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator
from typing import cast

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import MAX_UNVERIFIED_BYTES, Sizing
from flodl_py._base.log_backoff import LogBackoff
from flodl_py._base.logs import get_logger
from flodl_py._base.memory import available_bytes
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address
from flodl_py._net.connection import Connection
from flodl_py._net.dialing import Dialer
from flodl_py._net.driver import Driver
from flodl_py._net.handshake_limiter import HandshakeLimiter
from flodl_py._net.listener import accepting
from flodl_py._net.shared_memory import create_segment
from flodl_py._protocol import flodl_frames
from flodl_py._protocol.actions import Action, unexpected
from flodl_py._protocol.handshake import MAGIC, Service
from flodl_py._protocol.messages import Hello, ProxyHello, Request
from flodl_py._protocol.overview import RelayFacts
from flodl_py._protocol.parsing import Parser, read
from flodl_py._relay.flodl_rank import FlodlRank, FlodlService
from flodl_py._relay.machine import Relay
from flodl_py._relay.native_rank import NativeRank
from flodl_py._relay.peer_port import Peering, PeerPort
from flodl_py._relay.peers import Dial
from flodl_py._relay.session import ShareSegment
from flodl_py._relay.tunnel import Tunnel
from flodl_py.errors import ConnectionLostError, DeadlineError, FlodlError

_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.25


class _Daemon:
    def __init__(
        self, controller: Address, name: str, salt: Salt, deadlines: Deadlines, peering: Peering
    ) -> None:
        self.log = get_logger("relay")
        now = asyncio.get_running_loop().time()
        self.relay = Relay(secrets.token_hex(8), name, deadlines, Sizing(), create_segment, now)
        self.driver = Driver(self.relay, self.log, self._perform, self._check)
        self._dialer = Dialer(salt, deadlines, self.log)
        self.port = PeerPort(peering, self.relay, self.driver, self._dialer)
        self._controller = controller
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
        if isinstance(first, Request):
            yield from Tunnel(connection, self._controller, self._dialer).serve(first)
        raise unexpected(first)

    def facts(self) -> RelayFacts:
        relay = self.relay
        connected = not relay.uplink.wants_dial(self.driver.now())
        return RelayFacts(connected, len(relay.sessions), len(relay.peers.by_host))

    def _track(self, rank: NativeRank | FlodlRank, connection: Connection) -> None:
        self._ranks.add(rank)
        connection.on_closed.append(lambda _: self._ranks.discard(rank))

    def _perform(self, action: Action) -> None:
        if isinstance(action, Dial):
            self.port.dial(action)
        else:
            assert isinstance(action, ShareSegment)
            cast(NativeRank | FlodlRank, action.peer).share(action.segment)

    def _check(self) -> None:
        now = self.driver.now()
        for rank in list(self._ranks):
            rank.check(now)
        if self.relay.uplink.wants_dial(now):
            self._link_in_doubt.set()

    async def stay_linked(self) -> None:
        """Fails only if a controller that was never reached turns this relay away."""
        uplink, now = self.relay.uplink, self.driver.now
        log_backoff = LogBackoff(self._dialer.deadlines.late_notice_s)
        while True:
            self._link_in_doubt.clear()
            if not uplink.wants_dial(now()):
                await self._link_in_doubt.wait()
                continue
            try:
                await self._dialer.dial(Service.CONTROLLER, self._controller, self._serve_uplink)
            except FlodlError as error:
                passing = isinstance(error, ConnectionLostError | DeadlineError)
                if not passing and not uplink.dials:
                    raise
                if log_backoff.due(uplink.heard_at, now()):
                    where = str(self._controller)
                    self.log.warning("waiting for the controller", address=where, why=str(error))
                # Quick at first, since a reset link has only moments to come back.
                pause_s = min(_FIRST_PAUSE_S + (now() - uplink.heard_at) / 16, _LONGEST_PAUSE_S)
                await asyncio.sleep(pause_s if passing else 1)

    def _serve_uplink(self, connection: Connection) -> Parser[None]:
        if self.relay.uplink.wants_dial(self.driver.now()):
            self.driver.watch(connection, connection)
            connection.on_closed.append(lambda _: self._link_in_doubt.set())
            self.relay.link(connection, self.port.address_for(connection), self.driver.now())
            self.driver.flush()
        else:
            connection.close("the old link came back first")
        yield from self.driver.serve(connection, connection)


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
) -> AsyncIterator[asyncio.Future[None]]:
    """Serve on `sock` inside the block. The future fails if the relay cannot go on."""
    daemon = _Daemon(controller, name, salt, deadlines, peering)
    async with contextlib.AsyncExitStack() as stack:
        if status:
            from flodl_py._status.server import serving_relay  # aiohttp is slow to import

            await stack.enter_async_context(serving_relay(status, daemon.facts, daemon.log))
        linking = asyncio.create_task(daemon.stay_linked())
        linking.add_done_callback(daemon.driver.crash_with)
        daemon.driver.flush()
        await stack.enter_async_context(accepting(sock, daemon.serve, deadlines, daemon.log))
        try:
            yield daemon.driver.crashed
        finally:
            linking.cancel()
            link = cast(Connection | None, daemon.relay.uplink.peer)
            daemon.relay.shut_down()
            daemon.driver.flush()
            daemon.driver.stop()
            await asyncio.wait([linking])  # the loop writes the last words meanwhile
            await daemon.port.close()
            if link:
                link.abort("the daemon stopped")
