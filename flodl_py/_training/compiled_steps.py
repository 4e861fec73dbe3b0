"""Keeps the scaling of a compiled optimizer step steady, since each change compiles it again."""

import math
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from flodl_py._localsgd.gains import UNSCALED, InnerScale

_TOLERANCE = 0.2  # more than a scale drifts by between windows, and less than a rank adds to few

_held: WeakKeyDictionary[Optimizer, InnerScale] = WeakKeyDictionary()


def note_compiled(optimizer: Optimizer) -> None:
    _held.setdefault(optimizer, UNSCALED)


def steadied(optimizer: Optimizer, scale: InnerScale) -> InnerScale:
    """The scale of its last step, if it is compiled and that one is near enough."""
    if (held := _held.get(optimizer)) is None:
        return scale
    pairs = zip(vars(held).values(), vars(scale).values(), strict=True)
    if scale == UNSCALED or not all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in pairs):
        _held[optimizer] = scale
    return _held[optimizer]
