"""A training rank's connection to the run, which it makes again whenever it is lost."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
import xxhash

from flodl_py._base.deadlines import Deadlines
from flodl_py._client.connecting import Destination
from flodl_py._client.group import Group
from flodl_py._client.session import MissedRoundsError, closed_error
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol.records import Contribution, DrainedError, Outcome
from flodl_py._reduce.dtypes import Array
from flodl_py._reduce.ops import Op
from flodl_py._reduce.wires import Wire
from flodl_py.errors import (
    ConfigError,
    ConnectionLostError,
    DeadlineError,
    EvictedError,
    FlodlError,
)

LOST = (ConnectionLostError, EvictedError)
BEHIND = (MissedRoundsError, *LOST)


class RunOverError(EvictedError):
    """Unlike other evictions, connecting again does not mend it."""


class Link:
    def __init__(self, destination: Destination) -> None:
        self.rank = -1
        self.is_stopping = False  # every member is drained
        self.on_drained: Callable[[], None] = lambda: None  # from any thread that runs a round
        self.deadlines = Deadlines.from_environment()
        self._destination = destination
        self._group: Group | None = None

    @property
    def is_open(self) -> bool:
        return self._group is not None

    @property
    def misses_a_member(self) -> bool:
        return self._group is not None and bool(self._group._session.last.absent)

    def open(self, waiting: Callable[[], None]) -> None:
        """Returns once this rank is admitted, or a run has formed with it."""
        if self.rank < 0:
            self._connect(self._destination, waiting)
            return
        request = msgspec.structs.replace(
            self._destination.request,
            rank=self.rank,
            restarted=False,
            carries_on=True,
            flexible=False,
        )
        began, deadlines = time.monotonic(), self.deadlines
        while not self.is_open:
            try:
                self._connect(replace(self._destination, request=request), waiting)
            except (ConnectionLostError, DeadlineError):
                if time.monotonic() - began > deadlines.patience_s:
                    raise
                time.sleep(deadlines.reset_s)
            except ConfigError:  # its number is taken, perhaps only by its own ghost
                if request.rank is None:
                    raise
                if time.monotonic() - began > 2 * deadlines.silence_s:
                    request = msgspec.structs.replace(request, rank=None)
                time.sleep(deadlines.reset_s)

    def _connect(self, destination: Destination, waiting: Callable[[], None]) -> None:
        session = destination.session()
        try:
            session.open(waiting)
        except DrainedError:  # it has nothing in hand
            raise SystemExit(0) from None
        self.rank, self._group = session.rank, Group(session)

    def call(
        self,
        op: Op,
        arrays: Sequence[Array] = (),
        *,
        weight: float = 1.0,
        note: object = None,
        grace_s: float | None = None,
        follows: bool = False,
        wire: Wire = "f32",
        root: int = 0,
        names: Sequence[str] = (),
    ) -> Outcome:
        """A lossy wire's errors are carried for as long as the arrays' `names` stay the same."""
        if (group := self._group) is None:
            raise closed_error()
        contribution = Contribution(
            0,
            weight,
            contributes=root == self.rank if op == "broadcast" else weight > 0,
            note=b"" if note is None else msgspec.msgpack.encode(note),
            grace_s=grace_s,
            follows=follows,
        )
        feedback, contents = None, ""
        if wire != "f32":
            feedback, contents = "window", xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(names))
        try:
            group._in_place(op, arrays, contribution, wire, root, feedback, contents)
        except LOST:
            self.close()
            raise
        outcome = group._session.last
        if self.rank in outcome.drained:
            staying = set(outcome.members).difference(outcome.drained)
            self.is_stopping = not staying
            if not staying or staying.difference(outcome.absent):  # else none has these weights
                self.on_drained()
        return outcome

    def sit_out(self, away: bool) -> None:
        if self._group:
            with contextlib.suppress(FlodlError):  # the next round raises it again
                self._group._sit_out(away)

    def control(self) -> ControlClient:
        return ControlClient(self._destination.relay, self._destination.salt, self.deadlines)

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()
