"""Bounds the connections that have not yet proved the salt, in number and in time."""

import asyncio

from flodl_py._base.limits import MAX_UNPROVED_CONNECTIONS
from flodl_py._net.connection import Connection
from flodl_py.errors import DeadlineError


class HandshakeLimiter:
    def __init__(self, deadline_s: float | None) -> None:
        self._deadline_s = deadline_s
        self._unproved: dict[Connection, asyncio.TimerHandle | None] = {}

    def enter(self, connection: Connection) -> None:
        if len(self._unproved) >= MAX_UNPROVED_CONNECTIONS:
            # The oldest goes, so that idle strangers cannot lock a real peer out.
            oldest = next(iter(self._unproved))
            self.leave(oldest)
            oldest.abort(f"over {MAX_UNPROVED_CONNECTIONS} connections had not proved the salt")
        timer = None
        if self._deadline_s is not None:
            late = DeadlineError(
                f"The peer did not finish its handshake in {self._deadline_s:g} s."
            )
            timer = asyncio.get_running_loop().call_later(self._deadline_s, connection.refuse, late)
        self._unproved[connection] = timer
        # A refused connection keeps its place for as long as it lingers.
        connection.on_gone.append(lambda: self.leave(connection))

    def leave(self, connection: Connection) -> None:
        if timer := self._unproved.pop(connection, None):
            timer.cancel()
