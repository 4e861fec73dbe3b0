"""Takes a host's contributors through each chunk, one after the other, in the ring."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from flodl_py._base.limits import Sizing
from flodl_py._net.shared_memory import Segment
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.messages import Add
from flodl_py._protocol.records import AttemptPlan, HostShare
from flodl_py._reduce.dtypes import Array
from flodl_py._reduce.layout import layout_of
from flodl_py._reduce.ring import SumRing, slot_bytes
from flodl_py._relay.block_queue import BlockQueue
from flodl_py._relay.buffers import Buffer
from flodl_py._relay.session import RankSession, ShareSegment

_STRIPES = 3  # in the ring at once: more would leave the cache, and fewer would idle a core


@dataclass
class _Contributor:
    rank: int
    session: RankSession
    scale: float
    queue: BlockQueue | None  # None if it adds for itself
    done: int = 0  # chunks
    asked: deque[int] = field(default_factory=deque)  # where each unanswered `Add` stops


class HostFold:
    def __init__(
        self,
        plan: AttemptPlan,
        share: HostShare,
        sessions: Mapping[int, RankSession],
        buffer: Buffer,
        sizing: Sizing,
        outbox: Outbox,
    ) -> None:
        self.rejected: int | None = None  # a rank whose NaN or infinity ended the fold
        self._plan = plan
        self._chunks = plan.chunks()
        self._buffer = buffer
        self._outbox = outbox
        queues = {r: pending.queue for r in share.scales if (pending := sessions[r].pending)}
        sharing = {r for r, queue in queues.items() if sessions[r].can_map and not queue.started}
        self._segment = _take_ring(buffer, sizing.ring_bytes, shared=bool(sharing))
        layout = layout_of(plan.call.schema)
        slot = slot_bytes(plan.fold(), layout, plan.chunk_bytes, len(queues))
        self._ring = SumRing(self._segment.array, slot, plan.fold(), self._chunks)
        self._stripe = max(min(self._ring.slots, len(self._chunks)) // _STRIPES, 1)
        self._contributors: list[_Contributor] = []
        for rank, queue in queues.items():
            streams = rank not in sharing or self._segment.key is None
            contributor = _Contributor(
                rank, sessions[rank], share.scales[rank], queue if streams else None
            )
            self._contributors.append(contributor)
            if streams and (want := queue.start()):
                outbox.send(contributor.session.peer, want)

    @property
    def progress(self) -> int:
        return sum(contributor.done for contributor in self._contributors)

    def advance(self, taken: int) -> int:
        """`taken` chunks have left the ring. Returns how many are folded."""
        limit = min(taken + self._ring.slots, len(self._chunks))
        for position, contributor in enumerate(self._contributors):
            if self.rejected is not None:
                return taken
            if contributor.queue is None:
                self._ask(contributor, position, limit)
            else:
                self._add_for(contributor, contributor.queue, position, limit)
            limit = contributor.done
        return limit

    def part(self, index: int) -> Array | None:
        """Good until the next `advance`."""
        return self._ring.part(index, len(self._contributors)) if self._contributors else None

    def added(self, session: RankSession, finite: bool) -> None:
        for contributor in self._contributors:
            if contributor.session is session and contributor.asked:  # else an earlier attempt's
                stop = contributor.asked.popleft()
                if finite:
                    contributor.done = stop
                else:
                    self.rejected = contributor.rank

    def starved_by(self, taken: int) -> list[RankSession]:
        """The ranks that could go on, and are all that holds this host back."""
        limit, late = min(taken + self._ring.slots, len(self._chunks)), []
        for contributor in self._contributors:
            if contributor.session.unanswered or (contributor.queue and contributor.done < limit):
                late.append(contributor.session)
            limit = contributor.done
        return late

    def _add_for(
        self, contributor: _Contributor, queue: BlockQueue, position: int, limit: int
    ) -> None:
        while contributor.done < limit:
            start, stop, _ = self._chunks[contributor.done]
            if (block := queue.view(start, stop)) is None:
                return
            if not self._ring.add(contributor.done, (block,), position, contributor.scale):
                self.rejected = contributor.rank
                return
            contributor.done += 1
            if want := queue.release(stop):
                self._outbox.send(contributor.session.peer, want)

    def _ask(self, contributor: _Contributor, position: int, limit: int) -> None:
        session, key = contributor.session, self._segment.key
        assert key is not None
        if session.unanswered > len(contributor.asked):
            return  # it still owes answers to an earlier attempt
        start = contributor.asked[-1] if contributor.asked else contributor.done
        while start < (stop := min(start + self._stripe, len(self._chunks))) <= limit:
            if session.ring_key != key:
                session.ring_key = key
                self._outbox.append(ShareSegment(session.peer, self._segment))
            add = Add(
                ring=key,
                chunk_bytes=self._plan.chunk_bytes,
                slot_bytes=self._ring.slot_bytes,
                position=position,
                scale=contributor.scale,
                screen=self._plan.screens_ranks,
                start=start,
                stop=stop,
            )
            self._outbox.send(session.peer, add)
            self._buffer.users.add(session.number)
            session.unanswered += 1
            contributor.asked.append(stop)
            start = stop


def _take_ring(buffer: Buffer, nbytes: int, *, shared: bool) -> Segment:
    segment = buffer.take(nbytes, shared=shared)
    try:
        segment.reserve(0, nbytes)
    except OSError as error:
        buffer.stop_sharing(nbytes, error)
        return buffer.take(nbytes, shared=False)
    return segment
