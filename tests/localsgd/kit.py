"""A numpy model of any shapes, and ranks whose windows are averaged by hand."""

import numpy as np

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.weights import Weights
from tests.simulation.training.model import NumpyModel, NumpyTensor


def tensors(*shapes, dtype=np.float32):
    """Their values are the same on every call."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    return [
        NumpyTensor(str(i), dtype, shape, True, np.array(rng.normal(size=shape), dtype), True)
        for i, shape in enumerate(shapes)
    ]


class Rank:
    def __init__(self, items, *, lossy=False):
        self.model = NumpyModel(items)
        self.weights = Weights(self.model, list(self.model.items), lossy=lossy)

    @property
    def values(self):
        return np.concatenate([item.values.reshape(-1) for item in self.model.items.values()])

    @property
    def anchors(self):
        agreed = map(self.weights.anchors.agreed, self.model.items.values())
        return np.concatenate([each.reshape(-1) for each in agreed])

    def train(self, seed):
        """Returns the change."""
        rng, before = np.random.default_rng(seed), self.values
        for item in self.model.items.values():
            item.values += rng.normal(size=item.shape).astype(item.dtype)
        return self.values - before

    def offer(self, turn, *, trains_on=False, is_idle=False):
        change = self.weights.perform(a.Capture(turn, trains_on, is_idle))
        self.weights.perform(a.Subtract(change))
        return change

    def apply(self, mean, outer=None):
        self.weights.perform(a.OuterStep(mean, 0.0, outer, writes_model=True))


def average(changes, weights):
    """In place, as a window's rounds do."""
    for parts in zip(*changes, strict=True):
        mean = np.average([part.values for part in parts], axis=0, weights=weights)
        for part in parts:
            part.values[:] = mean
