"""Requests to the controller's control service, from a command or, through its relay, a rank."""

from typing import Self, TypeVar

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.forks import disown_in_children
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address
from flodl_py._net.blocking import BlockingChannel
from flodl_py._protocol import control_messages as c
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.handshake import Service
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import ProtocolError

_Answer = TypeVar("_Answer", bound=m.Message)


class ControlClient:
    def __init__(
        self, address: Address, salt: Salt, deadlines: Deadlines, service: Service = Service.RELAY
    ) -> None:
        self._salt = salt
        self._channel = BlockingChannel(address, deadlines, service)
        disown_in_children(self)

    def __enter__(self) -> Self:
        try:
            self._channel.connect(self._salt)
        except BaseException:
            self.disown()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.disown()

    def disown(self) -> None:
        self._channel.socket.close()

    def interrupt(self) -> None:
        """From any thread: make the request that is under way fail."""
        self._channel.socket.interrupt()

    def ask(self, request: m.Message, kind: type[_Answer], payload: Bytes | None = None) -> _Answer:
        self._channel.send(request, payload)
        answer, _ = self._receive()
        if not isinstance(answer, kind):
            raise unexpected(answer)
        return answer

    def _receive(self) -> tuple[m.Message, Bytes | None]:
        while isinstance((frame := self._channel.receive())[0], m.Heartbeat):
            pass
        return frame

    def fetch_piece(self, name: str, offset: int) -> Bytes:
        """Of the checkpoint that the last inquiry found."""
        self._channel.send(c.Fetch(name, offset))
        _, piece = self._receive()
        if piece is None or not len(piece):
            raise ProtocolError(f"The checkpoint's {name} ended after {offset} bytes.")
        return piece
