"""Takes a host's contributors through each chunk, one after the other."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from flodl_py._base.limits import Sizing
from flodl_py._net.shared_memory import Segment
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.messages import Add, Added
from flodl_py._protocol.records import AttemptPlan
from flodl_py._reduce.dtypes import Array
from flodl_py._reduce.ring import Turn, ring_part, take_turn
from flodl_py._relay.block_queue import BlockQueue
from flodl_py._relay.buffers import Buffer
from flodl_py._relay.session import RankSession

# Of the chunks under way, how many `Add` messages a rank is sent. Each costs two wake-ups.
_ADDS_IN_THE_RING = 3  # fewer would idle a core
_ADDS_IN_PLACE = 8  # the first and the last run on one core alone
_ADDS_WITHOUT_TURNS = 2


@dataclass(slots=True)
class _Contributor:
    session: RankSession
    turn: Turn
    queue: BlockQueue | None  # None if it adds for itself
    chunks: int  # that its payload reaches into
    asked: deque[int]  # where each unanswered `Add` stops
    done: int = 0  # chunks


class HostFold:
    def __init__(
        self,
        plan: AttemptPlan,
        turns: Mapping[RankSession, Turn],
        buffer: Buffer,
        segment: Segment,
        sizing: Sizing,
        outbox: Outbox,
    ) -> None:
        self.rejected: int | None = None  # a rank whose NaN or infinity ended the fold
        self.overflowed = False
        self._plan = plan
        self._fold = plan.fold()
        self._chunks = plan.chunks()
        self._buffer = buffer
        self._segment = segment
        self._outbox = outbox
        self._contributors: list[_Contributor] = []
        slot_bytes = 0
        for session, turn in turns.items():
            assert session.pending
            queue, chunks = session.pending.queue, len(self._chunks)
            if plan.sends:
                chunks = -(-queue.nbytes // plan.chunk_bytes)
            streams = segment.key is None or not adds_for_itself(session)
            self._contributors.append(
                _Contributor(session, turn, queue if streams else None, chunks, deque())
            )
            if streams and (want := queue.start()):
                outbox.send(session.peer, want)
            slot_bytes = turn.slot_bytes
        if slot_bytes:
            self._slots, adds = len(segment.array) // slot_bytes, _ADDS_IN_THE_RING
        else:
            self._slots = sizing.lead_bytes // plan.chunk_bytes
            adds = _ADDS_WITHOUT_TURNS if self._fold.concatenates else _ADDS_IN_PLACE
        self._stripe = max(min(self._slots, len(self._chunks)) // adds, 1)

    @property
    def progress(self) -> int:
        return sum(contributor.done for contributor in self._contributors)

    def advance(self, taken: int) -> int:
        """`taken` chunks have been passed on. Returns how many are folded.

        May raise SumOverflowError, or OSError if shared memory has filled up.
        """
        limit = folded = min(taken + self._slots, len(self._chunks))
        takes_turns = not self._fold.concatenates
        for contributor in self._contributors:
            if self.rejected is not None or self.overflowed:
                return taken
            if contributor.queue is None:
                self._ask(contributor, folded if takes_turns else limit)
            else:
                self._add_for(contributor, contributor.queue, folded if takes_turns else limit)
            if contributor.done < contributor.chunks:
                folded = min(folded, contributor.done)
        return folded

    def part(self, index: int) -> Array | None:
        """Of a fold in the ring. Good until the next `advance`."""
        if not self._contributors:
            return None
        size, count = self._contributors[0].turn.slot_bytes, len(self._contributors)
        return ring_part(self._segment.array, size, self._fold, index, self._chunks[index], count)

    def added(self, session: RankSession, answer: Added) -> None:
        for contributor in self._contributors:
            if contributor.session is session and contributor.asked:  # else an earlier attempt's
                stop = contributor.asked.popleft()
                if not answer.finite:
                    self.rejected = session.rank
                elif answer.overflow:
                    self.overflowed = True
                elif not self.overflowed and self.rejected is None:
                    contributor.done = stop

    def starved_by(self, taken: int) -> list[RankSession]:
        """The ranks that could go on, and are all that holds this host back."""
        limit, late = min(taken + self._slots, len(self._chunks)), []
        for each in self._contributors:
            if each.session.unanswered or (each.queue and each.done < min(limit, each.chunks)):
                late.append(each.session)
            if not self._fold.concatenates:
                limit = each.done
        return late

    def _reserve(self, contributor: _Contributor, start: int, stop: int) -> None:
        """The ring is reserved whole. A result may be too large to do that at once."""
        if not contributor.turn.slot_bytes:
            base, end = contributor.turn.base, len(self._segment.array)
            first, last = self._chunks[start].start, self._chunks[stop - 1].stop
            self._segment.reserve(base + first, min(base + last, end))

    def _add_for(self, contributor: _Contributor, queue: BlockQueue, limit: int) -> None:
        memory, turn = self._segment.array, contributor.turn
        while (index := contributor.done) < min(limit, contributor.chunks):
            chunk = self._chunks[index]
            if (block := queue.view(chunk.start, chunk.stop)) is None:
                return
            self._reserve(contributor, index, index + 1)
            if not take_turn(memory, self._fold, turn, index, chunk, (block,)):
                self.rejected = contributor.session.rank
                return
            contributor.done += 1
            if want := queue.release(chunk.stop):
                self._outbox.send(contributor.session.peer, want)

    def _ask(self, contributor: _Contributor, limit: int) -> None:
        session, key, plan = contributor.session, self._segment.key, self._plan
        assert key is not None
        if session.unanswered > len(contributor.asked):
            return  # it still owes answers to an earlier attempt
        start = contributor.asked[-1] if contributor.asked else contributor.done
        longest = self._chunks[-1].stop if plan.sends else 0
        while start < (stop := min(start + self._stripe, contributor.chunks)) <= limit:
            self._reserve(contributor, start, stop)
            session.share(self._segment, self._outbox, is_ring=bool(contributor.turn.slot_bytes))
            add = Add(key, self._fold, contributor.turn, plan.chunk_bytes, longest, start, stop)
            self._outbox.send(session.peer, add)
            self._buffer.writers.add(session.number)
            session.unanswered += 1
            contributor.asked.append(stop)
            start = stop


def adds_for_itself(session: RankSession) -> bool:
    """If the fold's memory is shared. Else its payload comes over the socket."""
    return bool(session.can_map and session.pending and not session.pending.queue.started)
