"""What a state machine asks of the world. The daemons and the simulator both carry these out."""

from collections import deque
from collections.abc import Hashable
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from flodl_py._protocol.messages import Message
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import ProtocolError

Peer: TypeAlias = Hashable  # a connection; machines only compare it and hand it back
Level: TypeAlias = Literal["debug", "info", "warning", "error"]


class Action(Struct):
    pass


class Send(Action):
    peer: Peer
    message: Message
    payload: Bytes | None = None


class Close(Action):
    """Close once all that was sent is out. The machine has already forgotten the peer."""

    peer: Peer


class Log(Action):
    level: Level
    name: str
    fields: dict[str, object]


class Outbox(deque[Action]):
    """Actions in the order in which they must happen."""

    def send(self, peer: Peer, message: Message, payload: Bytes | None = None) -> None:
        self.append(Send(peer, message, payload))

    def log(self, level: Level, event: str, /, **fields: object) -> None:
        self.append(Log(level, event, fields))


class Machine(Protocol):
    outbox: Outbox
    deadline: float  # when `tick` is next due

    def receive(self, peer: Peer, message: Message, payload: Bytes | None, now: float) -> None: ...
    def heard(self, peer: Peer, now: float) -> None: ...
    def closed(self, peer: Peer, reason: str, now: float) -> None: ...
    def tick(self, now: float) -> None: ...


def unexpected(message: Message) -> ProtocolError:
    return ProtocolError(f"A {type(message).__name__} message is out of place here.")
