"""The few blocks that the relay has at hand of a payload that comes over the socket."""

import numpy as np

from flodl_py._base.limits import Sizing
from flodl_py._protocol.messages import Block, Want
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import ProtocolError


class BlockQueue:
    def __init__(self, nbytes: int, sizing: Sizing, first: Bytes | None, *, started: bool) -> None:
        """`first` is the block that came with the offer."""
        self.started = started
        self.nbytes = nbytes
        self._block_bytes = sizing.block_bytes
        self._window = sizing.queue_blocks
        self._total = -(-nbytes // sizing.block_bytes)
        self._sweep = 0
        self._first = 0
        self._blocks: list[Bytes] = []
        self.whole = first if first is not None and len(first) == nbytes else None
        if self.whole is not None and self._total == 1:
            self._blocks.append(self.whole)
        elif first is not None:
            self.add(Block(0, 0), first)

    def add(self, block: Block, payload: Bytes | None) -> None:
        if block.sweep != self._sweep:
            return  # sent before the rank heard that it must start again
        expected = self._first + len(self._blocks)
        if block.index != expected or expected >= min(self._total, self._first + self._window):
            raise ProtocolError(f"Block {block.index} of {self._total} was not asked for.")
        size = min(self._block_bytes, self.nbytes - block.index * self._block_bytes)
        if payload is None or len(payload) != size:
            raise ProtocolError(f"Block {block.index} must have {size} bytes.")
        self._blocks.append(payload)

    def view(self, start: int, stop: int) -> Bytes | None:
        """These bytes, which lie in one block or two, if they have arrived."""
        size = self._block_bytes
        stop = min(stop, self.nbytes)  # an all-to-all's chunks span its longest payload
        indices = range(start // size, (stop - 1) // size + 1)
        if indices.stop > self._first + len(self._blocks):
            return None
        first, *rest = (
            self._blocks[index - self._first][max(start - index * size, 0) : stop - index * size]
            for index in indices
        )
        return np.concatenate([first, *rest]) if rest else first

    def release(self, offset: int) -> Want | None:
        """All before `offset` is folded. The last blocks stay, so a small retry needs no resend."""
        first = min(offset // self._block_bytes, self._total - self._window)
        if first <= self._first:
            return None
        del self._blocks[: first - self._first]
        self._first = first
        return Want(self._sweep, first + self._window)

    def start(self) -> Want | None:
        """For each attempt. The rank's tensors are untouched, so it can send them again."""
        if self.started and not self._first:
            return None
        self.started = True
        self._sweep += 1
        self._first = 0
        self._blocks = []
        return Want(self._sweep, self._window)
