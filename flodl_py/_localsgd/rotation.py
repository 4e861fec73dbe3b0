"""Which part of the change a window sends. What it does not send stays in each rank's weights.

A partial window sends one of the model's fragments, or the largest values on the sparse wire. A
whole one sends all that is left, and only then do the ranks hold the same weights.
"""

from statistics import fmean

from msgspec import Struct

from flodl_py._localsgd.strategy import Strategy

MOST_FRAGMENTS = 32


class Turn(Struct, frozen=True):
    fragments: int = 1  # a power of two
    index: int | None = None  # of the one to send, or None for a whole window
    is_sparse: bool = False

    @property
    def is_partial(self) -> bool:
        return self.index is not None

    @property
    def part(self) -> float:
        """Of the model."""
        return 1 / self.fragments if self.is_partial else 1.0

    def among(self, count: int) -> range:
        """Its places, if the model is cut into `count`, a multiple of its fragments."""
        if self.index is None:
            return range(count)
        each = count // self.fragments
        return range(self.index * each, (self.index + 1) * each)


class Rotation(Struct):
    """Part of the replicated state."""

    position: int = 0  # of the next fragment, in the finest cut, so that any cut goes on from it
    has_unsent: bool = False  # the anchors lack some of the committed work
    must_agree: bool = False  # so the next window is whole
    newcomer_rate: float = 0.0  # in bytes a second, to the slowest that follows a donor's log

    def turn(self, strategy: Strategy) -> Turn:
        if self.must_agree or not strategy.is_partial:
            return Turn(strategy.fragments)
        index = self.position * strategy.fragments // MOST_FRAGMENTS
        return Turn(strategy.fragments, index, strategy.wire == "sparse")

    def advance(self, turn: Turn, samples: int) -> None:
        """After a window that committed so many."""
        self.has_unsent = turn.is_partial and (self.has_unsent or samples > 0)
        self.position = turn.among(MOST_FRAGMENTS).stop % MOST_FRAGMENTS
        self.must_agree &= turn.is_partial


class UnsentSamples:
    """This rank's that are committed, and that a fragment has yet to carry. They are its weight."""

    def __init__(self) -> None:
        self._counts = [0] * MOST_FRAGMENTS

    def of(self, turn: Turn) -> float:
        return fmean(self._counts[index] for index in turn.among(MOST_FRAGMENTS))

    def commit(self, turn: Turn, samples: int) -> None:
        carried = turn.among(MOST_FRAGMENTS)
        self._counts = [
            0 if index in carried else count + samples for index, count in enumerate(self._counts)
        ]
