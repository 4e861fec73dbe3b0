"""This rank's copy of the shared weights, and the model's change since they were last agreed.

The anchor of a tensor is its agreed value, flat, in f32 or wider. A frozen weight has none: its
value in the model is the agreed one.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import xxhash

from flodl_py._localsgd.outer_step import Outer, step
from flodl_py._reduce.dtypes import U8, Array
from flodl_py._training.tensor_index import Item, TensorIndex
from flodl_py.worker._staging import Staging
from flodl_py.worker._values import are_finite, overwrite, to_host

MODEL, ANCHOR, MOMENTUM = "model/", "anchor/", "momentum/"  # prefixes of the state's arrays


@dataclass
class Capture:
    """What this rank offers to a window. The round's result replaces the arrays' values."""

    means: dict[str, Array]  # a weight's change, or a float buffer's value
    maxima: dict[str, Array]  # an integer or boolean buffer's value
    wanted: frozenset[str]  # what this rank would have the windows send
    moved: float  # the square of the length of the weights' change
    sent: dict[str, Array] | None  # the model's values, if it trains on meanwhile

    def floats(self) -> list[Array]:
        return [_as_real(array) for array in self.means.values()]


def _as_real(flat: Array) -> Array:
    return flat.view(flat.real.dtype)


def _square(arrays: Iterable[Array]) -> float:
    # Not `dot`, whose BLAS threads would go on spinning on the cores that train.
    return sum(float(np.einsum("i,i", real, real)) for real in map(_as_real, arrays))


def _same_bits(one: Array, other: Array) -> bool:
    return np.array_equal(one.reshape(-1).view(U8), other.reshape(-1).view(U8))


class Replica:
    def __init__(self, inventory: TensorIndex, shared: Collection[str], *, lossy: bool) -> None:
        self.digest = 0
        self.writes = 0  # of a window's result to the model
        self._items = inventory.items
        self._lossy = lossy
        self._staging = Staging()
        self._anchors: dict[str, Array] = {}
        self._momentum: dict[str, Array] = {}
        self._outbound: dict[str, Array] = {}
        self._shared: list[Item] = []
        self._frozen: list[Item] = []
        self.share(shared)

    def share(self, names: Collection[str]) -> None:
        """From now on the windows send these tensors."""
        names = set(names)
        self._shared = [item for name, item in self._items.items() if name in names]
        for name, item in self._items.items():
            if name not in names:
                self._momentum.pop(name, None)
                self._outbound.pop(name, None)
            if name in names or not item.is_weight or item.is_trainable:
                if name not in self._anchors or name not in names:
                    self._anchors[name] = self._agreed(item).astype(item.wide).reshape(-1)
            else:
                self._anchors.pop(name, None)
        self._frozen = [item for name, item in self._items.items() if name not in self._anchors]
        self._hash()

    def watch_for_thaws(self) -> None:
        """Call before a weight that was frozen can change."""
        if any(item.is_trainable for item in self._frozen):
            self.share([item.name for item in self._shared])

    def anchor_of(self, name: str) -> Array:
        return self._anchors[name]

    def is_finite(self) -> bool:
        return are_finite(item.tensor for item in self._shared if item.is_averaged)

    @np.errstate(all="ignore")
    def capture(self, *, trains_on: bool) -> Capture:
        items = [self._items[name] for name in self._anchors]
        live = dict(zip(self._anchors, self._fetch(items), strict=True))
        means: dict[str, Array] = {}
        maxima: dict[str, Array] = {}
        wanted = set()
        for item in self._shared:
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
        moved = _square(means[item.name] for item in self._shared if item.is_weight)
        sent = {item.name: live[item.name].copy() for item in self._shared} if trains_on else None
        return Capture(means, maxima, frozenset(wanted), moved, sent)

    def has_changed(self) -> bool:
        items = [self._items[name] for name in self._anchors]
        return any(map(self._differs, items, self._fetch(items)))

    @np.errstate(all="ignore")
    def divergence(self, result: Capture, mean_moved: float) -> float:
        """The ranks' root-mean-square distance from their mean, over the length of the weights."""
        names = [item.name for item in self._shared if item.is_weight]
        spread = mean_moved - _square(result.means[name] for name in names)
        ratio = max(spread, 0.0) / (_square(self._anchors[name] for name in names) or math.inf)
        return math.sqrt(ratio) if math.isfinite(ratio) else 0.0

    @np.errstate(all="ignore")
    def advance(self, result: Capture, outer: Outer) -> None:
        """Move the anchors by a committed window that had any mass."""
        for item in self._shared:
            name, anchor = item.name, self._anchors[item.name]
            if not item.is_weight:
                values = (result.means if item.is_averaged else result.maxima)[name]
                anchor[:] = values.astype(item.dtype)
            elif outer is None:
                anchor += result.means[name]
            else:
                if name not in self._momentum:
                    self._momentum[name] = np.zeros_like(anchor)
                step(outer, *map(_as_real, (anchor, self._momentum[name], result.means[name])))
        self._hash()

    @np.errstate(all="ignore")
    def restore(self, sent: Mapping[str, Array] | None = None, *, everything: bool = False) -> None:
        """Give the model the anchors, plus what it has learned since its values were `sent`."""
        items = [self._items[name] for name in self._anchors] if everything else self._shared
        tensors = [item.tensor for item in items]
        for item, live in zip(items, self._staging.arrays(tensors, fetch=bool(sent)), strict=True):
            agreed = self._agreed(item)
            if not sent:
                live[...] = agreed
            elif item.is_weight:
                live[...] = agreed + np.subtract(live, sent[item.name], dtype=item.wide)
            else:  # adding a buffer's change could make a variance negative
                np.copyto(live, agreed, where=live == sent[item.name])
        self._staging.write_back(tensors)
        self.writes += 1

    def arrays(self) -> dict[str, Array]:
        """The agreed state. It may share memory with the replica and the model."""
        arrays = {MODEL + name: self._agreed(item) for name, item in self._items.items()}
        for item in self._shared:
            if item.is_weight and item.wide != item.dtype:
                arrays[ANCHOR + item.name] = self._anchors[item.name]
        return arrays | {MOMENTUM + name: values for name, values in self._momentum.items()}

    def adopt(self, arrays: Mapping[str, Array], shared: Collection[str]) -> None:
        """Take what `arrays` returned on another rank, and drop all work since the last window."""
        for name, item in self._items.items():
            overwrite(item.tensor, arrays[MODEL + name])
        self._anchors = {n: arrays[ANCHOR + n] for n in self._items if ANCHOR + n in arrays}
        self._momentum = {n: arrays[MOMENTUM + n] for n in self._items if MOMENTUM + n in arrays}
        self.share(shared)

    def _fetch(self, items: list[Item]) -> list[Array]:
        return self._staging.arrays([item.tensor for item in items], fetch=True)

    def _agreed(self, item: Item) -> Array:
        if item.name not in self._anchors:
            return to_host(item.tensor)
        return self._anchors[item.name].astype(item.dtype, copy=False).reshape(item.shape)

    def _differs(self, item: Item, live: Array) -> bool:
        return not _same_bits(np.ascontiguousarray(live), self._agreed(item))

    def _buffer(self, item: Item) -> Array:
        if item.name not in self._outbound:
            dtype = item.wide
            if self._lossy and item.is_averaged and not item.is_weight:
                dtype = np.promote_types(dtype, np.float64)  # which no wire narrows
            self._outbound[item.name] = np.empty(math.prod(item.shape), dtype)
        return self._outbound[item.name]

    def _hash(self) -> None:
        digest = xxhash.xxh3_64()
        for item in self._shared:
            digest.update(self._anchors[item.name].view(U8).data)
        self.digest = digest.intdigest()
