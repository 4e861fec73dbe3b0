"""One host's side of one attempt: chunks fold and go up while results come down."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from flodl_py.errors import ProtocolError
from flodl_py.reduce.codecs import SumOverflowError, convert_into
from flodl_py.reduce.dtypes import U8, Array, Bytes
from flodl_py.reduce.feedback import Feedback
from flodl_py.reduce.layout import Chunk, layout_of
from flodl_py.relay.buffers import Buffer
from flodl_py.relay.host_fold import HostFold
from flodl_py.relay.seat import Seat
from flodl_py.wire.actions import Outbox
from flodl_py.wire.messages import Abort, Held, Message, Part, Reduced, Result
from flodl_py.wire.records import CONTROLLER, HostShare, Plan
from flodl_py.wire.shared_memory import Segment

Post: TypeAlias = Callable[[str, Message, Bytes | None], None]  # to a host, or the controller

_NO_RESULT = Segment(np.empty(0, U8))


class HostAttempt:
    def __init__(
        self,
        plan: Plan,
        share: HostShare,
        seats: Mapping[int, Seat],
        host_fold: HostFold | None,  # None if the round has no payload
        results: Buffer,
        feedback: Feedback,
        outbox: Outbox,
        post: Post,
    ) -> None:
        self.plan = plan
        self.host_fold = host_fold
        self.held = False
        self._host = share.host
        self._results = results
        self._outbox = outbox
        self._post = post
        self._transit = plan.transit(feedback)
        self._fold, self._chunks = self._transit.fold, self._transit.chunks
        self.carry = self._transit.carry
        self._owner = plan.chunk_owner(self._transit)
        self._is_detoured = share.host in plan.detoured
        # Who is sent the chunks that this host owns. The controller passes them to the detoured.
        self._audience = sorted(plan.partners(share.host)) + [CONTROLLER] * bool(plan.detoured)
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
            self._post(CONTROLLER, Held(self.plan.id), None)

    def take_chunk(self, message: Part | Reduced, payload: Bytes | None) -> None:
        if self._aborted:
            return
        index = message.index
        is_own = self.plan.owner(index) == self._host
        if index not in self._missing or is_own != isinstance(message, Part):
            raise ProtocolError(f"A {type(message).__name__} of chunk {index} was not expected.")
        try:
            if isinstance(message, Part):
                self._collect(message.host, index, payload)
            else:
                self._accept(index, payload)
        except SumOverflowError:
            self._abort(Abort(self.plan.id, overflow=True))
        if index not in self._missing:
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
        if len(self.plan.shares) == 1:
            assert part is not None
            self._finish(index, [part])
            return
        owner, payload = self.plan.owner(index), self._transit.write_part(index, part)
        if owner == self._host:  # rounded like any other part, so the route changes no bits
            self._collect(owner, index, payload)
        else:
            target = CONTROLLER if self._is_detoured else owner
            self._post(target, Part(self.plan.id, index, self._host), payload)

    def _collect(self, host: str, index: int, payload: Bytes | None) -> None:
        if parts := self._owner.add(host, index, payload):
            self._finish(index, parts)

    def _finish(self, index: int, parts: list[Array]) -> None:
        fold, chunk = self._fold, self._chunks[index]
        if self._copies > 1 or fold.result_codec(chunk.dtype):
            result = self._owner.finish(index, parts)
            self._accept(index, result)
        elif self._reserve(chunk):
            result = self._target(chunk, 0)
            fold.finish(parts, chunk.dtype, result.view(fold.input_dtype(chunk.dtype)))
            self._publish(index)
        if not self._aborted:
            for host in self._audience:
                self._post(host, Reduced(self.plan.id, index), result)

    def _accept(self, index: int, payload: Bytes | None) -> None:
        values = self._transit.read_result(index, payload, self._copies)
        if self._reserve(chunk := self._chunks[index]):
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
        self._post(CONTROLLER, abort, None)
