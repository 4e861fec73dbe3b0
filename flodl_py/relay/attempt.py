"""One host's side of one attempt: chunks fold and go up while results come down."""

from collections.abc import Callable, Mapping

import numpy as np

from flodl_py.errors import ProtocolError
from flodl_py.reduce.codecs import convert_into
from flodl_py.reduce.dtypes import U8, Array, Bytes
from flodl_py.reduce.fold import SumOverflowError
from flodl_py.reduce.layout import Chunk, layout_of
from flodl_py.relay.buffers import Buffer
from flodl_py.relay.host_fold import HostFold
from flodl_py.relay.seat import Seat
from flodl_py.wire.actions import Outbox
from flodl_py.wire.messages import Abort, Held, Message, Part, Result
from flodl_py.wire.records import HostShare, Plan
from flodl_py.wire.shared_memory import Segment

_NO_RESULT = Segment(np.empty(0, U8))


class HostAttempt:
    def __init__(
        self,
        plan: Plan,
        share: HostShare,
        seats: Mapping[int, Seat],
        host_fold: HostFold | None,  # None if the round has no payload
        results: Buffer,
        outbox: Outbox,
        send_up: Callable[[Message, Bytes | None], None],
    ) -> None:
        self.plan = plan
        self.host_fold = host_fold
        self.held = False
        self._host = share.host
        self._results = results
        self._outbox = outbox
        self._send_up = send_up
        self._fold = plan.fold()
        self._chunks = plan.chunks()
        self._missing = set(range(len(self._chunks)))
        self._taken = 0  # chunks that have gone to their owners
        self._aborted = False
        self._stride = layout_of(plan.call.schema).nbytes
        self._copies = len(plan.contributors) if self._fold.concatenates else 1
        self.nbytes = self._stride * self._copies if self._chunks else 0
        # A broadcast's root already has the result.
        self.receivers = [
            seats[rank]
            for rank in share.ranks
            if self.nbytes and not (plan.call.op == "broadcast" and rank == plan.call.root)
        ]
        self.segment = _NO_RESULT
        if self.nbytes:
            self.segment = results.take(self.nbytes, shared=any(s.can_map for s in self.receivers))
        self._streamed = [s for s in self.receivers if not (s.can_map and self.segment.key)]
        results.users.update(seat.number for seat in self._streamed)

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
            self._outbox.log("debug", "result held", round=self.plan.id.number)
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

    def _pass_on(self, index: int, part: Array | None) -> None:
        fold, chunk = self._fold, self._chunks[index]
        if self.plan.owner(index) != self._host:
            payload = None
            if part is not None:  # copied, since its slot may be reused before it is sent
                payload = part.astype(fold.part_dtype(chunk.dtype)).view(U8)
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
