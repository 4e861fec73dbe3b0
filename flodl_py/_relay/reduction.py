"""An attempt in which each chunk's parts meet at its owner, and every host gets the result."""

from flodl_py._protocol.messages import Done, Part, Reduced, Result
from flodl_py._protocol.records import CONTROLLER, AttemptPlan, Outcome
from flodl_py._reduce.codecs import convert_into
from flodl_py._reduce.dtypes import Array, Bytes
from flodl_py._reduce.layout import Chunk, layout_of
from flodl_py._relay.attempt import AttemptContext, HostAttempt
from flodl_py._relay.host_fold import HostFold
from flodl_py._relay.session import RankSession
from flodl_py.errors import ProtocolError


class Reduction(HostAttempt):
    def __init__(self, plan: AttemptPlan, context: AttemptContext, fold: HostFold | None) -> None:
        super().__init__(plan, context, fold)
        self._host = context.host
        self._chunk_codec = plan.chunk_codec(context.feedback)
        self._fold, self.residual = self._chunk_codec.fold, self._chunk_codec.residual
        self._owner = plan.chunk_owner(self._chunk_codec)
        self._is_detoured = context.host in plan.detoured
        # Who is sent the chunks that this host owns. The controller passes them to the detoured.
        self._audience = sorted(plan.partners(context.host)) + [CONTROLLER] * bool(plan.detoured)
        self._stride = layout_of(plan.call.schema).nbytes
        self._copies = len(plan.contributors) if self._fold.concatenates else 1
        if self._chunks:
            root = plan.call.root if plan.call.op == "broadcast" else None  # it has the result
            receivers = [context.sessions[rank] for rank in self._ranks if rank != root]
            self._make_room(self._stride * self._copies, receivers)

    def done(self, session: RankSession, outcome: Outcome, segment: int | None) -> Done:
        order = tuple(self.plan.contributors) if self.plan.call.op == "all_gather" else ()
        return Done(outcome, order, self._nbytes, segment)

    def _take(self, message: Part | Reduced, payload: Bytes | None) -> None:
        index = message.index
        is_own = self.plan.owner(index) == self._host
        if index not in self._missing or is_own != isinstance(message, Part):
            raise ProtocolError(f"A {type(message).__name__} of chunk {index} was not expected.")
        if isinstance(message, Part):
            self._collect(message.host, index, payload)
        else:
            self._accept(index, payload)

    def _pass_on(self, index: int, part: Array | None) -> None:
        if len(self.plan.shares) == 1:
            assert part is not None
            self._finish(index, [part])
            return
        owner, payload = self.plan.owner(index), self._chunk_codec.write_part(index, part)
        if owner == self._host:  # rounded like any other part, so the route changes no bits
            self._collect(owner, index, payload)
        else:
            target = CONTROLLER if self._is_detoured else owner
            self._context.post(target, Part(self.plan.id, index, self._host), payload)

    def _collect(self, host: str, index: int, payload: Bytes | None) -> None:
        if parts := self._owner.add(host, index, payload):
            self._finish(index, parts)

    def _finish(self, index: int, parts: list[Array]) -> None:
        fold, chunk = self._fold, self._chunks[index]
        if self._copies > 1 or fold.result_codec(chunk.dtype):
            result = self._owner.finish(index, parts)
            self._accept(index, result)
        elif self._reserve_chunk(chunk):
            result = self._target(chunk, 0)
            fold.finish(parts, chunk.dtype, result.view(fold.input_dtype(chunk.dtype)))
            self._publish(index)
        if not self._aborted:
            for host in self._audience:
                self._context.post(host, Reduced(self.plan.id, index), result)

    def _accept(self, index: int, payload: Bytes | None) -> None:
        values = self._chunk_codec.read_result(index, payload, self._copies)
        if self._reserve_chunk(chunk := self._chunks[index]):
            self._place(chunk, values)
            self._publish(index)

    def _target(self, chunk: Chunk, copy: int) -> Bytes:
        base = copy * self._stride
        return self.segment.array[base + chunk.start : base + chunk.stop]

    def _reserve_chunk(self, chunk: Chunk) -> bool:
        bases = range(0, self._nbytes, self._stride)
        return all(self._reserve(base + chunk.start, base + chunk.stop) for base in bases)

    def _place(self, chunk: Chunk, values: Array) -> None:
        dtype = self._fold.input_dtype(chunk.dtype)
        for copy, row in enumerate(values.reshape(self._copies, -1)):
            convert_into(row, self._target(chunk, copy).view(dtype))

    def _publish(self, index: int) -> None:
        self._missing.remove(index)
        chunk = self._chunks[index]
        for session in self._streamed:
            for copy in range(self._copies):
                piece = Result(copy * self._stride + chunk.start, self._nbytes)
                self._context.outbox.send(session.peer, piece, self._target(chunk, copy))
