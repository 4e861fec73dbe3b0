"""Where a flodl client's time goes: to encoding, to the wire, or to decoding."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from flodl_py._protocol.parsing import Buffer


@dataclass
class ReduceProfile:
    reduces: int = 0
    sent_bytes: int = 0
    total_s: float = 0.0
    serialize_s: float = 0.0
    deserialize_s: float = 0.0

    @contextmanager
    def reducing(self, nbytes: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.total_s += time.perf_counter() - started
        self.reduces += 1
        self.sent_bytes += nbytes

    @contextmanager
    def deserializing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.deserialize_s += time.perf_counter() - started

    def serializing(self, pieces: Iterable[Buffer]) -> Iterator[Buffer]:
        """Times the making of each piece, and not its sending."""
        started = time.perf_counter()
        for piece in pieces:
            self.serialize_s += time.perf_counter() - started
            yield piece
            started = time.perf_counter()

    def summary(self) -> dict[str, float]:
        wire_s = max(self.total_s - self.serialize_s - self.deserialize_s, 1e-9)
        phases = {"serialize": self.serialize_s, "wire": wire_s, "deserialize": self.deserialize_s}
        fields: dict[str, float] = {"reduces": self.reduces}
        for name, seconds in phases.items():
            fields[f"{name}_ms"] = round(seconds * 1e3, 3)
            fields[f"{name}_percent"] = round(100 * seconds / sum(phases.values()))
            fields[f"{name}_ms_per_reduce"] = round(seconds * 1e3 / self.reduces, 3)
        fields["mb_per_reduce"] = round(self.sent_bytes / 1e6 / self.reduces, 3)
        fields["wire_mb_per_s"] = round(2 * self.sent_bytes / 1e6 / wire_s, 1)  # up and down
        return fields
