"""Requests to the controller's control service, from a command or, through its relay, a rank."""

import hashlib
from collections.abc import Callable
from typing import Self, TypeVar

import numpy as np

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.forks import disown_in_children
from flodl_py._base.limits import MAX_PAYLOAD_BYTES
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address
from flodl_py._net.blocking import BlockingChannel
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.records import Manifest, StoredFile
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import ProtocolError

_Answer = TypeVar("_Answer", bound=m.Message)


def describe_file(data: bytes) -> StoredFile:
    return StoredFile(len(data), hashlib.sha256(data).hexdigest())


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

    def ask(self, request: m.Request, kind: type[_Answer], payload: Bytes | None = None) -> _Answer:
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
        self._channel.send(m.Fetch(name, offset))
        _, piece = self._receive()
        if piece is None or not len(piece):
            raise ProtocolError(f"The checkpoint's {name} ended after {offset} bytes.")
        return piece

    def fetch(self, manifest: Manifest, name: str) -> bytes:
        """A file of the checkpoint that the last inquiry found."""
        pieces, offset = [], 0
        while offset < manifest.files[name].nbytes:
            self._channel.send(m.Fetch(name, offset))
            _, piece = self._receive()
            if piece is None:
                raise ProtocolError(f"The checkpoint's {name} ended after {offset} bytes.")
            pieces.append(piece.data)
            offset += len(piece)
        return b"".join(pieces)

    def deposit(self, manifest: Manifest, read: Callable[[str], bytes]) -> str:
        """Sends the files that the controller lacks. Returns where the checkpoint is there."""
        receipt = self.ask(m.Deposit(manifest), m.Receipt)
        while receipt.wanted:
            data = np.frombuffer(read(receipt.wanted), np.uint8)
            for start in range(0, len(data), MAX_PAYLOAD_BYTES):
                receipt = self.ask(m.Piece(), m.Receipt, data[start : start + MAX_PAYLOAD_BYTES])
        return receipt.path
