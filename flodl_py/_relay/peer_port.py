"""The sockets between relays: this one's listener, and its dials."""

import asyncio
import contextlib
import ipaddress
import socket
from dataclasses import dataclass

from flodl_py._net.address import Address, is_loopback, listen, local_address, parse_address
from flodl_py._net.connection import Connection
from flodl_py._net.dialing import Dialer
from flodl_py._net.driver import Driver
from flodl_py._net.handshake_limiter import HandshakeLimiter
from flodl_py._net.listener import accepting
from flodl_py._protocol import handshake
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.messages import Greet
from flodl_py._protocol.parsing import Parser
from flodl_py._relay.machine import Relay
from flodl_py._relay.peers import Dial
from flodl_py.errors import ConfigError, FlodlError, ProtocolError

_PEER = handshake.Service.PEER


@dataclass(frozen=True)
class Peering:
    listen: Address | None = None  # None is a free port of the address that reaches the controller
    advertise: Address | None = None
    dial_only: bool = False

    def flags(self) -> list[str]:
        addresses = {"--peer-listen": self.listen, "--advertise": self.advertise}
        given = [f"{flag}={address}" for flag, address in addresses.items() if address]
        return given + ["--dial-only"] * self.dial_only


class PeerPort:
    def __init__(self, peering: Peering, relay: Relay, driver: Driver, dialer: Dialer) -> None:
        self._peering = peering
        self._relay = relay
        self._driver = driver
        self._dialer = dialer
        self._deadlines = dialer.deadlines
        self._log = dialer.log
        self._limiter = HandshakeLimiter(self._deadlines.handshake_s)
        self._tasks: set[asyncio.Task[None]] = set()
        self._dialled: set[Connection] = set()
        self._unreached: set[str] = set()  # addresses that have had their one notice
        self._bound: Address | None = None
        self._shares_loopback = False  # with the controller, and so perhaps with other relays
        if peering.listen:
            self._open(listen(peering.listen, "--peer-listen"))

    def address_for(self, uplink: Connection) -> str | None:
        """What to tell the controller, now that the address which reaches it is known."""
        self._shares_loopback, own = uplink.loopback, uplink.local_address.host
        if self._bound is None and not self._peering.dial_only:
            try:
                self._open(listen(Address(own, 0), "--peer-listen"))
            except ConfigError as error:
                self._log.warning("other relays cannot dial this one", why=str(error))
        if self._bound is None:
            return None
        host, port = self._bound
        is_any = ipaddress.ip_address(host).is_unspecified
        return str(self._peering.advertise or Address(own if is_any else host, port))

    def dial(self, order: Dial) -> None:
        self._spawn(asyncio.create_task(self._dial(order)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for connection in list(self._dialled):
            connection.abort("the daemon stopped")

    def _spawn(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self._driver.crash_with)

    def _open(self, sock: socket.socket) -> None:
        async def accept_forever() -> None:
            async with accepting(sock, self._accept, self._deadlines, self._log):
                await asyncio.Future()

        self._bound = local_address(sock)
        self._log.info("listening for relays", address=str(self._bound))
        self._spawn(asyncio.create_task(accept_forever()))

    def _accept(self, connection: Connection) -> Parser[None]:
        self._limiter.enter(connection)
        yield from connection.accept(self._dialer.salt, _PEER)
        host = yield from self._read_greeting(connection)
        self._limiter.leave(connection)
        connection.send(Greet(self._relay.host, host))
        yield from self._serve(connection, host)

    async def _dial(self, order: Dial) -> None:
        settled = asyncio.Event()

        def greet(connection: Connection) -> Parser[None]:
            self._dialled.add(connection)
            connection.on_gone.append(lambda: self._dialled.discard(connection))
            connection.on_closed.append(lambda _: settled.set())
            connection.send(Greet(self._relay.host, order.host))
            host = yield from self._read_greeting(connection)
            settled.set()
            yield from self._serve(connection, host)

        try:
            address = parse_address(order.address, "A relay's address")
            if self._shares_loopback or not _names_loopback(address):
                link = await self._dialer.dial(_PEER, address, greet)
                try:
                    await asyncio.wait_for(settled.wait(), self._deadlines.handshake_s)
                except TimeoutError:
                    link.abort("it did not answer the greeting")
        except FlodlError as error:
            if order.address not in self._unreached:
                self._unreached.add(order.address)
                self._log.info("cannot dial a relay", address=order.address, why=str(error))
        self._relay.peers.back_off(order.host, self._driver.now())

    def _read_greeting(self, connection: Connection) -> Parser[str]:
        greeting, _ = yield from connection.receive()
        if not isinstance(greeting, Greet):
            raise unexpected(greeting)
        if greeting.to != self._relay.host:
            raise ProtocolError(
                "A relay was dialled at an address that leads to another. Check each --advertise."
            )
        return greeting.host

    def _serve(self, connection: Connection, host: str) -> Parser[None]:
        self._driver.watch(connection, connection)
        self._relay.peers.attach(connection, host, self._driver.now())
        self._driver.flush()
        yield from self._driver.serve(connection, connection)


def _names_loopback(address: Address) -> bool:
    """Such an address of another machine would lead to a stranger's port on this one."""
    with contextlib.suppress(ValueError):
        return is_loopback(address.host)
    return False
