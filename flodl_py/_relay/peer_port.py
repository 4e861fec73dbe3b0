"""The sockets between relays: this one's listener, and its dials."""

import asyncio
import contextlib
import ipaddress
import socket
from dataclasses import dataclass

from flodl_py._net.address import Address, listen, local_address, parse_address
from flodl_py._net.connection import Connection
from flodl_py._net.dialing import Dialer
from flodl_py._net.driver import Driver
from flodl_py._net.handshake_limiter import HandshakeLimiter
from flodl_py._net.listener import accepting
from flodl_py._net.locating import names_loopback
from flodl_py._protocol import handshake, invitation
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.messages import Greet, Message
from flodl_py._protocol.parsing import Parser, read
from flodl_py._relay.machine import Relay
from flodl_py._relay.peers import Dial
from flodl_py._relay.standby_port import StandbyPort
from flodl_py.errors import (
    ConfigError,
    ConnectionLostError,
    DeadlineError,
    FlodlError,
    ProtocolError,
)

_PEER = handshake.Service.PEER


@dataclass(frozen=True)
class Peering:
    listen: Address | None = None  # None is a free port of the address that reaches the controller
    advertise: Address | None = None
    dial_only: bool = False
    sock: socket.socket | None = None  # that listens already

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
        # With the controller, and so perhaps with other relays.
        origin = relay.succession.origin
        self._shares_loopback = not origin or names_loopback(parse_address(origin, "--controller"))
        self._accepting: asyncio.Task[None] | None = None
        self._follows_uplink = not (peering.listen or peering.sock)
        self.standby: StandbyPort | None = None
        if sock := peering.sock or (peering.listen and listen(peering.listen, "--peer-listen")):
            self._open(sock)

    def reopen(self, address: str) -> bool:
        """A standby listens where it did before it restarted: it may be needed for an election."""
        known = parse_address(address, "A standby's address")
        if self._bound is None and not self._peering.dial_only:
            with contextlib.suppress(ConfigError):
                self._open(listen(known, "--peer-listen"))
        return self._bound is not None

    def own_address(self) -> Address:
        """As this process dials it."""
        assert self._bound
        host = ipaddress.ip_address(self._bound.host)
        loopback = "::1" if host.version == 6 else "127.0.0.1"
        return Address(loopback, self._bound.port) if host.is_unspecified else self._bound

    def may_dial(self, address: Address) -> bool:
        return self._shares_loopback or not names_loopback(address)

    def address_for(self, uplink: Connection, *, is_to_origin: bool = False) -> str | None:
        """What to tell the controller, now that the address which reaches it is known."""
        self._shares_loopback, own = uplink.loopback, uplink.local_address.host
        if self._bound and self._follows_uplink and self._bound.host != own and not uplink.loopback:
            assert self._accepting  # at an address that this host no longer has, or uses
            self._accepting.cancel()
            self._bound = None
        # So that users can name a standby as they name the controller. Not on that one's machine.
        takes_its_port = self.standby and is_to_origin and uplink.address.host != own
        if self._bound is None and not self._peering.dial_only and takes_its_port:
            with contextlib.suppress(ConfigError):
                self._open(listen(Address(own, uplink.address.port), "--peer-listen"))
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

    def search(self, address: str) -> None:
        self._spawn(asyncio.create_task(self._search(address)))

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
        self._accepting = asyncio.create_task(accept_forever())
        self._spawn(self._accepting)

    def _accept(self, connection: Connection) -> Parser[None]:
        self._limiter.enter(connection)
        magic, standby = bytes((yield from read(len(handshake.MAGIC)))), self.standby
        if magic == invitation.MAGIC and standby and (desk := standby.desk()):
            yield from desk.admit_guest(connection)
        connection.framing = yield from handshake.accept(
            connection.write,
            self._dialer.salt,
            _PEER,
            magic,
            loopback=connection.loopback,
            stands_by=standby is not None,
        )
        first, payload = yield from connection.receive()
        self._limiter.leave(connection)
        if standby and not isinstance(first, Greet):
            yield from standby.serve(connection, first, payload)
        host = self._check_greeting(first)
        connection.send(Greet(self._relay.host, host))
        yield from self._serve(connection, host)

    async def _dial(self, order: Dial) -> None:
        settled = asyncio.Event()

        def greet(connection: Connection) -> Parser[None]:
            self._track(connection)
            connection.on_closed.append(lambda _: settled.set())
            connection.send(Greet(self._relay.host, order.host))
            host = self._check_greeting((yield from connection.receive())[0])
            settled.set()
            yield from self._serve(connection, host)

        try:
            address = parse_address(order.address, "A relay's address")
            if self.may_dial(address):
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

    async def _search(self, text: str) -> None:
        succession, driver = self._relay.succession, self._driver

        def ask(connection: Connection) -> Parser[None]:
            self._track(connection)
            driver.watch(connection, connection)
            succession.dialled(text, connection, driver.now())
            driver.flush()
            yield from driver.serve(connection, connection)

        try:
            address = parse_address(text, "A standby's address")
            if text == succession.origin or self.may_dial(address):
                await self._dialer.dial(handshake.Service.CONTROLLER, address, ask)
                return
        except (ConnectionLostError, DeadlineError):
            pass
        except FlodlError:  # another program has the port now
            await asyncio.sleep(self._deadlines.late_notice_s)
        succession.dialled(text, None, driver.now())

    def _track(self, connection: Connection) -> None:
        self._dialled.add(connection)
        connection.on_gone.append(lambda: self._dialled.discard(connection))

    def _check_greeting(self, greeting: Message) -> str:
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
