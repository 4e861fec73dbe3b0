"""A numpy model from whose weights one can read how often each sample was counted.

Training on a sample draws a number t, and adds 1, t and t squared to that sample's three weights.
Averaging and the outer step scale all three alike, so a x c equals b x b only if one t went in.
"""

from dataclasses import dataclass

import numpy as np

from flodl_py._localsgd.lazy_array import whole
from flodl_py._localsgd.model_tensor import ModelTensor
from flodl_py._localsgd.spec import Description
from flodl_py._reduce.wires import LOSSY

WEIGHTS = ("tally", "dense", "thawed")


@dataclass(eq=False)
class NumpyTensor(ModelTensor):
    values: np.ndarray
    is_trainable: bool = False

    def read(self):
        return self.values

    def overwrite(self, values):
        self.values[...] = whole(values)


def _views(fragment):
    for item, rows, start in fragment.pieces:
        values = item.values[rows or ...]
        yield values, slice(start, start + values.size)


class NumpyModel:
    written = absent = ()
    zeros = staticmethod(np.zeros)
    keep = staticmethod(np.asarray)

    def __init__(self, items):
        self.items = {item.name: item for item in items}

    @property
    def trainable(self):
        return frozenset(name for name, item in self.items.items() if item.is_trainable)

    def read(self, fragment, out):
        out.fill(0)
        for values, span in _views(fragment):
            out[span] = values.reshape(-1)

    def read_sparse(self, fragment, old):
        self.read(fragment, live := np.empty_like(old))
        if not np.isfinite(live).all():
            return live
        return LOSSY["sparse"].decode(LOSSY["sparse"].encode(live - old), len(old))

    def write(self, fragment, flat):
        for values, span in _views(fragment):
            values[...] = flat[span].reshape(values.shape)

    def rebase(self, fragment, old, new):
        self.read(fragment, live := np.empty_like(old))
        self.write(fragment, live - old + new)


class TallyModel(NumpyModel):
    def __init__(self, rows, *, has_counter, start):
        """Ranks differ in `start`, as they do in their seeds."""
        self.tally = np.zeros((rows, 3))
        self.dense = np.full(12, start, np.float32)  # more than a sparse window sends
        self.thawed = np.full(2, start, np.float32)  # in the second epoch
        self.counter = np.zeros(1, np.int64)  # a buffer, which takes a second round
        names = [*WEIGHTS, *["counter"] * has_counter]
        super().__init__(map(self._describe, names))
        self.gradients = {name: np.zeros_like(getattr(self, name)) for name in WEIGHTS}
        self.descriptions = {n: Description(t.dtype.name, t.shape) for n, t in self.items.items()}

    def _describe(self, name):
        values = getattr(self, name)
        is_trainable = name in ("tally", "dense")
        return NumpyTensor(name, values.dtype, values.shape, name in WEIGHTS, values, is_trainable)

    def backward(self, name, rows, t, factor):
        """Of a loss that is the mean over the `rows`."""
        if name == "tally":
            u = 1 + t / 1024  # all of one size, or a rank with later ones would seem wrong
            self.gradients[name][rows] += np.array([1.0, u, u * u]) * (factor / len(rows))
        elif self.items[name].is_trainable:
            self.gradients[name] += factor * (7 + t % 7 + 0 * self.dense[0])  # NaN spreads

    def zero_gradients(self):
        for gradient in self.gradients.values():
            gradient.fill(0)

    @property
    def has_finite_gradients(self):
        return all(np.isfinite(gradient).all() for gradient in self.gradients.values())

    def to_bytes(self):
        return b"".join(item.values.tobytes() for item in self.items.values())


def is_counted(tally):
    return tally.reshape(-1, 3)[:, 0] > 1e-9


def assert_counted_once(tally, ledger, left_out, *, whole_epochs):
    """The weights hold every sample that the ledger calls committed, once, and no other.

    They may lack the rows `left_out` by the script.
    """
    a, b, c = tally.reshape(-1, 3).T
    committed = np.arange(len(a)) < (ledger.epoch + 1) * ledger.size
    for queue in (ledger.pool, *(worker.queue for worker in ledger.workers.values())):
        for start, stop in queue:
            committed[ledger.epoch * ledger.size :][start:stop] = False
    counted, start = is_counted(tally), 0 if whole_epochs else ledger.epoch * ledger.size
    committed[left_out] &= counted[left_out]
    assert np.array_equal(counted[start:], committed[start:]), "the weights and the ledger disagree"
    assert (abs(a * c - b * b) <= 1e-10 * b * b)[counted].all(), "a sample was counted twice"
