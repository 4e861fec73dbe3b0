"""A rank's side of one round, without I/O: blocks out as the relay wants them, the result in."""

from collections.abc import Iterator

import numpy as np

from flodl_py._limits import MAX_ROUND_BYTES, Sizing
from flodl_py.errors import ProtocolError
from flodl_py.reduce.dtypes import Bytes
from flodl_py.reduce.packing import Packed
from flodl_py.wire.actions import unexpected
from flodl_py.wire.messages import Block, Done, Heartbeat, Message, Missed, Offer, Result, Want


class Inbox:
    """Holds a streamed result apart from the caller's tensors, and is reused between rounds."""

    def __init__(self) -> None:
        self.array: Bytes = np.empty(0, np.uint8)

    def store(self, piece: Result, payload: Bytes) -> None:
        stop = piece.offset + len(payload)
        if not stop <= piece.total <= MAX_ROUND_BYTES:
            raise ProtocolError(f"A piece ends at byte {stop} of a {piece.total}-byte result.")
        if len(self.array) < piece.total:
            self.array = np.empty(piece.total, np.uint8)
        self.array[piece.offset : stop] = payload


class Turn:
    def __init__(
        self, offer: Offer, source: Packed, inbox: Inbox, ring: Bytes | None, sizing: Sizing
    ) -> None:
        self.end: Done | Missed | None = None
        self._source = source
        self._inbox = inbox
        self._ring = ring
        self._sizing = sizing
        self._nbytes = source.layout.nbytes if offer.stake.contributes else 0
        self._sweep = 0
        self._next = 0
        self._stop = sizing.ring_blocks  # the first blocks need no invitation

    def blocks(self) -> Iterator[tuple[Block, Bytes | None]]:
        """What may be sent now. A payload can be a view of the caller's tensor."""
        size = self._sizing.block_bytes
        while self.end is None and self._next < self._stop and self._next * size < self._nbytes:
            block = Block(self._sweep, self._next)
            self._next += 1
            start = block.index * size
            stop = min(start + size, self._nbytes)
            if self._ring is None:
                yield block, self._source.read(start, stop)
            else:
                slot = block.index % self._sizing.ring_blocks * size
                self._source.read_into(start, self._ring[slot : slot + stop - start])
                yield block, None

    def receive(self, message: Message, payload: Bytes | None) -> None:
        match message:
            case Want(sweep, stop):
                if sweep != self._sweep:
                    self._sweep, self._next = sweep, 0
                self._stop = stop
            case Result() if payload is not None:
                self._inbox.store(message, payload)
            case Done() | Missed():
                self.end = message
            case Heartbeat():
                pass
            case _:
                raise unexpected(message)
