"""Carries a rank's requests to the controller, on a connection of their own.

So a rank needs to reach only its relay, and a checkpoint does not queue in front of a round.
"""

import asyncio
from functools import partial

from flodl_py._net.address import Address
from flodl_py._net.connection import Connection
from flodl_py._net.dialing import Dialer
from flodl_py._protocol.actions import unexpected
from flodl_py._protocol.control_messages import Request
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.messages import Heartbeat, Refused
from flodl_py._protocol.parsing import Parser
from flodl_py._protocol.records import Failure
from flodl_py.errors import ConnectionLostError, FlodlError


class Tunnel:
    def __init__(self, rank: Connection, controller: Address, dialer: Dialer) -> None:
        self._rank = rank
        self._dial = partial(dialer.dial, Service.CONTROLLER, controller)
        self._idle: Connection | None = None  # the far end, while it owes no answer

    def serve(self, first: Request) -> Parser[None]:
        opening = asyncio.create_task(self._open(first))
        self._rank.on_gone.append(opening.cancel)
        while True:
            message, payload = yield from self._rank.receive()
            upstream, self._idle = self._idle, None
            if upstream is None or not isinstance(message, Request):
                raise unexpected(message)
            upstream.send(message, payload)

    async def _open(self, first: Request) -> None:
        try:
            await self._dial(lambda upstream: self._answers(upstream, first))
        except FlodlError as error:
            self._give_up(str(error))

    def _answers(self, upstream: Connection, first: Request) -> Parser[None]:
        upstream.on_closed.append(self._give_up)
        self._rank.on_closed.append(upstream.abort)
        upstream.send(first)
        while not self._rank.closed:
            message, payload = yield from upstream.receive()
            self._rank.send(message, payload)
            if isinstance(message, Refused):
                self._rank.close()
            elif not isinstance(message, Heartbeat):
                self._idle = upstream
        upstream.abort("its rank has gone")
        while True:
            yield from upstream.receive()

    def _give_up(self, why: str) -> None:
        error = ConnectionLostError(f"The relay cannot reach the controller: {why}.")
        self._rank.send(Refused(Failure.of(error)))
        self._rank.close()
