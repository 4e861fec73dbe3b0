"""A rank's side of one round, without I/O: give what the relay asks for, and take the result."""

from collections.abc import Callable, Iterator

import numpy as np

from flodl_py._base.limits import MAX_ROUND_BYTES, Sizing
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import unexpected
from flodl_py._reduce.codecs import SumOverflowError
from flodl_py._reduce.dtypes import Bytes
from flodl_py._reduce.layout import chunks_of, schema_of_bytes
from flodl_py._reduce.packing import Packed
from flodl_py._reduce.ring import take_turn
from flodl_py.errors import ProtocolError


class ResultBuffer:
    """Holds a streamed result apart from the caller's tensors, and is reused between rounds."""

    def __init__(self) -> None:
        self.array: Bytes = np.empty(0, np.uint8)

    def store(self, piece: m.Result, payload: Bytes) -> None:
        stop = piece.offset + len(payload)
        if not stop <= piece.total <= MAX_ROUND_BYTES:
            raise ProtocolError(f"A piece ends at byte {stop} of a {piece.total}-byte result.")
        if len(self.array) < piece.total:
            self.array = np.empty(piece.total, np.uint8)
        self.array[piece.offset : stop] = payload


class RankRound:
    def __init__(
        self,
        offer: m.Offer,
        source: Packed,
        result_buffer: ResultBuffer,
        sizing: Sizing,
        map_fold: Callable[[m.Add], Bytes] | None = None,
    ) -> None:
        """`map_fold` gives the shared memory that an `Add` names, for a rank that can share any."""
        self.end: m.Done | m.Missed | None = None
        self._call = offer.call
        self._source = source
        self._result_buffer = result_buffer
        self._map_fold = map_fold
        self._block_bytes = sizing.block_bytes
        self._nbytes = source.layout.nbytes if offer.contribution.contributes else 0
        self._sweep = 0
        self._next = 0
        self._stop = sizing.queue_blocks if offer.eager else 0
        self._offer: m.Offer | None = offer  # until it is sent
        self._added: list[m.Added] = []

    def outgoing(self) -> Iterator[tuple[m.Message, Bytes | None]]:
        """What to send now. A payload can be a view of the caller's tensor."""
        if offer := self._offer:
            self._offer = None
            yield offer, self._next_block()
        while self._added:
            yield self._added.pop(0), None
        while (payload := self._next_block()) is not None:
            yield m.Block(self._sweep, self._next - 1), payload

    def _next_block(self) -> Bytes | None:
        start = self._next * self._block_bytes
        if self.end or self._next >= self._stop or start >= self._nbytes:
            return None
        self._next += 1
        return self._source.read(start, min(start + self._block_bytes, self._nbytes))

    def receive(self, message: m.Message, payload: Bytes | None) -> None:
        match message:
            case m.Done() | m.Missed():
                self.end = message
            case m.Add() if self._map_fold:
                self._added.append(self._add(message, self._map_fold(message)))
            case m.Want(sweep, stop):
                if sweep != self._sweep:
                    self._sweep, self._next = sweep, 0
                self._stop = stop
            case m.Result() if payload is not None:
                self._result_buffer.store(message, payload)
            case m.Heartbeat():
                pass
            case _:
                raise unexpected(message)

    @np.errstate(all="ignore")
    def _add(self, add: m.Add, memory: Bytes) -> m.Added:
        schema = schema_of_bytes(add.longest) if add.longest else self._call.schema
        chunks = chunks_of(schema, add.chunk_bytes, self._call.slices)
        asked = chunks[add.start : add.stop]
        if add.fold.concatenates and not add.turn.slot_bytes:  # so they are one plain copy
            asked = (asked[0]._replace(stop=asked[-1].stop),)
        try:
            for index, chunk in enumerate(asked, add.start):
                pieces = self._source.pieces(chunk.start, chunk.stop)
                if not take_turn(memory, add.fold, add.turn, index, chunk, pieces):
                    return m.Added(finite=False)
        except SumOverflowError:
            return m.Added(finite=True, overflow=True)
        return m.Added(finite=True)
