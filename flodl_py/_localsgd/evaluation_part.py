"""One rank's part of an evaluation."""

from typing import NamedTuple, TypeAlias

Span: TypeAlias = tuple[float, float]  # a part of the batches, from 0 to 1


class Part(NamedTuple):
    span: Span
    result: bytes  # empty if its rank has failed
