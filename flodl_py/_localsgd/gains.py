"""The automatic outer step, and what it asks of the script's optimizer.

Averaging shortens the ranks' move in two ways. An optimizer like Adam divides by the size of its
gradient, which is larger on a slice of a batch. And ranks that share out the steps each take fewer.
A higher rate makes up for both, but also carries the ranks further apart. So the longer they train
apart, the more of that gain is left to an outer momentum, which amplifies only what they agree on.
The optimizer's own momentum is shortened to match, as it keeps each rank's noise past a sync.
"""

import math
from dataclasses import dataclass

from flodl_py._localsgd.outer_step import Nesterov, Outer
from flodl_py._localsgd.strategy import Strategy

_MOST_MOMENTUM = 0.7
_YOUNG, _OLD = 3.0, 15.0  # the ages at which the outer momentum begins, and has all of its part


@dataclass(frozen=True)
class InnerScale:
    """For the length of an optimizer's step."""

    rate: float = 1.0  # times that of an optimizer whose step is linear in the gradient
    adaptive_rate: float = 1.0  # times that of one that divides by the gradient's size
    decay: float = 1.0  # times the latter's decoupled weight decay
    momentum_power: float = 1.0  # to which its momentum, or its first beta, is raised
    variance_power: float = 1.0  # and its second


UNSCALED = InnerScale()


def outer_for(strategy: Strategy, ranks: float) -> Outer:
    """`ranks` is their breadth. The figures are rounded, so that all ranks have the same bits."""
    if strategy.mode == "exact" or strategy.is_alone:
        return None
    if strategy.mode == "whole":
        momentum = 0.5 * _ramp(ranks, 1, 2)
        lr = 1 / (1 + momentum) + 0.04 * _ramp(ranks, 1, 2) + 0.15 * _ramp(ranks, 2, 4)
    else:
        momentum = _MOST_MOMENTUM * _oldness(strategy) * math.sqrt(_ramp(ranks, 1, 4))
        # A change that is not repeated then moves the weights by hardly more than itself.
        lr = (1 + 0.15 * momentum) / (1 + momentum)
    return Nesterov(round(lr, 2), round(momentum, 2)) if round(momentum, 2) else None


def inner_for(strategy: Strategy, ranks: float, crowd: float, noise: float) -> InnerScale:
    """For a rank that takes one sample in every `crowd`."""
    if strategy.mode == "exact" or strategy.is_alone:
        return UNSCALED
    outer = outer_for(strategy, ranks)
    momentum = outer.momentum if outer else 0.0
    outer_gain = outer.lr / (1 - momentum) if outer else 1.0
    if strategy.mode == "whole":
        gain = (1 + noise * (ranks - 1)) ** 0.8
        return InnerScale(1 / outer_gain, gain / outer_gain, ranks / gain, crowd, crowd)
    # The square root would give one machine's very move, which is too bold this far apart.
    gain = (1 + noise * (crowd - 1)) ** (1 / 3)
    power = ranks ** (0.5 + 0.5 * _oldness(strategy))
    return InnerScale(1 / outer_gain, gain / outer_gain, 1 / gain, power)


def _oldness(strategy: Strategy) -> float:
    return _ramp(math.log(strategy.age), math.log(_YOUNG), math.log(_OLD))


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0)
