"""Parsers without I/O: generators that yield the next bytes that they want.

A parser yields a buffer to have it filled, so that a socket receives a large payload in place. Or
it yields a count, and is sent that many bytes, which are good until its next yield. One parser
serves both the blocking client and the daemons.
"""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

from flodl_py._base.limits import KIB

T = TypeVar("T")
Buffer: TypeAlias = bytes | bytearray | memoryview
Parser: TypeAlias = Generator[memoryview | int, memoryview, T]

_SCRATCH_BYTES = 8 * KIB  # several small frames arrive in one read


def read(count: int) -> Parser[memoryview]:
    return (yield memoryview(bytearray(count)))


class Feeder:
    """Gives a parser its bytes from reads of any size. The parser must never return."""

    def __init__(self, parser: Parser[object]) -> None:
        self._parser = parser
        self._scratch = memoryview(bytearray(_SCRATCH_BYTES))
        self._wanted = next(parser)
        self._filled = 0  # of a wanted buffer
        self.feed(b"")

    def buffer(self) -> memoryview:
        """Where the next read should go. Never empty."""
        wanted = self._wanted
        if isinstance(wanted, int) or len(wanted) - self._filled < _SCRATCH_BYTES:
            return self._scratch
        return wanted[self._filled :]

    def advance(self, count: int) -> None:
        """Take `count` bytes that were read into `buffer()`. Raises what the parser raises."""
        wanted = self._wanted
        if isinstance(wanted, int) or len(wanted) - self._filled < _SCRATCH_BYTES:
            self.feed(self._scratch[:count])
        else:
            self._filled += count
            self.feed(b"")

    def feed(self, data: Buffer) -> None:
        data, wanted = memoryview(data), self._wanted
        while True:
            if isinstance(wanted, int):
                if wanted <= len(data):
                    whole, data = data[:wanted], data[wanted:]
                    wanted = self._wanted = self._parser.send(whole)
                    continue
                if not data:
                    return
                wanted = self._wanted = memoryview(bytearray(wanted))
            start = self._filled
            self._filled = stop = min(start + len(data), len(wanted))
            wanted[start:stop], data = data[: stop - start], data[stop - start :]
            if stop < len(wanted):
                return
            self._filled = 0
            wanted = self._wanted = self._parser.send(wanted)
