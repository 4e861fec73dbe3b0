"""This rank's copy of the shared weights, and the model's change since they were last agreed.

The anchor of a tensor is its agreed value, flat, in f32 or wider. A frozen weight has none: its
value in the model is the agreed one. The machine's driver owns this, and the machine does not.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import buffers
from flodl_py._localsgd.lazy_array import whole
from flodl_py._localsgd.model_tensor import Model, ModelTensor
from flodl_py._localsgd.outer_step import Outer, Rescaled, step
from flodl_py._localsgd.pseudo_gradient import PseudoGradient, Selection, Spread, as_real
from flodl_py._localsgd.snapshot import ANCHOR, MODEL, MOMENTUM
from flodl_py._reduce.dtypes import F32, U8, Array, DType
from flodl_py._reduce.wires import GROUP

_WHOLE_BYTES, _F32_BYTES = 8, 4  # of a value on a lossy wire, and on that one


def _square(arrays: Iterable[Array], dtype: DType | None = None) -> float:
    # Not `dot`, whose BLAS threads would go on spinning on the cores that train.
    return sum(float(np.einsum("i,i", real, real, dtype=dtype)) for real in map(as_real, arrays))


def _same_bits(one: Array, other: Array) -> bool:
    return np.array_equal(one.reshape(-1).view(U8), other.reshape(-1).view(U8))


class Weights:
    def __init__(self, model: Model, shared: Collection[str], *, lossy: bool) -> None:
        self.digest = 0
        self.writes = 0  # of a window's result to the model
        self.anchors: dict[str, Array] = {}
        self.shared: list[ModelTensor] = []
        self._infinite: set[str] = set()  # on purpose, since an anchor has it
        self._model = model
        self._items = model.items
        self._lossy = lossy
        self._momentum: dict[str, Array] = {}
        self._outbound: dict[str, Array] = {}
        self._frozen: list[ModelTensor] = []
        self._thawed: set[str] = set()  # and not yet shared
        self._written: frozenset[str] = frozenset()
        self._share(shared, ())

    @np.errstate(all="ignore")
    def perform(self, action: a.WeightsAction[Any]) -> object:
        match action:
            case a.Capture(trains_on):
                return self._capture(trains_on=trains_on)
            case a.ReadDigest():
                return self.digest
            case a.OuterStep(mean, mean_moved, outer, writes_model, retains):
                spread = self._spread(mean, mean_moved)
                if retains and mean.sent:
                    self._retain(mean.sent, mean, retains)
                self._advance(mean, outer.at(spread.gain) if isinstance(outer, Rescaled) else outer)
                if writes_model:
                    self._restore(self.shared, mean.sent)
                return spread
            case a.Share(names, written):
                self._share(names, written)
            case a.AmendWeights(arrays, shared):
                self._amend(arrays, shared)
            case a.AdoptWeights(arrays, shared):
                self._adopt({name: whole(each) for name, each in arrays.items()}, shared)
        return None

    @property
    def must_be_finite(self) -> list[str]:
        trained = (x for x in self.shared if x.is_weight or buffers.is_running_statistic(x.name))
        return [item.name for item in trained if item.name not in self._infinite]

    def watch_for_thaws(self) -> bool:
        """Call before a weight that was frozen can change. Returns whether one has just thawed."""
        if thawed := [item.name for item in self._frozen if item.is_trainable]:
            self._thawed.update(thawed)
            self._share([item.name for item in self.shared], self._written)
        return bool(thawed)

    def has_changed(self) -> bool:
        items = [item for item in self._anchored() if item.is_present]
        return any(map(self._differs, items, self._model.stage(items, fetch=True)))

    def drop_work(self) -> None:
        self._restore(self._anchored(), None)

    def arrays(self) -> dict[str, Array]:
        """The agreed state. It may share memory with the anchors and the model."""
        arrays = {MODEL + name: self._agreed(item) for name, item in self._items.items()}
        for item in self.shared:
            if item.is_weight and item.wide != item.dtype:
                arrays[ANCHOR + item.name] = self.anchors[item.name]
        return arrays | {MOMENTUM + name: values for name, values in self._momentum.items()}

    def _share(self, names: Collection[str], written: Collection[str]) -> None:
        """From now on the windows send these tensors."""
        names = set(names)
        self._thawed -= names
        self._written, self._outbound = frozenset(written), {}
        self.shared = [item for name, item in self._items.items() if name in names]
        self._momentum = {name: each for name, each in self._momentum.items() if name in names}
        anchors = {}
        for name, item in self._items.items():
            if name in names and name in self.anchors:
                anchors[name] = self.anchors[name]
            elif name in names or not item.is_weight or item.is_trainable:
                anchors[name] = self._agreed(item).astype(item.wide).reshape(-1)
        self.anchors = anchors
        self._frozen = [item for name, item in self._items.items() if name not in anchors]
        self._note_infinities(item.name for item in self.shared)
        self._hash()

    def _amend(self, arrays: Mapping[str, Array], shared: Collection[str]) -> None:
        for name, values in arrays.items():
            self._items[name].overwrite(values)
            self.anchors.pop(name, None)
            self._momentum.pop(name, None)
        self._thawed &= self._items.keys()
        self._share(shared, self._written)

    def _capture(self, *, trains_on: bool) -> PseudoGradient:
        items = self._anchored()
        live = dict(zip(self.anchors, self._model.stage(items, fetch=True), strict=True))
        live |= {item.name: self._agreed(item) for item in items if not item.is_present}
        weights = [item for item in self.shared if item.is_weight]
        held = {item.name: item for item in self.shared if not item.is_weight}
        values = {name: live[name].astype(item.wide).reshape(-1) for name, item in held.items()}
        odd = [n for n, x in held.items() if buffers.is_replaced(x, self.anchors[n], values[n])]
        odd += buffers.queues(held, [n for n in held if not _same_bits(values[n], self.anchors[n])])
        replaced = {name: values[name] for name in buffers.with_their_modules(odd, held)}
        means: dict[str, Array] = {}
        whole = sum(math.prod(item.shape) for item in weights if item.name in self._written)
        size = sum(math.prod(item.shape) for item in weights)
        needs_f32 = _WHOLE_BYTES * whole + (size - whole) > _F32_BYTES * size
        for item in self.shared:
            if item.is_averaged:
                name, out = item.name, self._buffer(item, narrows=self._lossy and not needs_f32)
                # From what the model was given, so that what its dtype cannot hold is not undone.
                self._subtract(item, live[name], self._agreed(item), out.reshape(item.shape))
                means[name] = out
                if name in replaced:
                    out.fill(0)
        wanted = {name for name in self._thawed if self._items[name].is_trainable} | held.keys()
        wanted |= {item.name for item in weights if item.is_trainable or means[item.name].any()}
        others = (item for item in items if item.name not in means and item.name not in held)
        wanted |= {item.name for item in others if self._differs(item, live[item.name])}
        return PseudoGradient(
            [as_real(self._outbound[name]) for name in means],
            means,
            {name: values[name].copy() for name in held if name not in means},
            {name: self.anchors[name] for name in held},
            replaced,
            Selection(frozenset(wanted), frozenset(wanted.intersection(self._model.written))),
            _square(means[item.name] for item in weights if item.name not in self._written),
            {item.name: live[item.name].copy() for item in self.shared} if trains_on else None,
            needs_f32,
        )

    def _subtract(self, item: ModelTensor, new: Array, old: Array, out: Array) -> Array:
        np.subtract(new, old, out=out, dtype=out.dtype)
        if item.name in self._infinite:
            out[~np.isfinite(old)] = 0
        return out

    def _note_infinities(self, names: Iterable[str]) -> None:
        for name in names:
            self._infinite.discard(name)
            if not np.isfinite(self.anchors[name]).all():
                self._infinite.add(name)

    def _spread(self, mean: PseudoGradient, mean_moved: float) -> Spread:
        names = [x.name for x in self.shared if x.is_weight and x.name not in self._written]
        # Wide, since the order of the sum differs between CPUs, and the outer step depends on it.
        agreed = _square((mean.means[name] for name in names), np.dtype(np.float64))
        size = _square(self.anchors[name] for name in names) or math.inf
        ratios = math.sqrt(max(mean_moved - agreed, 0.0) / size), mean_moved / (agreed or math.inf)
        return Spread(*(ratio if math.isfinite(ratio) else 0.0 for ratio in ratios))

    def _retain(self, sent: dict[str, Array], mean: PseudoGradient, part: float) -> None:
        """The steps since `sent` have undone some of its distance, which must not go twice."""
        for item in self.shared:
            if item.is_weight and item.name not in self._written:
                name = item.name
                middle = (self.anchors[name] + mean.means[name]).reshape(item.shape)
                sent[name] = middle * part + np.multiply(sent[name], 1 - part, dtype=item.wide)

    def _advance(self, mean: PseudoGradient, outer: Outer) -> None:
        for item in self.shared:
            name, anchor = item.name, self.anchors[item.name]
            if name in mean.copies:
                anchor[:] = mean.copies[name]
            elif name in mean.maxima:
                anchor[:] = mean.maxima[name]
            elif not item.is_weight:
                anchor[:] = (anchor + mean.means[name]).astype(item.dtype)
            elif outer is None or name in self._written:
                self._momentum.pop(name, None)  # it would be stale by the time it is wanted again
                anchor += mean.means[name]
            else:
                if name not in self._momentum:
                    self._momentum[name] = np.zeros_like(anchor)
                step(outer, *map(as_real, (anchor, self._momentum[name], mean.means[name])))
        self._note_infinities(mean.copies)
        self._hash()

    def _restore(self, items: list[ModelTensor], sent: Mapping[str, Array] | None) -> None:
        """Give the model the anchors, plus what it has learned since its values were `sent`."""
        for item, live in zip(items, self._model.stage(items, fetch=bool(sent)), strict=True):
            agreed = self._agreed(item)
            if not (sent and item.is_present):
                live[...] = agreed
            elif item.is_weight:
                since = np.empty(item.shape, item.wide)
                live[...] = agreed + self._subtract(item, live, sent[item.name], since)
            elif _same_bits(np.ascontiguousarray(live), sent[item.name]):
                live[...] = agreed  # else it keeps its own, since the sum could be no sound value
        self._model.write_back(items)
        self.writes += 1

    def _adopt(self, arrays: Mapping[str, Array], shared: Collection[str]) -> None:
        """Take what `arrays` returned on another rank, and drop all work since the last window."""
        for name, item in self._items.items():
            item.overwrite(arrays[MODEL + name])
        self.anchors = {n: arrays[ANCHOR + n] for n in self._items if ANCHOR + n in arrays}
        self._momentum = {n: arrays[MOMENTUM + n] for n in self._items if MOMENTUM + n in arrays}
        self._thawed &= self._items.keys()
        self._share(shared, self._written)

    def _anchored(self) -> list[ModelTensor]:
        return [self._items[name] for name in self.anchors]

    def _agreed(self, item: ModelTensor) -> Array:
        if item.name not in self.anchors:
            return item.read()
        return self.anchors[item.name].astype(item.dtype, copy=False).reshape(item.shape)

    def _differs(self, item: ModelTensor, live: Array) -> bool:
        return not _same_bits(np.ascontiguousarray(live), self._agreed(item))

    def _buffer(self, item: ModelTensor, *, narrows: bool) -> Array:
        size = math.prod(item.shape)
        if item.name not in self._outbound:
            dtype = item.wide
            if not item.is_weight or (narrows and item.name in self._written):
                dtype = np.promote_types(dtype, np.float64)  # which no wire narrows
            # A lossy wire scales each group as one, so no two tensors may share a group.
            padding = -size % GROUP if narrows and dtype in (F32, np.complex64) else 0
            self._outbound[item.name] = np.empty(size + padding, dtype)
        self._outbound[item.name][size:] = 0
        return self._outbound[item.name][:size]

    def _hash(self) -> None:
        digest = xxhash.xxh3_64()
        for item in self.shared:
            digest.update(self.anchors[item.name].view(U8).data)
        self.digest = digest.intdigest()
