"""Parsers without I/O: generators that yield the next buffer they want filled.

A socket then receives a large payload in place, and one parser serves both the blocking client
and the daemons.
"""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

from flodl_py._base.limits import KIB

T = TypeVar("T")
Buffer: TypeAlias = bytes | bytearray | memoryview
Parser: TypeAlias = Generator[memoryview, None, T]

_SCRATCH_BYTES = 8 * KIB  # several small frames arrive in one read


def read(count: int) -> Parser[memoryview]:
    data = memoryview(bytearray(count))
    yield data
    return data


class Feeder:
    """Fills a parser's buffers from reads of any size. The parser must never return."""

    def __init__(self, parser: Parser[object]) -> None:
        self._parser = parser
        self._scratch = memoryview(bytearray(_SCRATCH_BYTES))
        self._wanted = self._scratch[:0]
        self._resume()

    def buffer(self) -> memoryview:
        """Where the next read should go. Never empty."""
        return self._wanted if len(self._wanted) >= _SCRATCH_BYTES else self._scratch

    def advance(self, count: int) -> None:
        """Take `count` bytes that were read into `buffer()`. Raises what the parser raises."""
        if len(self._wanted) >= _SCRATCH_BYTES:
            self._wanted = self._wanted[count:]
            self._resume()
        else:
            self.feed(self._scratch[:count])

    def feed(self, data: Buffer) -> None:
        while data:
            count = min(len(data), len(self._wanted))
            self._wanted[:count] = data[:count]
            self._wanted, data = self._wanted[count:], data[count:]
            self._resume()

    def _resume(self) -> None:
        while not self._wanted:
            self._wanted = next(self._parser)
