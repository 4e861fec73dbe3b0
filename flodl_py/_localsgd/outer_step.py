"""The outer step: how the mean of the ranks' changes moves the shared weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Literal, TypeAlias, cast

from flodl_py._base.arguments import checked_number
from flodl_py._reduce.dtypes import Array
from flodl_py.errors import ConfigError

_PIECE = 1 << 16  # elements; several passes over one stay in cache


@dataclass(frozen=True)
class _Momentum:
    lr: float = 0.7
    momentum: float = 0.5

    def __post_init__(self) -> None:
        # As plain floats, because numpy's own would widen the arithmetic on this rank alone.
        object.__setattr__(self, "lr", checked_number(self.lr, "The outer lr"))
        object.__setattr__(self, "momentum", checked_number(self.momentum, "The outer momentum"))
        if self.lr <= 0:
            raise ConfigError(f"The outer lr must be above 0, but is {self.lr}.")
        if not 0 <= self.momentum < 1:
            raise ConfigError(f"The outer momentum must be in [0, 1), but is {self.momentum}.")


@dataclass(frozen=True)
class SlowMo(_Momentum):
    """With v = momentum x v + mean change, the weights move by lr x v."""

    __module__ = "flodl_py"  # for pickles


@dataclass(frozen=True)
class Nesterov(_Momentum):
    """With v = momentum x v + mean change, the weights move by lr x (momentum x v + change)."""

    __module__ = "flodl_py"  # for pickles


@dataclass(frozen=True)
class Rescaled(Nesterov):
    """Its `lr` is a limit, up to which it makes the mean as long as the ranks' own changes.

    A fixed lr above 2 would overshoot ever further where the ranks agree.
    """

    def at(self, gain: float) -> Nesterov:
        """`gain` is that of a `Spread`. It is rounded, so that every CPU has the same bits."""
        return Nesterov(min(max(round(math.sqrt(gain), 2), 1.0), self.lr), self.momentum)


Outer: TypeAlias = SlowMo | Nesterov | None  # None is the plain average


class Automatic(Enum):
    """The script named no outer step, so `gains.py` makes one for the ranks that there are."""

    OUTER = "automatic"

    def __str__(self) -> str:
        return self.value


class _Unnamed(str):
    """The default of `outer=`. It equals the released one, for programs that read the signature."""


UNNAMED = cast(Literal["nesterov"], _Unnamed("nesterov"))

_BY_NAME: dict[str, Outer] = {"nesterov": Nesterov(), "average": None}


def checked_outer(outer: object) -> Outer | Automatic:
    if isinstance(outer, _Unnamed):
        return Automatic.OUTER
    if isinstance(outer, SlowMo | Nesterov):
        return outer
    if isinstance(outer, str) and outer in _BY_NAME:
        return _BY_NAME[outer]
    raise ConfigError(
        "outer must be 'nesterov', 'average', flodl_py.Nesterov(lr, momentum) or "
        f"flodl_py.SlowMo(lr, momentum), but is {outer!r}."
    )


def step(outer: Outer, anchor: Array, velocity: Array | None, change: Array) -> None:
    """On flat arrays, in place. No operation is fused, so every CPU gives the same bits."""
    for piece in _pieces(anchor):
        move = change[piece]
        if velocity is not None and outer:
            speed = velocity[piece]
            speed *= outer.momentum
            speed += move
            move = speed * outer.momentum + move if isinstance(outer, Nesterov) else speed
        elif velocity is not None:
            velocity[piece] = 0  # it would be stale by the time it is wanted again
        anchor[piece] += move if outer is None or outer.lr == 1 else move * outer.lr


def retain(sent: Array, anchor: Array, mean: Array, part: float) -> None:
    """Move `sent` a `part` of the way to the ranks' mean, in place.

    The steps since then have undone some of that distance, which must not go twice.
    """
    for piece in _pieces(sent):
        way = anchor[piece] + mean[piece]
        way -= sent[piece]
        way *= part
        sent[piece] += way


def _pieces(flat: Array) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, len(flat), _PIECE))
