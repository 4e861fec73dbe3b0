"""This rank's copy of the shared weights, and the model's change since they were last agreed.

The anchor of a tensor is its agreed value, flat, in f32 or wider. A frozen weight has none: its
value in the model is the agreed one. The machine's driver owns this, and the machine does not.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.outer_step import Outer, Rescaled, step
from flodl_py._localsgd.pseudo_gradient import PseudoGradient, Spread, as_real
from flodl_py._localsgd.snapshot import ANCHOR, MODEL, MOMENTUM
from flodl_py._reduce.dtypes import COMPLEX, F32, FLOATS, NARROW_FLOATS, U8, Array, DType


@dataclass
class ModelTensor(ABC):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    is_weight: bool  # a parameter that can have a gradient; the others are treated as buffers

    @property
    def wide(self) -> DType:
        return F32 if self.dtype in NARROW_FLOATS else self.dtype

    @property
    def is_averaged(self) -> bool:
        return self.dtype in FLOATS or self.dtype in COMPLEX

    @property
    @abstractmethod
    def is_trainable(self) -> bool: ...

    @abstractmethod
    def read(self) -> Array:
        """In C order. It may be the tensor's own memory."""

    @abstractmethod
    def overwrite(self, values: Array) -> None: ...


class Model(Protocol):
    @property
    def items(self) -> Mapping[str, ModelTensor]: ...

    def stage(self, items: Sequence[Any], *, fetch: bool) -> list[Array]:
        """These of its items in host memory, until the next call. With their values if `fetch`."""

    def write_back(self, items: Sequence[Any]) -> None:
        """After their staged arrays were written."""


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
        self._model = model
        self._items = model.items
        self._lossy = lossy
        self._momentum: dict[str, Array] = {}
        self._outbound: dict[str, Array] = {}
        self._frozen: list[ModelTensor] = []
        self._thawed: set[str] = set()  # and not yet shared
        self._share(shared)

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
            case a.Share(names):
                self._share(names)
            case a.ReadWeights():
                return self.arrays()
            case a.AdoptWeights(arrays, shared):
                self._adopt(arrays, shared)
        return None

    def watch_for_thaws(self) -> bool:
        """Call before a weight that was frozen can change. Returns whether one has just thawed."""
        if thawed := [item.name for item in self._frozen if item.is_trainable]:
            self._thawed.update(thawed)
            self._share([item.name for item in self.shared])
        return bool(thawed)

    def has_changed(self) -> bool:
        items = self._anchored()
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

    def _share(self, names: Collection[str]) -> None:
        """From now on the windows send these tensors."""
        names = set(names)
        self._thawed -= names
        self.shared = [item for name, item in self._items.items() if name in names]
        for name, item in self._items.items():
            if name not in names:
                self._momentum.pop(name, None)
                self._outbound.pop(name, None)
            if name in names or not item.is_weight or item.is_trainable:
                if name not in self.anchors or name not in names:
                    self.anchors[name] = self._agreed(item).astype(item.wide).reshape(-1)
            else:
                self.anchors.pop(name, None)
        self._frozen = [item for name, item in self._items.items() if name not in self.anchors]
        self._hash()

    def _capture(self, *, trains_on: bool) -> PseudoGradient:
        items = self._anchored()
        live = dict(zip(self.anchors, self._model.stage(items, fetch=True), strict=True))
        means: dict[str, Array] = {}
        maxima: dict[str, Array] = {}
        wanted = {name for name in self._thawed if self._items[name].is_trainable}
        for item in self.shared:
            name, values = item.name, live[item.name]
            out = self._buffer(item)
            if item.is_weight:
                # From what the model was given, so that what its dtype cannot hold is not undone.
                np.subtract(
                    values, self._agreed(item), out=out.reshape(item.shape), dtype=out.dtype
                )
            else:
                out.reshape(item.shape)[...] = values
            (means if item.is_averaged else maxima)[name] = out
            if not item.is_weight or item.is_trainable or out.any():
                wanted.add(name)
        for item in items:
            if item.name not in self._outbound and self._differs(item, live[item.name]):
                wanted.add(item.name)
        moved = _square(means[item.name] for item in self.shared if item.is_weight)
        sent = {item.name: live[item.name].copy() for item in self.shared} if trains_on else None
        agreed = {name: self.anchors[name] for name in maxima}
        return PseudoGradient(means, maxima, agreed, frozenset(wanted), moved, sent)

    def _spread(self, mean: PseudoGradient, mean_moved: float) -> Spread:
        names = [item.name for item in self.shared if item.is_weight]
        # Wide, since the order of the sum differs between CPUs, and the outer step depends on it.
        agreed = _square((mean.means[name] for name in names), np.dtype(np.float64))
        size = _square(self.anchors[name] for name in names) or math.inf
        ratios = math.sqrt(max(mean_moved - agreed, 0.0) / size), mean_moved / (agreed or math.inf)
        return Spread(*(ratio if math.isfinite(ratio) else 0.0 for ratio in ratios))

    def _retain(self, sent: dict[str, Array], mean: PseudoGradient, part: float) -> None:
        """The steps since `sent` have undone some of its distance, which must not go twice."""
        for item in self.shared:
            if item.is_weight:
                name = item.name
                middle = (self.anchors[name] + mean.means[name]).reshape(item.shape)
                sent[name] = middle * part + np.multiply(sent[name], 1 - part, dtype=item.wide)

    def _advance(self, mean: PseudoGradient, outer: Outer) -> None:
        for item in self.shared:
            name, anchor = item.name, self.anchors[item.name]
            if not item.is_weight:
                values = (mean.means if item.is_averaged else mean.maxima)[name]
                anchor[:] = values.astype(item.dtype)
            elif outer is None:
                self._momentum.pop(name, None)  # it would be stale by the time it is wanted again
                anchor += mean.means[name]
            else:
                if name not in self._momentum:
                    self._momentum[name] = np.zeros_like(anchor)
                step(outer, *map(as_real, (anchor, self._momentum[name], mean.means[name])))
        self._hash()

    def _restore(self, items: list[ModelTensor], sent: Mapping[str, Array] | None) -> None:
        """Give the model the anchors, plus what it has learned since its values were `sent`."""
        for item, live in zip(items, self._model.stage(items, fetch=bool(sent)), strict=True):
            agreed = self._agreed(item)
            if not sent:
                live[...] = agreed
            elif item.is_weight:
                live[...] = agreed + np.subtract(live, sent[item.name], dtype=item.wide)
            else:  # adding a buffer's change could make a variance negative
                np.copyto(live, agreed, where=live == sent[item.name])
        self._model.write_back(items)
        self.writes += 1

    def _adopt(self, arrays: Mapping[str, Array], shared: Collection[str]) -> None:
        """Take what `arrays` returned on another rank, and drop all work since the last window."""
        for name, item in self._items.items():
            item.overwrite(arrays[MODEL + name])
        self.anchors = {n: arrays[ANCHOR + n] for n in self._items if ANCHOR + n in arrays}
        self._momentum = {n: arrays[MOMENTUM + n] for n in self._items if MOMENTUM + n in arrays}
        self._share(shared)

    def _anchored(self) -> list[ModelTensor]:
        return [self._items[name] for name in self.anchors]

    def _agreed(self, item: ModelTensor) -> Array:
        if item.name not in self.anchors:
            return item.read()
        return self.anchors[item.name].astype(item.dtype, copy=False).reshape(item.shape)

    def _differs(self, item: ModelTensor, live: Array) -> bool:
        return not _same_bits(np.ascontiguousarray(live), self._agreed(item))

    def _buffer(self, item: ModelTensor) -> Array:
        if item.name not in self._outbound:
            dtype = item.wide
            if self._lossy and item.is_averaged and not item.is_weight:
                dtype = np.promote_types(dtype, np.float64)  # which no wire narrows
            self._outbound[item.name] = np.empty(math.prod(item.shape), dtype)
        return self._outbound[item.name]

    def _hash(self) -> None:
        digest = xxhash.xxh3_64()
        for item in self.shared:
            digest.update(self.anchors[item.name].view(U8).data)
        self.digest = digest.intdigest()
