"""One host's side of one attempt: its chunks leave the ring while the others' arrive."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from flodl_py._net.shared_memory import Segment
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.messages import Abort, Done, Held, Message, Part, Reduced
from flodl_py._protocol.records import CONTROLLER, AttemptPlan, Outcome
from flodl_py._reduce.codecs import SumOverflowError
from flodl_py._reduce.dtypes import U8, Array, Bytes
from flodl_py._reduce.error_feedback import Feedback, Residual
from flodl_py._relay.buffers import Buffer
from flodl_py._relay.host_fold import HostFold
from flodl_py._relay.session import RankSession

Post: TypeAlias = Callable[[str, Message, Bytes | None], None]  # to a host, or the controller

_NO_RESULT = Segment(np.empty(0, U8))


@dataclass(frozen=True)
class AttemptContext:
    """What a group has on this host for its attempts."""

    host: str
    sessions: Mapping[int, RankSession]  # by rank
    results: Buffer
    feedback: Feedback
    outbox: Outbox
    post: Post


class HostAttempt(ABC):
    residual: Residual | None = None

    def __init__(self, plan: AttemptPlan, context: AttemptContext, fold: HostFold | None) -> None:
        """`fold` is None if the round has no payload."""
        self.plan = plan
        self.host_fold = fold
        self.held = False
        self.receivers: list[RankSession] = []
        self.segment = _NO_RESULT
        self._context = context
        self._ranks = plan.share_of(context.host).ranks  # of this host
        self._chunks = plan.chunks()
        self._missing = set(range(len(self._chunks)))
        self._taken = 0  # chunks that have left the ring
        self._aborted = False
        self._nbytes = 0
        self._streamed: list[RankSession] = []

    @abstractmethod
    def done(self, session: RankSession, outcome: Outcome, segment: int | None) -> Done:
        """Where a receiver finds its result."""

    @abstractmethod
    def _pass_on(self, index: int, part: Array | None) -> None: ...

    @abstractmethod
    def _take(self, message: Part | Reduced, payload: Bytes | None) -> None: ...

    def advance(self) -> None:
        """Fold and pass on every chunk that the ranks and the window allow."""
        if self.host_fold and not self._aborted:
            try:
                self._pass_on_chunks(self.host_fold)
            except SumOverflowError:
                self._abort(Abort(self.plan.id, overflow=True))
            if self.host_fold.rejected is not None and not self._aborted:
                self._abort(Abort(self.plan.id, (self.host_fold.rejected,)))
        if not (self._missing or self.held or self._aborted):
            self.held = True
            self._context.outbox.log("debug", "result held", round=self.plan.id.number)
            self._context.post(CONTROLLER, Held(self.plan.id), None)

    def take_chunk(self, message: Part | Reduced, payload: Bytes | None) -> None:
        if self._aborted:
            return
        try:
            self._take(message, payload)
        except SumOverflowError:
            self._abort(Abort(self.plan.id, overflow=True))
        if message.index not in self._missing:
            self.advance()

    def starved_by(self) -> list[RankSession]:
        return (
            self.host_fold.starved_by(self._taken) if self.host_fold and not self._aborted else []
        )

    @np.errstate(all="ignore")
    def _pass_on_chunks(self, host_fold: HostFold) -> None:
        while self._taken < len(self._chunks):
            before, folded = self._taken, host_fold.advance(self._taken)
            while self._taken < folded and self._window_is_open():
                self._pass_on(self._taken, host_fold.part(self._taken))
                self._taken += 1
            if self._taken == before:
                return

    def _window_is_open(self) -> bool:
        in_flight = self._taken - (len(self._chunks) - len(self._missing))
        return in_flight < self.plan.window_chunks and not self._aborted

    def _make_room(self, nbytes: int, receivers: list[RankSession]) -> None:
        """May raise MemoryError."""
        results, self._nbytes, self.receivers = self._context.results, nbytes, receivers
        if nbytes:
            self.segment = results.take(nbytes, shared=any(each.can_map for each in receivers))
        self._streamed = [s for s in receivers if not (s.can_map and self.segment.key)]
        results.users.update(session.number for session in self._streamed)

    def _reserve(self, start: int, stop: int) -> bool:
        try:
            self.segment.reserve(start, stop)
        except OSError as error:
            self._context.results.stop_sharing(self._nbytes, error)
            self._abort(Abort(self.plan.id))
        return not self._aborted

    def _abort(self, abort: Abort) -> None:
        self._aborted = True
        self._context.post(CONTROLLER, abort, None)
