"""One host's side of one attempt: its chunks leave the fold while the others' arrive."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from flodl_py._base.limits import Sizing
from flodl_py._net.shared_memory import Segment
from flodl_py._protocol.actions import Outbox, unexpected
from flodl_py._protocol.messages import Abort, Done, Message, Part, Reduced
from flodl_py._protocol.records import AttemptPlan, Outcome
from flodl_py._reduce.codecs import SumOverflowError
from flodl_py._reduce.dtypes import U8, Bytes
from flodl_py._reduce.error_feedback import Feedback, Residual
from flodl_py._reduce.layout import layout_of
from flodl_py._reduce.ring import Turn, slot_bytes
from flodl_py._relay.buffers import Buffer
from flodl_py._relay.host_fold import HostFold, adds_for_itself
from flodl_py._relay.session import RankSession

Post: TypeAlias = Callable[[str, Message, Bytes | None], None]  # to a host, or the controller

_LEAST_SLOTS = 3
_NO_RESULT = Segment(np.empty(0, U8))


@dataclass(frozen=True)
class AttemptContext:
    """What a group has on this host for its attempts."""

    host: str
    sessions: Mapping[int, RankSession]  # by rank
    ring: Buffer
    results: Buffer
    feedback: Feedback
    sizing: Sizing
    outbox: Outbox
    post: Post


class HostAttempt(ABC):
    """Making one may raise MemoryError."""

    residual: Residual | None = None
    host_fold: HostFold | None = None  # None if the round has no payload
    abort: Abort | None = None
    held = False  # as the controller has been told
    segment = _NO_RESULT

    def __init__(self, plan: AttemptPlan, context: AttemptContext) -> None:
        self.plan = plan
        self.receivers: list[RankSession] = []
        self._context = context
        self._share = plan.share_of(context.host)
        self._chunks = plan.chunks()
        self._missing = set(range(len(self._chunks)))
        self._taken = 0  # chunks that have left the fold
        self._nbytes = 0
        self._streamed: list[RankSession] = []

    @property
    def is_complete(self) -> bool:
        return not (self._missing or self.abort)

    @abstractmethod
    def done(self, session: RankSession, outcome: Outcome, segment: int | None) -> Done:
        """Where a rank finds its result."""

    def _pass_on(self, index: int, host_fold: HostFold) -> None:
        """A folded chunk. Unless it must leave the fold, it is then done."""
        self._missing.remove(index)

    def _take(self, message: Part | Reduced, payload: Bytes | None) -> None:
        raise unexpected(message)

    def advance(self) -> None:
        """Fold and pass on every chunk that the ranks and the window allow."""
        if (host_fold := self.host_fold) and not self.abort:
            self._guard(self._pass_on_chunks, host_fold)
            if not self.abort and host_fold.rejected is not None:
                self.abort = Abort(self.plan.id, (host_fold.rejected,))
            elif not self.abort and host_fold.overflowed:
                self.abort = Abort(self.plan.id, overflow=True)

    def take_chunk(self, message: Part | Reduced, payload: Bytes | None) -> None:
        if not self.abort:
            self._guard(self._take, message, payload)
            if message.index not in self._missing:
                self.advance()

    def starved_by(self) -> list[RankSession]:
        return self.host_fold.starved_by(self._taken) if self.host_fold and not self.abort else []

    def _guard(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except SumOverflowError:
            self.abort = Abort(self.plan.id, overflow=True)
        except OSError as error:
            self._context.results.stop_sharing(self._nbytes, error)
            self.abort = Abort(self.plan.id)

    @np.errstate(all="ignore")
    def _pass_on_chunks(self, host_fold: HostFold) -> None:
        while self._taken < len(self._chunks):
            before, folded = self._taken, host_fold.advance(self._taken)
            while self._taken < folded and self._window_is_open():
                self._pass_on(self._taken, host_fold)
                self._taken += 1
            if self._taken == before:
                return

    def _window_is_open(self) -> bool:
        in_flight = self._taken - (len(self._chunks) - len(self._missing))
        return in_flight < self.plan.window_chunks

    def _make_room(self, nbytes: int, receivers: list[RankSession]) -> None:
        results, self._nbytes, self.receivers = self._context.results, nbytes, receivers
        if nbytes:
            self.segment = results.take(nbytes, shared=any(each.can_map for each in receivers))
        self._streamed = [s for s in receivers if not (s.can_map and self.segment.key)]
        results.readers.update(session.number for session in self._streamed)

    def _fold_in_the_ring(self) -> None:
        plan, context, scales = self.plan, self._context, self._share.scales
        size = slot_bytes(plan.fold(), layout_of(plan.call.schema), plan.chunk_bytes, len(scales))
        turns = {
            context.sessions[rank]: Turn(position, scale, size)
            for position, (rank, scale) in enumerate(scales.items())
        }
        ring, nbytes = context.ring, context.sizing.ring_bytes
        if len(turns) == 1:  # it waits for no other rank's turn
            nbytes = min(max(nbytes // 4, _LEAST_SLOTS * size), nbytes)
        segment = ring.take(nbytes, shared=any(map(adds_for_itself, turns)))
        try:
            segment.reserve(0, len(segment.array))
        except OSError as error:
            ring.stop_sharing(nbytes, error)
            segment = ring.take(nbytes, shared=False)
        self.host_fold = HostFold(plan, turns, ring, segment, context.sizing, context.outbox)
