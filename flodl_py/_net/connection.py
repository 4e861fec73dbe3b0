"""One connection on the event loop: it feeds a parser, and closes without losing last words."""

import asyncio
import socket
import struct
from collections.abc import Callable
from typing import TypeAlias, cast

from flodl_py._base.limits import MIB
from flodl_py._base.logs import Logger
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address, is_loopback
from flodl_py._protocol.frames import Framing
from flodl_py._protocol.handshake import MAGIC, Service, accept
from flodl_py._protocol.messages import Message, Refused
from flodl_py._protocol.parsing import Buffer, Feeder, Parser, read
from flodl_py._protocol.records import Failure
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import FlodlError

Serve: TypeAlias = Callable[["Connection"], Parser[None]]  # reads a connection to its end

_DISCARD = memoryview(bytearray(MIB))
_TCP_INFO_RTT = struct.Struct("=68xI")  # microseconds, in Linux's struct tcp_info


def _ignore(*_: object) -> None:
    pass


class Connection(asyncio.BufferedProtocol):
    def __init__(self, serve: Serve, log: Logger, linger_s: float | None) -> None:
        self.framing: Framing | None = None  # once the salt is proved
        self.linger_s = linger_s  # how long the peer has to read our last words
        self.on_bytes: Callable[[], None] = _ignore
        self.on_drained: Callable[[], None] = _ignore
        self.on_closed: list[Callable[[str], None]] = []  # each is called once, with the reason
        self.on_gone: list[Callable[[], object]] = []  # when the descriptor is released
        self.error: Exception | None = None
        self.closed = False
        self.congested = False
        self._serve = serve
        self._log = log
        self._feeder: Feeder | None = None
        self._linger: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=4 * MIB, low=MIB)
        name = transport.get_extra_info("peername")
        if name is None:  # reset before it was accepted
            self.abort("the connection was reset")
            return
        self.address = Address(*name[:2])
        self.local_address = Address(*transport.get_extra_info("sockname")[:2])
        self.loopback = is_loopback(self.address.host)
        # Heartbeats catch a lost host long before. This frees a connection that has none.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._feeder = Feeder(self._serve(self))

    def get_buffer(self, sizehint: int) -> memoryview:
        return _DISCARD if self._feeder is None else self._feeder.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        if self._feeder is None:
            return
        self.on_bytes()
        try:
            self._feeder.advance(nbytes)
        except Exception as error:
            self.refuse(error)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self.on_drained()

    def eof_received(self) -> None:
        self.abort("its connection closed")

    def connection_lost(self, exc: Exception | None) -> None:
        if self._linger:
            self._linger.cancel()
        self._finish("its connection was reset" if exc else "its connection closed")
        while self.on_gone:
            self.on_gone.pop()()

    def accept(self, salt: Salt, service: Service, magic: bytes = b"") -> Parser[None]:
        """The listener's side of the handshake. Pass `magic` if that has been read already."""
        magic = magic or bytes((yield from read(len(MAGIC))))
        self.framing = yield from accept(self.write, salt, service, magic, loopback=self.loopback)

    def receive(self) -> Parser[tuple[Message, Bytes | None]]:
        assert self.framing
        return self.framing.read()

    def write(self, *buffers: Buffer) -> None:
        """The loop keeps references, so the buffers must not change until the peer has them."""
        if not (self.closed or self._transport.is_closing()):
            self._transport.writelines(buffers)

    def send(self, message: Message, payload: Bytes | None = None) -> None:
        if self.framing and not self.closed:
            self.write(*self.framing.encode(message, payload))

    def refuse(self, error: Exception) -> None:
        """End this connection alone, and tell the peer why if it has proved the salt."""
        if self.closed:
            return
        self.error = error
        if isinstance(error, FlodlError):
            self._log.warning("connection refused", peer=str(self.address), reason=str(error))
        else:
            self._log.error("internal error", peer=str(self.address), exc_info=error)
        self.send(Refused(Failure.of(error)))
        self.close(str(error))

    def close(self, reason: str = "we closed its connection") -> None:
        """Half-close and discard input: a full close would reset what the peer has yet to read."""
        if self.closed:
            return
        if not self._transport.is_closing():
            self._transport.write_eof()
            if self.linger_s is not None:
                loop = asyncio.get_running_loop()
                self._linger = loop.call_later(self.linger_s, self._transport.abort)
        self._finish(reason)

    def abort(self, reason: str) -> None:
        self._transport.abort()
        self._finish(reason)

    def _finish(self, reason: str) -> None:
        self.closed = True
        self._feeder = None
        self.on_bytes = self.on_drained = _ignore
        while self.on_closed:
            self.on_closed.pop(0)(reason)

    def round_trip_s(self) -> float:
        """The kernel's estimate, or 0 where it gives none."""
        try:
            sock = self._transport.get_extra_info("socket")
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_RTT.size)
            return float(_TCP_INFO_RTT.unpack(info)[0]) / 1e6
        except (AttributeError, OSError, struct.error):
            return 0.0
