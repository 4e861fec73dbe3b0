"""Keeps a compiled optimizer step to a few scalings, since each new one compiles it again."""

import math
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from flodl_py._localsgd.gains import UNSCALED, InnerScale

_TOLERANCE = 0.2  # more than a scale drifts by between windows, and less than a rank adds to few

_compiled_for: WeakKeyDictionary[Optimizer, list[InnerScale]] = WeakKeyDictionary()


def note_compiled(optimizer: Optimizer) -> None:
    _compiled_for.setdefault(optimizer, [UNSCALED])


def steadied(optimizer: Optimizer, scale: InnerScale) -> InnerScale:
    """If its step is compiled, the first scale that it has had which is near enough."""
    if (known := _compiled_for.get(optimizer)) is None:
        return scale
    for earlier in known:
        pairs = zip(vars(earlier).values(), vars(scale).values(), strict=True)
        if all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in pairs):
            return earlier
    known.append(scale)
    return scale
