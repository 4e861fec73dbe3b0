"""How far a rank's weights went, and what it did that accounts for the distance."""

import math
from typing import NamedTuple

from msgspec import Struct

from flodl_py._localsgd.rotation import MOST_FRAGMENTS, Turn
from flodl_py._reduce.sparse import ONE_IN

_LEAST_RATE = 1e-30


class GradientSizes(NamedTuple):
    """Adam, or clipping, keeps these out of a move. Each is 0 if it is unknown."""

    exact: float = 0.0  # of all, in the "exact" mode
    raw: float = 0.0  # of a few weights, as backward left it
    remembered: float = 0.0  # by the optimizer


class Move(Struct, frozen=True, array_like=True):
    """Stored in checkpoints."""

    length: float = 0.0  # of the change, scaled up to the whole model
    steps: int = 1
    rate: float = 1.0  # in the mean over those, as a part of the script's full rate
    trained: int = 0  # tensors
    reach: float = 0.0  # the length, over that of the weights
    erased: float = 0.0  # the part of the weights that it takes away; 1 if they are replaced
    gradients: GradientSizes = GradientSizes()
    part: float = 1.0  # of the model, that the window carried
    is_written: bool = False  # the script writes to weights
    is_loaded: bool = False  # and did so between epochs
    retained: float = 0.0  # the most of its length that an earlier window can have left it
    values: int = 0  # that the window carried, if known

    @property
    def pace(self) -> float:
        """The length of a step at the full rate."""
        return self.length / max(self.steps, 1) / max(self.rate, _LEAST_RATE)

    def vouches_for(self, other: "Move") -> bool:
        """Whether it says how far the other may go, which it cannot across a thaw."""
        return self.steps > 0 and 0 < self.length < math.inf and self.trained >= other.trained

    def over(self, other: "Move", *, power: float = 1.0) -> float:
        """How many times as far it went as its steps and its rate can explain.

        Steps that agree add up, so the distance grows at most with their number, to the `power`.
        Fewer are only expected to go less far as a random walk does.
        """
        steps, rate = self._efforts_over(other)
        return self.length / other.length / max(steps**power, math.sqrt(steps)) / rate

    def may_erase(self, other: "Move") -> float:
        """Going by that one: by its weight decay, or as any move at a right angle does."""
        steps, rate = self._efforts_over(other)
        return max(abs(other.erased), other.reach * other.reach / 2) * max(steps, 1.0) * rate

    def _efforts_over(self, other: "Move") -> tuple[float, float]:
        rate = max(self.rate / max(other.rate, _LEAST_RATE), 1.0)
        return max(self.steps, 1) / other.steps, rate


class Tally(NamedTuple):
    steps: float = 0.0
    rates: float = 0.0  # their sum

    def towards(self, later: "Tally", part: float) -> "Tally":
        pairs = zip(self, later, strict=True)
        return Tally(*(new - (new - old) * (1 - part) for old, new in pairs))


class Effort:
    """This rank's steps, and since which of them each fragment of its weights has been its own."""

    def __init__(self) -> None:
        self.total = Tally()
        self.rate = 1.0  # of the last step
        self.has_loaded = False  # weights between epochs, which no window has carried yet
        self._sent = [self.total] * MOST_FRAGMENTS
        self._retained = [0.0] * MOST_FRAGMENTS

    def step(self, rate: float) -> None:
        self.total, self.rate = Tally(self.total.steps + 1, self.total.rates + rate), rate

    def of(self, turn: Turn) -> tuple[int, float]:
        """The steps behind the change that it sends, and their mean rate."""
        since = min(self._sent[index] for index in turn.among(MOST_FRAGMENTS))
        steps = self.total.steps - since.steps
        return math.ceil(steps), (self.total.rates - since.rates) / steps if steps else 1.0

    def retained(self, turn: Turn) -> float:
        return max(self._retained[index] for index in turn.among(MOST_FRAGMENTS))

    def commit(self, turn: Turn, captured: Tally, retained: float = 0.0) -> None:
        self.has_loaded &= turn.is_partial
        part = 1 / ONE_IN if turn.is_sparse else 1.0  # of the change, and the rest stays behind
        for index in turn.among(MOST_FRAGMENTS):
            self._sent[index] = self._sent[index].towards(captured, part)
            self._retained[index] = retained
