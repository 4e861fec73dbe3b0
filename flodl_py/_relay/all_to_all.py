"""An attempt in which each byte goes to one rank, straight to that rank's host.

Every host sends every other one a `Part` for each chunk, even an empty one, which paces them all.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flodl_py._protocol.messages import Done, Part, Reduced, Result
from flodl_py._protocol.records import CONTROLLER, AttemptPlan, Outcome
from flodl_py._reduce.dtypes import Bytes
from flodl_py._relay.attempt import AttemptContext, HostAttempt
from flodl_py._relay.host_fold import HostFold
from flodl_py._relay.session import RankSession
from flodl_py.errors import ProtocolError


class _Span(NamedTuple):
    start: int  # in the sender's payload
    stop: int
    target: int
    offset: int  # in the target's result


class AllToAll(HostAttempt):
    def __init__(self, plan: AttemptPlan, context: AttemptContext) -> None:
        super().__init__(plan, context)
        ranks = self._share.ranks
        self._homes = {rank: each.host for each in plan.shares for rank in each.ranks}
        self._senders = {each.host: list(each.scales) for each in plan.shares}
        self._partners = plan.partners(context.host)
        self._heard: dict[int, set[str]] = defaultdict(set)  # by chunk
        self._received: dict[int, list[tuple[int, int, int]]] = {rank: [] for rank in ranks}
        self._totals: dict[int, int] = defaultdict(int)
        self._spans = {rank: list(self._lay_out(rank)) for rank in sorted(plan.contributors)}
        self._bases, nbytes = {}, 0
        for rank in ranks:
            self._bases[rank], nbytes = nbytes, nbytes + self._totals[rank]
        self._make_room(nbytes, [context.sessions[r] for r in ranks if self._totals[r]])
        self._fold_in_the_ring()

    def done(self, session: RankSession, outcome: Outcome, segment: int | None) -> Done:
        assert session.rank is not None
        spans, base = tuple(self._received[session.rank]), self._bases[session.rank]
        return Done(outcome, (), self._totals[session.rank], segment, base, spans)

    def _lay_out(self, source: int) -> Iterator[_Span]:
        start = 0
        for target, nbytes in self.plan.sends.get(source, ()):
            if nbytes:
                offset = self._totals[target]
                yield _Span(start, start + nbytes, target, offset)
                start += nbytes
                self._totals[target] += nbytes
                if target in self._received:
                    self._received[target].append((source, offset, offset + nbytes))

    def _pieces(self, host: str, index: int) -> Iterator[_Span]:
        """Of this host's part, in which its senders' bytes of the chunk lie end to end."""
        first, last, _ = self._chunks[index]
        for position, source in enumerate(self._senders[host]):
            spans, shift = self._spans[source], position * (last - first) - first
            at = bisect_right(spans, first, key=lambda span: span.stop)
            while at < len(spans) and (span := spans[at]).start < last:
                start, stop = max(span.start, first), min(span.stop, last)
                yield _Span(
                    start + shift, stop + shift, span.target, span.offset + start - span.start
                )
                at += 1

    def _pass_on(self, index: int, host_fold: HostFold) -> None:
        part = host_fold.part(index)
        own, outgoing = self._context.host, defaultdict[str, list[Bytes]](list)
        for piece in self._pieces(own, index):
            assert part is not None
            if (host := self._homes[piece.target]) == own:
                self._place(piece, part[piece.start : piece.stop])
            else:
                outgoing[host].append(part[piece.start : piece.stop])
        for host in self._senders:
            if host != own:
                payload = np.concatenate(outgoing[host]) if host in outgoing else None
                way = host if host in self._partners else CONTROLLER
                self._context.post(way, Part(self.plan.id, index, own, host), payload)
        self._hear(own, index)

    def _take(self, message: Part | Reduced, payload: Bytes | None) -> None:
        index, own = message.index, self._context.host
        if not (
            isinstance(message, Part) and index in self._missing and message.host in self._senders
        ):
            raise ProtocolError(f"A {type(message).__name__} of chunk {index} was not expected.")
        pieces = [p for p in self._pieces(message.host, index) if self._homes[p.target] == own]
        expected = sum(piece.stop - piece.start for piece in pieces)
        if (size := 0 if payload is None else len(payload)) != expected:
            raise ProtocolError(f"A part of chunk {index} must be {expected} bytes, but is {size}.")
        for piece in pieces:
            assert payload is not None
            self._place(piece, payload[: piece.stop - piece.start])
            payload = payload[piece.stop - piece.start :]
        self._hear(message.host, index)

    def _place(self, piece: _Span, data: Bytes) -> None:
        start = self._bases[piece.target] + piece.offset
        self.segment.reserve(start, start + len(data))
        place = self.segment.array[start : start + len(data)]
        place[:] = data
        if (session := self._context.sessions[piece.target]) in self._streamed:
            result = Result(piece.offset, self._totals[piece.target])
            self._context.outbox.send(session.peer, result, place)

    def _hear(self, host: str, index: int) -> None:
        self._heard[index].add(host)
        if len(self._heard[index]) == len(self._senders):
            del self._heard[index]
            self._missing.remove(index)
