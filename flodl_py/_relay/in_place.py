"""An attempt on one host whose fold is built in the result, so that the relay copies nothing."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from flodl_py._net.shared_memory import Segment
from flodl_py._protocol.messages import Done
from flodl_py._protocol.records import AttemptPlan, Outcome
from flodl_py._reduce.dtypes import NARROW_FLOATS, Bytes
from flodl_py._reduce.layout import layout_of
from flodl_py._reduce.ring import Turn, take_turn
from flodl_py._relay.attempt import AttemptContext, HostAttempt
from flodl_py._relay.host_fold import HostFold
from flodl_py._relay.session import RankSession


def room_in_place(plan: AttemptPlan, context: AttemptContext) -> Segment | None:
    """The shared result, if the fold can be built there. May raise MemoryError."""
    if len(plan.shares) > 1 or plan.narrow_result or plan.call.slices:
        return None
    lanes = layout_of(plan.call.schema).lanes
    widens = not plan.fold().concatenates and not NARROW_FLOATS.isdisjoint(lanes)
    if widens or not all(context.sessions[rank].can_map for rank in plan.shares[0].ranks):
        return None
    segment = context.results.take(_edges(plan)[-1], shared=True)
    return segment if segment.key else None


class InPlace(HostAttempt):
    """Payloads that are not summed lie end to end, and each receiver is told where to read."""

    def __init__(self, plan: AttemptPlan, context: AttemptContext, segment: Segment) -> None:
        super().__init__(plan, context)
        scales, sessions, edges = self._share.scales, context.sessions, _edges(plan)
        bases = edges if plan.fold().concatenates else [0] * len(scales)
        self._bases = dict(zip(scales, bases, strict=False))
        root = plan.call.root if plan.call.op == "broadcast" else None  # it has the result
        self.receivers = [sessions[rank] for rank in self._share.ranks if rank != root]
        self.segment, self._nbytes = segment, edges[-1]
        last = len(scales) - 1 if plan.call.op == "average" else None
        turns = {
            sessions[rank]: Turn(position, scale, 0, bases[position], position == last)
            for position, (rank, scale) in enumerate(scales.items())
        }
        payloads = [session.pending.queue.whole for session in turns if session.pending]
        if plan.screens_ranks or any(payload is None for payload in payloads):
            self.host_fold = HostFold(
                plan, turns, context.results, self.segment, context.sizing, context.outbox
            )
        else:
            self._guard(self._fold_at_once, zip(turns.values(), payloads, strict=True))

    @np.errstate(all="ignore")
    def _fold_at_once(self, payloads: Iterable[tuple[Turn, Bytes]]) -> None:
        """They have all come with their offers, so no rank is waited for."""
        memory, fold = self.segment.array, self.plan.fold()
        self.segment.reserve(0, self._nbytes)
        for turn, payload in payloads:
            for index, chunk in enumerate(self._chunks):
                take_turn(memory, fold, turn, index, chunk, (payload[chunk.start : chunk.stop],))
        self._missing.clear()

    def done(self, session: RankSession, outcome: Outcome, segment: int | None) -> Done:
        if self.plan.call.op == "all_to_all":
            return Done(outcome, (), self._nbytes, segment, spans=self._spans_for(session.rank))
        order = tuple(self._share.scales) if self.plan.call.op == "all_gather" else ()
        return Done(outcome, order, self._nbytes * (segment is not None), segment)

    def _spans_for(self, rank: int | None) -> tuple[tuple[int, int, int], ...]:
        spans = []
        for source in self._share.scales:
            start = self._bases[source]
            for target, nbytes in self.plan.sends[source]:
                if target == rank and nbytes:
                    spans.append((source, start, start + nbytes))
                start += nbytes
        return tuple(spans)


def _edges(plan: AttemptPlan) -> list[int]:
    """Where each contributor's payload starts in the result, and then where the last one ends."""
    nbytes, scales = layout_of(plan.call.schema).nbytes, plan.shares[0].scales
    if plan.sends:
        return [0, *accumulate(sum(size for _, size in plan.sends[rank]) for rank in scales)]
    copies = len(scales) if plan.fold().concatenates else 1
    return [nbytes * copy for copy in range(copies + 1)]
