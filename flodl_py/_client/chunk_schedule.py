"""Which bytes of an exchange move in which chunk. Every rank works out the same answer.

What a rank receives is laid end to end and cut into equal chunks, so any cap can be met whatever
the size of a row. Each receiver starts with the source after itself, which spreads a chunk's
load over the senders.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flodl_py._base.limits import GIB, MAX_ROUND_BYTES
from flodl_py.errors import ConfigError

MAX_CHUNKS = 1 << 16  # each is a round, so a cap that needs more is a mistake in its unit


class ChunkPart(NamedTuple):
    """Some bytes of the tensor that `source` has for `target`."""

    source: int
    target: int
    start: int
    stop: int


class ChunkSchedule:
    def __init__(self, rows: Mapping[int, Mapping[int, int]], row_bytes: int) -> None:
        """`rows[source][target]` counts rows. What a rank sends to itself does not travel."""
        self._queues: dict[int, list[ChunkPart]] = defaultdict(list)
        self._totals: dict[int, int] = defaultdict(int)
        pairs = [(source, target) for source in rows for target in rows[source] if source != target]
        for source, target in sorted(pairs, key=lambda pair: (pair[0] < pair[1], pair[0])):
            if nbytes := rows[source][target] * row_bytes:
                self._queues[target].append(ChunkPart(source, target, 0, nbytes))
                self._totals[target] += nbytes

    def halvings_for(self, rank: int, cap_bytes: int | None) -> int:
        """The least j for which 2 ** j chunks keep what `rank` receives within its cap."""
        total = self._totals.get(rank, 0)
        if total > MAX_ROUND_BYTES:
            raise ConfigError(
                f"A rank receives at most {MAX_ROUND_BYTES // GIB} GiB in an exchange, but rank "
                f"{rank} is sent {total} bytes. Split the rows over several calls."
            )
        if cap_bytes is None or total <= cap_bytes:
            return 0
        if total > cap_bytes * MAX_CHUNKS:
            raise ConfigError(
                f"An exchange has at most {MAX_CHUNKS} chunks, but rank {rank} is sent {total} "
                f"bytes with max_chunk_bytes={cap_bytes}. Raise it to at least "
                f"{-(-total // MAX_CHUNKS)}."
            )
        return ((total - 1) // cap_bytes).bit_length()

    def chunks(self, halvings: int) -> Iterator[list[ChunkPart]]:
        """The parts of each chunk. An empty chunk is left out."""
        queues = {target: deque(parts) for target, parts in self._queues.items()}
        for chunk in range(1 << halvings):
            parts = []
            for target, queue in queues.items():
                total = self._totals[target]
                room = (total * (chunk + 1) >> halvings) - (total * chunk >> halvings)
                while room:
                    part = queue.popleft()
                    if (cut := part.start + room) < part.stop:
                        queue.appendleft(part._replace(start=cut))
                        part = part._replace(stop=cut)
                    parts.append(part)
                    room -= part.stop - part.start
            if parts:
                yield parts
