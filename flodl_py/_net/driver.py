"""Runs a state machine on the event loop: events and the time in, actions out."""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

from flodl_py._base.logs import Logger
from flodl_py._net.connection import Connection
from flodl_py._protocol.actions import Action, Close, Log, Machine, Peer, Send
from flodl_py._protocol.messages import Message
from flodl_py._protocol.parsing import Parser
from flodl_py._reduce.dtypes import Bytes


class Endpoint(Protocol):
    """What a machine's peers are, in a daemon."""

    def send(self, message: Message, payload: Bytes | None = None) -> None: ...
    def close(self) -> None: ...


class Driver:
    def __init__(
        self,
        machine: Machine,
        log: Logger,
        perform: Callable[[Action], None],
        before_tick: Callable[[], None] | None = None,
    ) -> None:
        """`perform` carries out the actions that are particular to this machine."""
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self.crashed: asyncio.Future[None] = self._loop.create_future()
        self._machine = machine
        self._log = log
        self._perform = perform
        self._before_tick = before_tick
        self._flushing = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = float("inf")
        self._stopped = False

    def watch(self, connection: Connection, peer: Peer) -> None:
        connection.on_bytes = lambda: self._machine.heard(peer, self.now())
        connection.on_closed.append(lambda reason: self.closed(peer, reason))

    def serve(self, connection: Connection, peer: Peer) -> Parser[None]:
        while True:
            message, payload = yield from connection.receive()
            if not connection.closed:
                self.receive(peer, message, payload)
            del payload  # not to hold a chunk while the connection idles

    def receive(self, peer: Peer, message: Message, payload: Bytes | None = None) -> None:
        if not self._stopped:
            try:
                self._machine.receive(peer, message, payload, self.now())
            finally:
                self.flush()

    def closed(self, peer: Peer, reason: str) -> None:
        if not self._stopped:
            self._machine.closed(peer, reason, self.now())
            self.flush()

    def flush(self) -> None:
        """Call after anything that may have given the machine something to say."""
        if self._flushing or self._stopped:
            return
        self._flushing, outbox = True, self._machine.outbox
        try:
            while outbox:
                action = outbox.popleft()
                if isinstance(action, Send):
                    action.peer.send(action.message, action.payload)  # type: ignore[attr-defined]
                else:
                    self._carry_out(action)
        except Exception as error:
            self._crash(error)
            return
        finally:
            self._flushing = False
        if self._machine.deadline < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = self._machine.deadline
            # uvloop's timers round to a millisecond, and an early tick would only spin.
            self._timer = self._loop.call_at(self._timer_due + 0.001, self._tick)

    def _carry_out(self, action: Action) -> None:
        match action:
            case Close(peer):
                cast(Endpoint, peer).close()
            case Log(level, name, fields):
                getattr(self._log, level)(name, **fields)
            case _:
                self._perform(action)

    def _tick(self) -> None:
        self._timer_due = float("inf")
        try:
            if self._before_tick:
                self._before_tick()
            self._machine.tick(self.now())
        except Exception as error:
            self._crash(error)
        self.flush()

    def crash_with(self, task: "asyncio.Task[None]") -> None:
        """As a done callback, for a task that the daemon cannot run without."""
        if not task.cancelled() and (error := task.exception()):
            self._crash(error)

    def _crash(self, error: BaseException) -> None:
        """Past a lost action or tick the machine cannot be trusted. Peers survive its death."""
        self.stop()
        if not self.crashed.done():
            self.crashed.set_exception(error)

    def stop(self) -> None:
        """Freeze the machine, so that closing the daemon's sockets does not look like losses."""
        self._stopped = True
        if self._timer:
            self._timer.cancel()
