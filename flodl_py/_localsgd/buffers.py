"""A model's buffers in a window, and how one that can be blended is told from one that cannot.

A running mean is averaged, and a count or a flag takes the maximum. A blend of two masks or two
queues is neither, so such a buffer takes one rank's value, and so do the others of its module.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from flodl_py._localsgd.anchors import Anchors, survey
from flodl_py._localsgd.flat_buffer import FlatBuffer, same_bits
from flodl_py._localsgd.model_tensor import Model, ModelTensor
from flodl_py._reduce.dtypes import U8, Array


def is_running_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in ("running_mean", "running_var", "num_batches_tracked")


class BufferChange:
    """The rounds' results replace the values of `means`, `maxima` and `copies`."""

    def __init__(self, model: Model, anchors: Anchors) -> None:
        self.means: dict[FlatBuffer, Array] = {}  # the change of float buffers
        self.maxima: dict[FlatBuffer, Array] = {}  # the values of the others
        self.copies: dict[str, Array] = {}  # of those that some rank has replaced
        self._model = model
        self._anchors = anchors
        self._sent = {flat: self._read(flat) for flat in anchors.flats("statistics", "buffers")}
        self._replaced = self._find_replaced()
        for flat, values in self._sent.items():
            if not flat.items[0].is_averaged:
                self.maxima[flat] = values.copy()
                continue
            old, wide = (
                flat.anchor[:],
                np.promote_types(flat.wide, np.float64),
            )  # no wire narrows it
            self.means[flat] = np.subtract(values, old, dtype=wide)
            self.means[flat][~np.isfinite(old)] = 0
        for place in map(anchors.places.__getitem__, self._replaced):
            if place.flat in self.means:
                self.means[place.flat][place.span] = 0

    @property
    def replaced(self) -> bytes:
        """A bit for each shared buffer, if this rank has one that cannot be blended."""
        if not self._replaced:
            return b""
        return np.packbits([name in self._replaced for name in self._names()]).tobytes()

    def counts(self) -> Iterator[tuple[str, int]]:
        """By how much each buffer that holds one whole number has grown."""
        for flat in self._anchors.flats("buffers"):
            if flat.dtype == np.int64:
                grown = np.flatnonzero(self.maxima[flat] > flat.anchor[:])
                for item in flat.items_at(grown):
                    if item.size == 1 and item.name not in self.copies:
                        new = self.maxima[flat][self._anchors.places[item.name].start]
                        yield item.name, int(new) - int(self._anchors.of(item.name)[0])

    def withdraw_maxima(self) -> None:
        """This rank's window does not count, so neither does what its buffers counted."""
        for flat, values in self.maxima.items():
            values[:] = flat.anchor[:]

    def sources(self, replaced_by_rank: Mapping[int, bytes]) -> dict[str, int]:
        """For each buffer that was replaced, the first of these ranks to have done so."""
        found: dict[int, int] = {}
        for rank, bits in replaced_by_rank.items():
            for index in np.flatnonzero(np.unpackbits(np.frombuffer(bits, U8))):
                found.setdefault(int(index), rank)
        names = self._names() if found else []
        # A rank that has drifted may have more, and its window is not applied.
        return {names[index]: found[index] for index in sorted(found) if index < len(names)}

    def offer_copies(self, sources: Mapping[str, int], rank: int) -> list[Array]:
        """As bytes, so that a maximum with the other ranks' zeros carries them."""
        for name, source in sources.items():
            own = self._own(name)
            self.copies[name] = own.copy() if source == rank else np.zeros_like(own)
        return [values.view(U8) for values in self.copies.values()]

    def withdraw_copy(self, name: str) -> None:
        self.copies[name] = self._anchors.of(name).copy()

    def advance(self) -> None:
        """The anchors, by the rounds' results."""
        for flat, values in self.maxima.items():
            flat.anchor[:] = values
        for flat, mean in self.means.items():
            flat.anchor[:] = (flat.anchor[:] + mean).astype(flat.dtype)
        for name, values in self.copies.items():
            self._anchors.of(name)[:] = values
        for flat in self._sent:
            survey(flat)

    def write(self, *, has_trained_on: bool) -> None:
        """One that has changed since keeps its own value, since the sum could be no sound one."""
        for flat, sent in self._sent.items():
            values = flat.anchor[:]
            if has_trained_on and flat.size:
                live = self._read(flat)
                is_same = np.logical_and.reduceat(
                    np.append(same_bits(live, sent), True), flat.starts
                )
                values = np.where(is_same.repeat(np.diff([*flat.starts, flat.size])), values, live)
            for fragment in flat.fragments():
                self._model.write(fragment, values[fragment.span])

    def _read(self, flat: FlatBuffer) -> Array:
        values = np.empty(flat.size, flat.wide)
        for fragment in flat.fragments():
            self._model.read(fragment, values[fragment.span])
        return values

    def _own(self, name: str) -> Array:
        place = self._anchors.places[name]
        return self._sent[place.flat][place.span]

    def _names(self) -> list[str]:
        return [item.name for flat in self._sent for item in flat.items]

    def _find_replaced(self) -> set[str]:
        changed = [
            item
            for flat in self._anchors.flats("buffers")
            for item in flat.items_at(np.flatnonzero(~same_bits(self._sent[flat], flat.anchor[:])))
        ]
        odd = [
            x.name for x in changed if _is_replaced(x, self._anchors.of(x.name), self._own(x.name))
        ]
        modules = {_module(name) for name in odd + _queues(changed)}
        return {name for name in self._names() if _module(name) in modules} if modules else set()


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _is_replaced(item: ModelTensor, old: Array, new: Array) -> bool:
    """The values are flat, and as wide as an anchor."""
    if not item.is_averaged:
        return bool((new < old).any())
    if (is_kept := (new == old) | ((new != new) & (old != old))).all():
        return False
    if not np.isfinite(old).all():
        return True
    if np.isnan(new).any():  # which the round will reject
        return False
    is_discrete = (new == new.round()).all()
    is_in_part = is_kept.any()
    is_redrawn = old.any() and np.linalg.norm(new - old) > max(map(np.linalg.norm, (old, new)))
    return bool(np.isinf(new).any() or is_discrete or is_in_part or is_redrawn)


def _queues(changed: Collection[ModelTensor]) -> list[str]:
    """The pointers that have moved along with a float matrix of their module."""
    floats = {_module(item.name) for item in changed if item.is_averaged and len(item.shape) > 1}
    return [x.name for x in changed if not x.is_averaged and _module(x.name) in floats]
