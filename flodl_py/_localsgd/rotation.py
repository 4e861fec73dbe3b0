"""Which part of the change a window sends. What it does not send stays in each rank's weights.

A partial window sends one of the model's fragments, or the largest values on the sparse wire. A
whole one sends all that is left, and only then do the ranks hold the same weights.
"""

from statistics import fmean

from msgspec import Struct

from flodl_py._localsgd.strategy import Strategy

MOST_FRAGMENTS = 32
# BatchNorm's statistics go whole, so they can outweigh a sparse window, and no step reads them.
_TURNS_FOR_STATISTICS = 64


class Turn(Struct, frozen=True):
    fragments: int = 1  # a power of two
    index: int | None = None  # of the one to send, or None for a whole window
    is_sparse: bool = False
    has_statistics: bool = True  # if it sends the first fragment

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

    def turn(self, strategy: Strategy, windows: int) -> Turn:
        """Of the window that follows so many."""
        if self.must_agree or not strategy.is_partial:
            return Turn(strategy.fragments)
        index = self.position * strategy.fragments // MOST_FRAGMENTS
        is_sparse = strategy.wire == "sparse"
        is_due = (windows // strategy.fragments + 1) % _TURNS_FOR_STATISTICS == 0
        return Turn(strategy.fragments, index, is_sparse, is_due or not is_sparse)

    def advance(self, turn: Turn, samples: int) -> None:
        """After a window that committed so many."""
        self.has_unsent = turn.is_partial and (self.has_unsent or samples > 0)
        self.position = turn.among(MOST_FRAGMENTS).stop % MOST_FRAGMENTS
        self.must_agree &= turn.is_partial


class UnsentSamples:
    """This rank's that are committed, and that a fragment has yet to carry. They are its weight."""

    def __init__(self) -> None:
        self._counts = [0] * MOST_FRAGMENTS
        self._thinned = [0] * MOST_FRAGMENTS  # of the last sparse window, which left a rest

    def __bool__(self) -> bool:
        return self.most > 0

    @property
    def most(self) -> int:
        """That any fragment lacks."""
        return max(*self._counts, *self._thinned)

    def carried_by(self, turn: Turn, samples: int) -> float:
        """With so many in hand. Only a dense window counts a rest, since only it ends one."""
        return fmean(
            max(self._counts[index] + samples, 0 if turn.is_sparse else self._thinned[index])
            for index in turn.among(MOST_FRAGMENTS)
        )

    def commit(self, turn: Turn, samples: int) -> None:
        self._counts = [count + samples for count in self._counts]
        for index in turn.among(MOST_FRAGMENTS):
            self._thinned[index] = (self._counts[index] or self._thinned[index]) * turn.is_sparse
            self._counts[index] = 0
