"""The automatic outer step, and what it asks of the script's optimizer.

Averaging cancels the noise in the ranks' changes, so their mean is shorter than each of them. With
divided batches the outer step makes it as long again, and the ranks' own steps stay short, which
keeps them close together. Ranks that share out the steps also have fewer steps to make up for.
The optimizer's momentum is shortened, as it would keep each rank's noise past a sync.

The constants are from a search on `benchmarks/speedup`.
"""

import math
from dataclasses import dataclass

from flodl_py._localsgd.outer_step import Nesterov, Outer, Rescaled
from flodl_py._localsgd.profile import Stabiliser
from flodl_py._localsgd.strategy import Strategy

_MOMENTUM = 0.15
_MOST_RESCALING = 2.1
_MOST_SPARSE_RESCALING = 2.6
_SPARSE_SGD_MOMENTUM = 0.25
_MOST_MOMENTUM_POWER = 10.0
_RETAINED = 0.25


@dataclass(frozen=True)
class InnerScale:
    """For the length of an optimizer's step."""

    rate: float = 1.0  # times that of an optimizer whose step is linear in the gradient
    adaptive_rate: float = 1.0  # times that of one that divides by the gradient's size
    decay: float = 1.0  # times the latter's decoupled weight decay
    momentum_power: float = 1.0  # to which the latter's momentum, or first beta, is raised
    variance_power: float = 1.0  # and its second
    sgd_momentum_power: float = 1.0


UNSCALED = InnerScale()


def outer_for(strategy: Strategy, ranks: float, stabiliser: Stabiliser) -> Outer:
    """`ranks` is their breadth. The figures are rounded, so that all ranks have the same bits."""
    if strategy.mode == "exact" or strategy.is_alone:
        return None
    if not _is_scaled(strategy, stabiliser):
        return Nesterov() if strategy.mode == "whole" else None
    several = _ramp(ranks, 1, 2)
    if strategy.mode == "divided":
        most, momentum = _MOST_RESCALING, _MOMENTUM
        if strategy.wire == "sparse":  # what it leaves behind does a momentum's work for Adam
            most = _MOST_SPARSE_RESCALING
            momentum = _SPARSE_SGD_MOMENTUM * (stabiliser == "batch norm")
        return Rescaled(round(min(math.sqrt(ranks), most), 2), round(momentum * several, 2))
    momentum = 0.5 * several
    lr = 1 / (1 + momentum) + 0.04 * several + 0.15 * _ramp(ranks, 2, 4)
    return Nesterov(round(lr, 2), round(momentum, 2)) if round(momentum, 2) else None


def retained(strategy: Strategy) -> float:
    """Of a rank's distance from the mean, where training overlaps the round."""
    return _RETAINED / strategy.fragments


def inner_for(
    strategy: Strategy, ranks: float, crowd: float, noise: float, stabiliser: Stabiliser
) -> InnerScale:
    """For a rank that takes one sample in every `crowd`."""
    if strategy.mode == "exact" or strategy.is_alone:
        return UNSCALED
    if not _is_scaled(strategy, stabiliser):
        # On a slice, as in a calibration, SGD stands only that part of the batch's rate.
        return UNSCALED if strategy.mode == "whole" else InnerScale(1 / crowd)
    outer = outer_for(strategy, ranks, stabiliser) or Nesterov(1, 0)
    spread = 1 + noise * (ranks - 1)
    if isinstance(outer, Rescaled):
        outer = outer.at(spread)
    outer_gain = outer.lr / (1 - outer.momentum)
    if strategy.mode == "whole":
        gain = spread**0.8
        return InnerScale(1 / outer_gain, gain / outer_gain, ranks / gain, crowd, crowd)
    apart = (ranks - 1) * strategy.age
    # One machine's very move is too bold on gradients from so far apart.
    rate = (1 + noise * apart / 25) ** -0.3
    # An optimizer like Adam divides by the size of its gradient, which is larger on a slice.
    gain = rate * math.sqrt(spread)
    power = min(1 + apart / 2, _MOST_MOMENTUM_POWER)
    sgd_power = power if stabiliser == "batch norm" else 1.0
    return InnerScale(rate / outer_gain, gain / outer_gain, 1 / gain, power, 1.0, sgd_power)


def _is_scaled(strategy: Strategy, stabiliser: Stabiliser) -> bool:
    """A shorter momentum needs a higher rate for the same move, which SGD alone may not stand."""
    return bool(stabiliser) if strategy.mode == "divided" else stabiliser == "adaptive optimizer"


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0)
