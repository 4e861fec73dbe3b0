"""An attempt in which each chunk's parts meet at its owner, which hands out the result."""

from flodl_py._protocol.messages import Done, Part, Reduced, Result
from flodl_py._protocol.records import CONTROLLER, AttemptPlan, Outcome
from flodl_py._reduce.codecs import convert_into
from flodl_py._reduce.dtypes import Array, Bytes
from flodl_py._reduce.layout import layout_of
from flodl_py._relay.attempt import AttemptContext, HostAttempt
from flodl_py._relay.host_fold import HostFold
from flodl_py._relay.session import RankSession
from flodl_py.errors import ProtocolError


class Reduction(HostAttempt):
    """Every host gets the whole result."""

    def __init__(self, plan: AttemptPlan, context: AttemptContext) -> None:
        super().__init__(plan, context)
        self._host = context.host
        self._chunk_codec = plan.chunk_codec(context.feedback)
        self._fold, self.residual = self._chunk_codec.fold, self._chunk_codec.residual
        self._owner = plan.chunk_owner(self._chunk_codec)
        self._is_detoured = context.host in plan.detoured
        # Who is sent the chunks that this host owns. The controller passes them to the detoured.
        self._audience = sorted(plan.partners(context.host)) + [CONTROLLER] * bool(plan.detoured)
        self._stride = layout_of(plan.call.schema).nbytes
        self._copies = len(plan.contributors) if self._fold.concatenates else 1
        root = plan.call.root if plan.call.op == "broadcast" else None  # it has the result
        receivers = [context.sessions[rank] for rank in self._share.ranks if rank != root]
        self._make_room(self._result_bytes(), receivers)
        self._fold_in_the_ring()

    def done(self, session: RankSession, outcome: Outcome, segment: int | None) -> Done:
        order = tuple(self.plan.contributors) if self.plan.call.op == "all_gather" else ()
        return Done(outcome, order, self._nbytes * (session in self.receivers), segment)

    def _result_bytes(self) -> int:
        return self._stride * self._copies

    def _needs(self, host: str, index: int) -> bool:
        return True

    def _starts(self, index: int) -> range:
        """Of the chunk's places in this host's result."""
        return range(self._chunks[index].start, self._nbytes, self._stride)

    def _take(self, message: Part | Reduced, payload: Bytes | None) -> None:
        index = message.index
        is_own = self.plan.owner(index) == self._host
        if index not in self._missing or is_own != isinstance(message, Part):
            raise ProtocolError(f"A {type(message).__name__} of chunk {index} was not expected.")
        if isinstance(message, Part):
            self._collect(message.host, index, payload)
        else:
            self._accept(index, payload)

    def _pass_on(self, index: int, host_fold: HostFold) -> None:
        part = host_fold.part(index)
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
        fold, dtype = self._fold, self._chunks[index].dtype
        if self._copies > 1 or fold.result_codec(dtype) or not self._needs(self._host, index):
            result = self._owner.finish(index, parts)
            self._accept(index, result)
        else:
            (result,) = self._places(index)
            fold.finish(parts, dtype, result.view(fold.input_dtype(dtype)))
            self._publish(index)
        for host in self._audience:  # an empty one moves the window
            payload = result if self._needs(host, index) else None
            self._context.post(host, Reduced(self.plan.id, index), payload)

    def _accept(self, index: int, payload: Bytes | None) -> None:
        if not self._needs(self._host, index):
            self._missing.remove(index)
            return
        values = self._chunk_codec.read_result(index, payload, self._copies)
        dtype = self._fold.input_dtype(self._chunks[index].dtype)
        for row, place in zip(values.reshape(self._copies, -1), self._places(index), strict=True):
            convert_into(row, place.view(dtype))
        self._publish(index)

    def _places(self, index: int) -> list[Bytes]:
        """Raises OSError if shared memory has filled up."""
        size = self._chunks[index].stop - self._chunks[index].start
        for start in self._starts(index):
            self.segment.reserve(start, start + size)
        return [self.segment.array[start : start + size] for start in self._starts(index)]

    def _publish(self, index: int) -> None:
        self._missing.remove(index)
        for session in self._streamed:
            self._stream(session, index)

    def _stream(self, session: RankSession, index: int) -> None:
        for start, place in zip(self._starts(index), self._places(index), strict=True):
            self._context.outbox.send(session.peer, Result(start, self._nbytes), place)


class Scatter(Reduction):
    """A host gets only its ranks' slices. Chunks are stripes, so they take the slices in turn."""

    def __init__(self, plan: AttemptPlan, context: AttemptContext) -> None:
        self._homes = plan.slice_homes()
        self._slice_bytes = layout_of(plan.call.schema).nbytes // plan.call.slices
        super().__init__(plan, context)
        self._bases = {rank: at * self._slice_bytes for at, rank in enumerate(self._share.ranks)}

    def done(self, session: RankSession, outcome: Outcome, segment: int | None) -> Done:
        assert session.rank is not None
        return Done(outcome, (), self._slice_bytes, segment, self._bases[session.rank])

    def _result_bytes(self) -> int:
        return self._slice_bytes * len(self._share.ranks)

    def _needs(self, host: str, index: int) -> bool:
        home = self._homes[index % len(self._homes)]
        return home in self.plan.detoured if host == CONTROLLER else home == host

    def _locate(self, index: int) -> tuple[int, int]:
        """The chunk's rank, and its offset in that rank's slice."""
        stripe, position = divmod(index, len(self._homes))
        return self.plan.outcome.ranks[position], stripe * self.plan.chunk_bytes

    def _starts(self, index: int) -> range:
        rank, offset = self._locate(index)
        return range(self._bases[rank] + offset, self._bases[rank] + offset + 1)

    def _stream(self, session: RankSession, index: int) -> None:
        rank, offset = self._locate(index)
        if session.rank == rank:
            (place,) = self._places(index)
            self._context.outbox.send(session.peer, Result(offset, self._slice_bytes), place)
