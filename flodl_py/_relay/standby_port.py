"""A standby's side of the connections that are meant for a controller."""

from collections.abc import Callable
from typing import Protocol

from flodl_py._net.connection import Connection
from flodl_py._net.driver import Driver
from flodl_py._protocol import control_messages as c
from flodl_py._protocol import messages as m
from flodl_py._protocol.parsing import Parser
from flodl_py._reduce.dtypes import Bytes
from flodl_py._relay.succession import Succession
from flodl_py.errors import ConnectionLostError


class Desk(Protocol):
    """A controller in this process."""

    def admit_guest(self, connection: Connection) -> Parser[None]: ...
    def serve(
        self, connection: Connection, first: m.Message, payload: Bytes | None
    ) -> Parser[None]: ...


class StandbyPort:
    def __init__(
        self,
        succession: Succession,
        driver: Driver,
        desk: Callable[[], Desk | None],
        forward: Callable[[Connection, c.Request], Parser[None] | None],
    ) -> None:
        """`forward` carries a request to the controller, if there is one."""
        self.desk = desk
        self._succession = succession
        self._driver = driver
        self._forward = forward

    def serve(
        self, connection: Connection, first: m.Message, payload: Bytes | None
    ) -> Parser[None]:
        if isinstance(first, m.Seek):
            self._driver.watch(connection, connection)
            self._driver.receive(connection, first)
            yield from self._driver.serve(connection, connection)
        elif desk := self.desk():
            yield from desk.serve(connection, first, payload)
        elif isinstance(first, c.Request):
            yield from self._forward(connection, first) or ()
            raise ConnectionLostError(
                "This standby has no controller, and too few hosts are in touch to elect one."
            )
        connection.send(m.Located(None, self._succession.addresses()))
        connection.close()
        while True:
            yield from connection.receive()
