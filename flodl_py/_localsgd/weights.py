"""This rank's copy of the shared weights, and the model's change since they were last agreed.

The machine's driver owns this, and the machine does not.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import xxhash

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.anchors import Anchors
from flodl_py._localsgd.buffers import BufferChange, is_running_statistic
from flodl_py._localsgd.flat_buffer import FlatBuffer, Role, fragment_count
from flodl_py._localsgd.lazy_array import Values
from flodl_py._localsgd.model_tensor import Fragment, Model, ModelTensor
from flodl_py._localsgd.outer_step import Outer, Rescaled, retain, step
from flodl_py._localsgd.pseudo_gradient import (
    FragmentChange,
    PseudoGradient,
    Selection,
    Spread,
    Squares,
    as_real,
)
from flodl_py._localsgd.snapshot import MODEL
from flodl_py._reduce.dtypes import F32, Array, DType

_WHOLE_BYTES, _F32_BYTES = 8, 4  # of a value on a lossy wire, and on that one
_SAMPLED = 4096  # values of a fragment, at least


def _square(arrays: Iterable[Array], dtype: DType | None = None) -> float:
    # Not `dot`, whose BLAS threads would go on spinning on the cores that train.
    return sum(float(np.einsum("i,i", real, real, dtype=dtype)) for real in map(as_real, arrays))


def _add_squares(squares: Squares, role: Role, anchor: Array, change: Array) -> None:
    if role == "trained":
        squares.trained += _square([change])
    else:
        squares.written += _square([change])
    stride = len(anchor) // _SAMPLED | 1
    anchor, change = (each[::stride].real.astype(np.float64) for each in (anchor, change))
    squares.values += stride * int(np.count_nonzero(anchor))  # so not the padding
    squares.anchors += stride * _square([anchor])
    squares.along += stride * float(np.einsum("i,i", anchor, change))


class Weights:
    def __init__(self, model: Model, shared: Collection[str], *, lossy: bool) -> None:
        self.anchors = Anchors(model, lossy=lossy)
        self._model = model
        self._items = model.items
        self._lossy = lossy
        self._thawed: set[str] = set()  # and not yet shared
        self._has_thawed = False  # and no window has shared that weight, or found it idle again
        self._frozen: list[ModelTensor] = []
        self._share(shared, ())

    @np.errstate(all="ignore")
    def perform(self, action: a.WeightsAction[Any]) -> object:
        match action:
            case a.Capture():
                return self._capture(action)
            case a.Subtract(change):
                return self._subtract(change)
            case a.PrepareStep(outer_step):
                self._prepare(outer_step)
            case a.ReadDigest():
                return self.anchors.digest
            case a.OuterStep():
                return self._step(action)
            case a.Share(names, written):
                self._share(names, written)
            case a.AmendWeights(arrays, shared):
                for name, values in arrays.items():
                    self._items[name].overwrite(values)
                self._share(shared, self._written, anew=arrays.keys())
            case a.AdoptWeights(arrays, shared, written):
                self._adopt(arrays, shared, written)
        return None

    @property
    def must_be_finite(self) -> list[str]:
        return [
            item.name
            for flat in self.anchors.flats("trained", "written", "statistics")
            for item in flat.items
            if not flat.has_infinities or np.isfinite(self.anchors.of(item.name)).all()
        ]

    def watch_for_thaws(self) -> bool:
        """Call before a frozen weight can change. Returns whether a thaw awaits its window."""
        if any(item.is_trainable for item in self._frozen):
            self._share(self._shared, self._written)
        return self._has_thawed

    def has_changed(self) -> bool:
        self._fill_stand_ins()
        return any(True for _ in self.anchors.changed())

    def drop_work(self) -> None:
        for flat in self.anchors.flats():
            for fragment in flat.fragments():
                self._model.write(fragment, flat.anchor[fragment.span])

    def _share(
        self, names: Collection[str], written: Collection[str], anew: Collection[str] = ()
    ) -> None:
        """From now on the windows send these tensors."""
        self._shared, self._written = frozenset(names).intersection(self._items), frozenset(written)
        thawed = {item.name for item in self._frozen if item.is_trainable}
        self._thawed = (self._thawed | thawed).intersection(self._items) - self._shared
        self._has_thawed = bool(self._thawed and (thawed or self._has_thawed))
        roles = {name: self._role(item) for name, item in self._items.items()}
        self.anchors.lay_out({name: role for name, role in roles.items() if role}, anew)
        self._frozen = [self._items[name] for name, role in roles.items() if not role]
        sent = [(name, role) for name, role in roles.items() if name in self._shared]
        self._layout = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(sent))
        self._buffers = frozenset(name for name in self._shared if not self._items[name].is_weight)
        self._idle: tuple[frozenset[str], frozenset[str]] | None = None

    def _role(self, item: ModelTensor) -> Role | None:
        if item.name not in self._shared:
            return "watched" if item.is_trainable or not item.is_weight else None
        if item.is_weight:
            return "written" if item.name in self._written else "trained"
        return "statistics" if is_running_statistic(item.name) else "buffers"

    def _capture(self, action: a.Capture) -> PseudoGradient:
        self._fill_stand_ins()
        turn, flats = action.turn, self.anchors.flats("trained", "written")
        size = sum(flat.size for flat in flats)
        whole = sum(flat.size for flat in flats if flat.role == "written")
        needs_f32 = _WHOLE_BYTES * whole + (size - whole) > _F32_BYTES * size
        count, is_sparse = fragment_count(size, turn.fragments), turn.is_sparse and not needs_f32
        changes = {
            index: [
                self._read(flat, fragment, action, is_sparse=is_sparse)
                for flat in flats
                if (fragment := flat.fragments(count)[index]).size
            ]
            for index in turn.among(count)
        }
        is_due = turn.has_statistics or self.anchors.flats("buffers")
        has_buffers = self._buffers and 0 in changes and is_due
        # The first round decides whose change is refused for NaN, so it must have values.
        filled = {index: each for index, each in changes.items() if each}
        return PseudoGradient(
            turn,
            filled or {min(changes): []},
            BufferChange(self._model, self.anchors) if has_buffers else None,
            self._wanted(compares=0 in changes),
            needs_f32,
            self._layout ^ count,  # in another cut, an index stands for other values
        )

    def _read(
        self, flat: FlatBuffer, fragment: Fragment, action: a.Capture, *, is_sparse: bool
    ) -> FragmentChange:
        keep = self._model.keep
        if is_sparse and (flat.role, flat.wide, flat.has_infinities) == ("trained", F32, False):
            old = flat.given(flat.anchor[fragment.span])
            values = (
                np.zeros_like(old) if action.is_idle else self._model.read_sparse(fragment, old)
            )
            return FragmentChange(flat, fragment, keep(values), keep(old + values), True)
        self._model.read(fragment, live := np.empty(fragment.size, flat.wide))
        kept = keep(live)
        return FragmentChange(flat, fragment, kept, kept if action.trains_on else None)

    def _subtract(self, gradient: PseudoGradient) -> Squares:
        squares = Squares()
        for change in gradient:
            flat, values = change.flat, change.values[:]
            anchor = flat.anchor[change.fragment.span]
            if not change.is_subtracted:
                # From what the model was given, so that what its dtype cannot hold is not undone.
                live, old = values, flat.given(anchor)
                if flat.role == "written" and self._lossy and not gradient.needs_f32:
                    values = np.subtract(live, old, dtype=np.promote_types(flat.wide, np.float64))
                else:  # unlike that dtype, the wire may round this
                    values = np.subtract(live, old, out=live if change.sent is None else None)
                if flat.has_infinities:
                    values[~np.isfinite(old)] = 0
                change.values, change.is_subtracted = self._model.keep(values), True
            _add_squares(squares, flat.role, anchor, values)
        return squares

    def _wanted(self, *, compares: bool) -> Selection:
        """If it `compares`, a tensor that is not shared is wanted once its values have changed."""
        trainable = self._model.trainable
        if not (self._idle and self._idle[0] is trainable):
            self._idle = trainable, self._shared - self._buffers - trainable
        unchanged = {name for name in self._idle[1] if not self.anchors.differs(self._items[name])}
        further = self._thawed & trainable
        if compares:
            further.update(item.name for item in self.anchors.changed("watched"))
        self._has_thawed = not self._thawed.isdisjoint(further)
        wanted = (self._shared - unchanged) | further if unchanged or further else self._shared
        return Selection(wanted, wanted.intersection(self._model.written))

    def _prepare(self, action: a.OuterStep) -> None:
        outer = _outer_for(action)
        for change in action.mean:
            anchor, velocity = self._advance(change, outer, action.retains, in_place=False)
            keep = self._model.keep
            change.advanced = keep(anchor), None if velocity is None else keep(velocity)

    def _step(self, action: a.OuterStep) -> Spread:
        mean, outer = action.mean, _outer_for(action)
        if not (mean.turn.is_partial or (outer and outer.momentum)):
            for flat in self.anchors.flats("trained"):
                flat.momentum = None  # it would be stale by the time it is wanted again
        for change in mean:
            flat, span = change.flat, change.fragment.span
            anchor, velocity = change.advanced or self._advance(change, outer, action.retains)
            flat.anchor[span] = anchor = anchor[:]
            if velocity is not None:
                if flat.momentum is None:
                    flat.momentum = self._model.zeros(flat.size, flat.wide)
                flat.momentum[span] = velocity[:]
            flat.rehash(span)
            if action.writes_model:
                self._write(change, anchor)
        if mean.buffers:
            mean.buffers.advance()
            if action.writes_model:
                mean.buffers.write(has_trained_on=action.has_trained_on)
        self._fill_stand_ins()
        assert mean.spread
        return mean.spread

    def _advance(
        self, change: FragmentChange, outer: Outer, retains: float, *, in_place: bool = True
    ) -> tuple[Array, Array | None]:
        flat, span, mean = change.flat, change.fragment.span, as_real(change.values[:])
        anchor, velocity = np.array(flat.anchor[span], copy=not in_place), None
        if flat.role != "trained":
            outer, retains = None, 0.0
        if flat.momentum is not None:
            velocity = np.array(flat.momentum[span], copy=not in_place)
        elif outer and outer.momentum:
            velocity = np.zeros_like(anchor)
        if retains and change.sent is not None:
            retain(as_real(sent := change.sent[:]), as_real(anchor), mean, retains)
            change.sent[:] = sent
        step(outer, as_real(anchor), None if velocity is None else as_real(velocity), mean)
        return anchor, velocity

    def _write(self, change: FragmentChange, anchor: Array) -> None:
        """Give the model the anchors, plus what it holds beyond the weights that were sent."""
        if change.sent is None:
            self._model.write(change.fragment, anchor)
            return
        old, new = change.sent[:], change.flat.given(anchor)
        if change.flat.has_infinities:
            old, new = (np.where(np.isfinite(anchor), each, 0) for each in (old, new))
        self._model.rebase(change.fragment, old, new)

    def _adopt(
        self, arrays: Mapping[str, Values], shared: Collection[str], written: Collection[str]
    ) -> None:
        """Take what `Anchors.arrays` gave on another rank, and drop all work of its own."""
        self._share(shared, written)
        self.anchors.load(arrays)
        for item in self._frozen:
            item.overwrite(arrays[MODEL + item.name])
        self.drop_work()

    def _fill_stand_ins(self) -> None:
        """No script trains them, so they hold the agreed values."""
        for item in self._model.absent:
            if item.name in self.anchors.places:
                item.overwrite(self.anchors.agreed(item))


def _outer_for(action: a.OuterStep) -> Outer:
    mean, outer = action.mean, action.outer
    trained = [change for change in mean if change.flat.role == "trained"]
    mean.spread = mean.spread or _spread(trained, action.mean_moved)
    return outer.at(mean.spread.gain) if isinstance(outer, Rescaled) else outer


def _spread(means: list[FragmentChange], mean_moved: float) -> Spread:
    # Wide, since the order of the sum differs between CPUs, and the outer step depends on it.
    agreed = _square((each.values[:] for each in means), np.dtype(np.float64))
    size = _square(each.flat.anchor[each.fragment.span] for each in means) or math.inf
    ratios = math.sqrt(max(mean_moved - agreed, 0.0) / size), mean_moved / (agreed or math.inf)
    return Spread(*(ratio if math.isfinite(ratio) else 0.0 for ratio in ratios))
