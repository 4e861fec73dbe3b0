"""A native connection on a blocking socket, for processes whose thread waits for the round."""

import contextlib
import errno
import socket
import struct
import threading
import time
from collections import deque

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address, is_hopeless, is_loopback
from flodl_py._protocol import handshake
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.messages import Message, Refused
from flodl_py._protocol.parsing import Buffer, Feeder, Parser
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import ConfigError, ConnectionLostError, DeadlineError, FlodlError

_RETRY_S = 0.05
_SETTINGS = {Service.RELAY: "FLODL_RELAY", Service.CONTROLLER: "--controller"}


class BlockingSocket:
    """A socket to a daemon whose every wait has a deadline, and whose errors are ours."""

    def __init__(
        self,
        address: Address,
        deadlines: Deadlines,
        service: Service = Service.RELAY,
        setting: str | None = None,
    ) -> None:
        """`setting` is where the user gave the address, if not in the usual place."""
        self.address = address
        self._peer = service.name.lower()
        self._setting = setting or _SETTINGS[service]
        self._deadlines = deadlines
        self._socket: socket.socket | None = None
        self._interrupted = threading.Event()
        self._read_s = deadlines.handshake_s

    def connect(self) -> bool:
        """Dial until the daemon is up. Returns whether it is on loopback."""
        give_up = time.monotonic() + self._deadlines.connect_s
        while True:
            try:
                timeout = max(give_up - time.monotonic(), _RETRY_S)
                sock = self._socket = socket.create_connection(self.address, timeout)
                # Dialling a closed port in the ephemeral range can connect a socket to itself.
                if sock.getsockname() == sock.getpeername():
                    raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
                loopback = is_loopback(sock.getpeername()[0])
                break
            except OSError as error:
                self.close()
                self._raise_unless_worth_retrying(error, give_up)
            if self._interrupted.wait(_RETRY_S):
                raise self._lost("it was interrupted")
        if self._interrupted.is_set():
            raise self._lost("it was interrupted")
        sock.settimeout(None)  # the kernel's own timeouts save a poll before every call
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._set_timeout(socket.SO_SNDTIMEO, self._deadlines.write_s)
        self._set_timeout(socket.SO_RCVTIMEO, self._read_s)
        return loopback

    def _raise_unless_worth_retrying(self, error: OSError, give_up: float) -> None:
        if is_hopeless(error) or isinstance(error, socket.gaierror):
            raise ConfigError(
                f"Cannot dial the {self._peer} at {self.address}: {error}. Check {self._setting}."
            ) from None
        if time.monotonic() >= give_up:
            raise DeadlineError(
                f"No {self._peer} answered at {self.address} within {self._deadlines.connect_s:g} "
                f"s: {error}. Start `flodl {self._peer}`, or check {self._setting}."
            ) from None

    @property
    def closed(self) -> bool:
        return self._socket is None

    def handshake_done(self) -> None:
        self._read_s = self._deadlines.patience_s
        self._set_timeout(socket.SO_RCVTIMEO, self._read_s)

    def _set_timeout(self, option: int, seconds: float) -> None:
        timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        self._open().setsockopt(socket.SOL_SOCKET, option, timeval)

    def _open(self) -> socket.socket:
        if self._socket is None:
            raise OSError(errno.EBADF, "it is closed")
        return self._socket

    def write(self, *buffers: Buffer) -> None:
        pending = list(buffers)
        try:
            while pending:
                sent = self._open().sendmsg(pending)
                while pending and sent >= len(pending[0]):
                    sent -= len(pending.pop(0))
                if sent:
                    pending[0] = memoryview(pending[0])[sent:]
        except BlockingIOError:
            raise self._silent("took no data", self._deadlines.write_s) from None
        except OSError as error:
            raise self._lost(error.strerror or str(error)) from None

    def read_into(self, buffer: memoryview) -> int:
        try:
            count = self._open().recv_into(buffer)
        except BlockingIOError:
            raise self._silent("sent nothing", self._read_s) from None
        except OSError as error:
            raise self._lost(error.strerror or str(error)) from None
        if not count:
            raise self._lost(f"the {self._peer} closed it")
        return count

    def _silent(self, what: str, seconds: float) -> DeadlineError:
        return DeadlineError(
            f"The {self._peer} at {self.address} {what} for {seconds:g} s. Check that it is "
            "running, or raise FLODL_NET_TIMEOUT_SCALE."
        )

    def _lost(self, cause: str) -> ConnectionLostError:
        if self._interrupted.is_set():
            return ConnectionLostError("This rank was closed or cancelled during the call.")
        return ConnectionLostError(
            f"The connection to the {self._peer} at {self.address} ended: {cause}. "
            f"See the {self._peer}'s log, and connect again."
        )

    def interrupt(self) -> None:
        """From any thread: make the call that waits on this socket fail."""
        self._interrupted.set()
        with contextlib.suppress(OSError):
            self._open().shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close this process's descriptor. In a forked child that tells the relay nothing."""
        if self._socket is not None:
            self._socket.close()
            self._socket = None


class BlockingChannel:
    def __init__(
        self, address: Address, deadlines: Deadlines, service: Service = Service.RELAY
    ) -> None:
        self.socket = BlockingSocket(address, deadlines, service)
        self._service = service
        self._frames: deque[tuple[Message, Bytes | None]] = deque()
        self._proved = False

    def connect(self, salt: Salt) -> None:
        self._feeder = Feeder(self._parse(salt, self.socket.connect()))
        while not self._proved:
            self._read()
        self.socket.handshake_done()

    def _parse(self, salt: Salt, loopback: bool) -> Parser[None]:
        self._framing = yield from handshake.dial(
            self.socket.write, salt, self._service, loopback=loopback
        )
        self._proved = True
        while True:
            self._frames.append((yield from self._framing.read()))

    def _read(self) -> None:
        self._feeder.advance(self.socket.read_into(self._feeder.buffer()))

    def send(self, message: Message, payload: Bytes | None = None) -> None:
        try:
            self.socket.write(*self._framing.encode(message, payload))
        except ConnectionLostError:
            while True:  # raises the relay's reason if it left one, and else the loss
                self.receive()

    def send_last(self, message: Message) -> None:
        with contextlib.suppress(FlodlError):
            self.socket.write(*self._framing.encode(message))

    def receive(self) -> tuple[Message, Bytes | None]:
        while not self._frames:
            self._read()
        message, payload = self._frames.popleft()
        if isinstance(message, Refused):
            raise message.failure.error()
        return message, payload
