"""A rank's side of one round, without I/O: give what the relay asks for, and take the result."""

from collections.abc import Callable, Iterator

import numpy as np

from flodl_py._base.limits import MAX_ROUND_BYTES, Sizing
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import unexpected
from flodl_py._reduce.dtypes import Bytes
from flodl_py._reduce.fold import Fold
from flodl_py._reduce.layout import chunks_of
from flodl_py._reduce.packing import Packed
from flodl_py._reduce.ring import SumRing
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
        map_ring: Callable[[int], Bytes] | None = None,
    ) -> None:
        """`map_ring` gives the shared memory that has a key, for a rank that can share any."""
        self.end: m.Done | m.Missed | None = None
        self._call = offer.call
        self._source = source
        self._result_buffer = result_buffer
        self._map_ring = map_ring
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
            case m.Add() if self._map_ring:
                self._added.append(m.Added(self._add(message, self._map_ring(message.ring))))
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
    def _add(self, add: m.Add, memory: Bytes) -> bool:
        chunks = chunks_of(self._call.schema, add.chunk_bytes)
        ring = SumRing(
            memory, add.slot_bytes, Fold(self._call.op, screens_ranks=add.screen), chunks
        )
        return all(
            ring.add(index, self._source.pieces(*chunks[index][:2]), add.position, add.scale)
            for index in range(add.start, add.stop)
        )
