"""One host's side of one attempt: chunks fold and go up while results come down."""

from collections.abc import Callable, Mapping

import numpy as np

from flodl_py.errors import ProtocolError
from flodl_py.reduce.codecs import convert, convert_into
from flodl_py.reduce.dtypes import U8, Array, Bytes
from flodl_py.reduce.fold import NotFiniteError
from flodl_py.reduce.layout import Chunk, layout_of
from flodl_py.relay.results import ResultBuffer
from flodl_py.relay.seat import Seat
from flodl_py.wire.actions import Outbox
from flodl_py.wire.geometry import chunks_of, fold_of
from flodl_py.wire.messages import Abort, Held, Message, Part, Result
from flodl_py.wire.records import HostShare, Plan
from flodl_py.wire.shared_memory import Segment

SendUp = Callable[[Message, Bytes | None], None]


class HostAttempt:
    def __init__(
        self,
        plan: Plan,
        share: HostShare,
        seats: Mapping[int, Seat],
        results: ResultBuffer,
        outbox: Outbox,
        send_up: SendUp,
    ) -> None:
        self.plan = plan
        self.held = False
        self.folded = 0
        self._share = share
        self._results = results
        self._outbox = outbox
        self._send_up = send_up
        self._fold = fold_of(plan)
        self._chunks = chunks_of(plan)
        self._missing = set(range(len(self._chunks)))
        self._aborted = False
        self._scales = list(share.scales.values())
        self._feeds = [
            (seats[rank], pending.feed) for rank in share.scales if (pending := seats[rank].pending)
        ]
        self._stride = layout_of(plan.call.schema).nbytes
        self._copies = len(plan.contributors) if self._fold.concatenates else 1
        self.nbytes = self._stride * self._copies if self._chunks else 0
        # A broadcast's root already has the result.
        self.receivers = [
            seats[rank]
            for rank in share.ranks
            if self.nbytes and not (plan.call.op == "broadcast" and rank == plan.call.root)
        ]
        self.segment = Segment(np.empty(0, U8))
        if self.nbytes:
            self.segment = results.take(self.nbytes, shared=any(s.can_map for s in self.receivers))
        self._streamed = [s for s in self.receivers if not (s.can_map and self.segment.key)]
        results.readers.update(seat.number for seat in self._streamed)
        for seat, feed in self._feeds:
            if want := feed.rewind():
                outbox.send(seat.peer, want)

    def advance(self) -> None:
        """Fold every chunk whose blocks are here, as far as the window allows."""
        while self._may_fold():
            chunk = self._chunks[self.folded]
            dtype = self._fold.input_dtype(chunk.dtype)
            inputs = []
            for _, feed in self._feeds:
                if (block := feed.view(chunk.start, chunk.stop)) is None:
                    return
                inputs.append(block.view(dtype))
            try:
                self._fold_chunk(chunk, inputs)
            except NotFiniteError as error:
                ranks = list(self._share.scales)
                rejected = tuple(ranks[position] for position in error.positions)
                self._abort(Abort(self.plan.id, rejected, overflow=not rejected))
                return
            self.folded += 1
            # Only now: a part can be a view of the ring, and must go out before it is refilled.
            for seat, feed in self._feeds:
                if want := feed.release(chunk.stop):
                    self._outbox.send(seat.peer, want)
        if not (self._missing or self.held or self._aborted):
            self.held = True
            self._send_up(Held(self.plan.id), None)

    def reduced(self, index: int, payload: Bytes | None) -> None:
        if self._aborted:
            return
        if index not in self._missing or payload is None:
            raise ProtocolError(f"The result of chunk {index} was not expected.")
        chunk = self._chunks[index]
        if self._reserve(chunk):
            self._place(chunk, payload.view(self._fold.result_dtype(chunk.dtype)))
            self._publish(index)
            self.advance()

    def starved_by(self) -> list[Seat]:
        """The ranks whose next block is all that holds this host back."""
        if not self._may_fold():
            return []
        start, stop, _ = self._chunks[self.folded]
        return [seat for seat, feed in self._feeds if feed.view(start, stop) is None]

    def _may_fold(self) -> bool:
        in_flight = self.folded - (len(self._chunks) - len(self._missing))
        more = self.folded < len(self._chunks)
        return more and in_flight < self.plan.window_chunks and not self._aborted

    def _fold_chunk(self, chunk: Chunk, inputs: list[Array]) -> None:
        fold, index = self._fold, self.folded
        part = fold.host_part(inputs, self._scales, chunk.dtype) if inputs else None
        if self.plan.owner(index) != self._share.host:
            payload = None if part is None else convert(part, fold.part_dtype(chunk.dtype)).view(U8)
            self._send_up(Part(self.plan.id, index), payload)
        elif self._reserve(chunk):
            assert part is not None  # a host owns chunks only in a round of its own ranks
            dtype = fold.result_dtype(chunk.dtype)
            if self._copies == 1 and dtype == fold.input_dtype(chunk.dtype):
                fold.finish([part], chunk.dtype, self._target(chunk, 0).view(dtype))
            else:
                values = np.empty(len(part), dtype)
                fold.finish([part], chunk.dtype, values)
                self._place(chunk, values)
            self._publish(index)

    def _target(self, chunk: Chunk, copy: int) -> Bytes:
        base = copy * self._stride
        return self.segment.array[base + chunk.start : base + chunk.stop]

    def _reserve(self, chunk: Chunk) -> bool:
        try:
            for base in range(0, self.nbytes, self._stride):
                self.segment.reserve(base + chunk.start, base + chunk.stop)
        except OSError as error:
            self._results.stop_sharing(self.nbytes, error)
            self._abort(Abort(self.plan.id))
        return not self._aborted

    def _place(self, chunk: Chunk, values: Array) -> None:
        dtype = self._fold.input_dtype(chunk.dtype)
        for copy, row in enumerate(values.reshape(self._copies, -1)):
            convert_into(row, self._target(chunk, copy).view(dtype))

    def _publish(self, index: int) -> None:
        self._missing.remove(index)
        chunk = self._chunks[index]
        for seat in self._streamed:
            for copy in range(self._copies):
                piece = Result(copy * self._stride + chunk.start, self.nbytes)
                self._outbox.send(seat.peer, piece, self._target(chunk, copy))

    def _abort(self, abort: Abort) -> None:
        self._aborted = True
        self._send_up(abort, None)
