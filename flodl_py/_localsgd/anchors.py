"""The agreed values of a model's tensors and their outer momentum, in flat buffers.

An anchor is in f32 or wider. A frozen weight has none: its value in the model is the agreed one.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

import numpy as np
import xxhash

from flodl_py._localsgd.flat_buffer import FlatBuffer, Place, Role, same_bits
from flodl_py._localsgd.lazy_array import PIECE_BYTES, LazyArray, Values, converted, flat_pieces
from flodl_py._localsgd.model_tensor import Model, ModelTensor, Vector
from flodl_py._localsgd.snapshot import ANCHOR, MODEL, MOMENTUM
from flodl_py._reduce.dtypes import F32, Array, DType


class Anchors:
    def __init__(self, model: Model, *, lossy: bool) -> None:
        self.places: dict[str, Place] = {}
        self._flats: dict[tuple[Role, DType], FlatBuffer] = {}
        self._model = model
        self._lossy = lossy

    @property
    def digest(self) -> int:
        digests = [flat.digest for flat in self._flats.values() if flat.role != "watched"]
        return xxhash.xxh3_64_intdigest(np.array(digests, np.uint64).data)

    def flats(self, *roles: Role) -> list[FlatBuffer]:
        return [flat for flat in self._flats.values() if not roles or flat.role in roles]

    def lay_out(self, roles: Mapping[str, Role], anew: Collection[str] = ()) -> None:
        """Tensors that had no anchor, and those in `anew`, take theirs from the model."""
        grouped: dict[tuple[Role, DType], list[ModelTensor]] = {}
        for name, role in roles.items():
            item = self._model.items[name]
            grouped.setdefault((role, item.dtype), []).append(item)
        before = {name: place for name, place in self.places.items() if name not in anew}
        flats = {}
        for key, items in grouped.items():
            flat = self._flats.get(key)
            is_same = flat and flat.items == items and all(x.name in before for x in items)
            flats[key] = flat if flat and is_same else self._make(key[0], items, before)
        self._flats = flats
        self.places = {
            item.name: Place(flat, item, start)
            for flat in flats.values()
            for item, start in zip(flat.items, flat.starts, strict=True)
        }

    def of(self, name: str) -> Array:
        place = self.places[name]
        return place.flat.anchor[place.span]

    def agreed(self, item: ModelTensor) -> Values:
        if (place := self.places.get(item.name)) is None:
            return item.read()
        return _values(place.flat.anchor, place, item.dtype, item.shape)

    def differs(self, item: ModelTensor) -> bool:
        anchor, start = self.places[item.name].flat.anchor, self.places[item.name].start
        for piece in flat_pieces(item.read()):
            agreed = anchor[start : (start := start + len(piece))].astype(item.dtype, copy=False)
            if not same_bits(piece, agreed).all():
                return True
        return False

    def changed(self, *roles: Role) -> Iterator[ModelTensor]:
        """The tensors whose values in the model are not the agreed ones."""
        for flat in self.flats(*roles):
            for fragment in flat.fragments():
                self._model.read(fragment, values := np.empty(fragment.size, flat.wide))
                is_same = same_bits(values, flat.given(flat.anchor[fragment.span]))
                # Where each run of differences begins, and where a tensor begins inside one.
                is_first = np.diff(is_same, prepend=True)
                is_first[[piece.start for piece in fragment.pieces] * (not is_same.all())] = True
                yield from flat.items_at(np.flatnonzero(is_first & ~is_same) + fragment.span.start)

    def arrays(self) -> dict[str, Values]:
        """The agreed state. It may share memory with the anchors and the model."""
        arrays = {MODEL + name: self.agreed(item) for name, item in self._model.items.items()}
        for name, place in self.places.items():
            flat, shape = place.flat, (place.item.size,)
            if flat.role in ("trained", "written") and flat.wide != flat.dtype:
                arrays[ANCHOR + name] = _values(flat.anchor, place, flat.wide, shape)
            if flat.momentum is not None:
                arrays[MOMENTUM + name] = _values(flat.momentum, place, flat.wide, shape)
        return arrays

    def load(self, arrays: Mapping[str, Values]) -> None:
        """What `arrays` returned on another rank, in place."""
        for flat in self._flats.values():
            names = [item.name for item in flat.items]
            if flat.role != "trained" or not any(MOMENTUM + name in arrays for name in names):
                flat.momentum = None
            elif flat.momentum is None:
                flat.momentum = self._model.zeros(flat.size, flat.wide)
            for name, item, start in zip(names, flat.items, flat.starts, strict=True):
                _fill(flat.anchor, start, arrays.get(ANCHOR + name, arrays[MODEL + name]))
                if flat.momentum is not None:
                    still = np.zeros(item.size, flat.wide)  # untouched pages cost no memory
                    _fill(flat.momentum, start, arrays.get(MOMENTUM + name, still))
            survey(flat)

    def _make(self, role: Role, items: list[ModelTensor], before: dict[str, Place]) -> FlatBuffer:
        is_weights = role in ("trained", "written")
        is_rounded = self._lossy and role == "trained" and items[0].wide in (F32, np.complex64)
        flat = FlatBuffer(role, items, pads=is_rounded)
        zeros = self._model.zeros if is_weights or role == "watched" else np.zeros
        flat.anchor = zeros(flat.size, flat.wide)
        for fragment in flat.fragments():
            self._model.read(fragment, values := flat.anchor[fragment.span])
            flat.anchor[fragment.span] = values
        for item, start in zip(items, flat.starts, strict=True):
            if (old := before.get(item.name)) and old.item is item:
                # A rank that has frozen it holds no further digits, so none may.
                dtype = flat.wide if is_weights else item.dtype
                _fill(flat.anchor, start, _values(old.flat.anchor, old, dtype, item.shape))
                if role == "trained" and old.flat.momentum is not None:
                    if flat.momentum is None:
                        flat.momentum = zeros(flat.size, flat.wide)
                    _fill(flat.momentum, start, _values(old.flat.momentum, old, dtype, item.shape))
        survey(flat)
        return flat


def survey(flat: FlatBuffer) -> None:
    """After its anchors were replaced."""
    spans = [fragment.span for fragment in flat.fragments()]
    flat.has_infinities = not all(np.isfinite(flat.anchor[span]).all() for span in spans)
    flat.rehash(slice(0, flat.size))


def _values(vector: Vector, place: Place, dtype: DType, shape: tuple[int, ...]) -> Values:
    if isinstance(vector, np.ndarray) and vector.dtype == dtype:
        return vector[place.span].reshape(shape)
    pieces = partial(_pieces, vector, place.span, PIECE_BYTES // place.flat.wide.itemsize)
    return converted(LazyArray(place.flat.wide, shape, pieces), dtype, shape)


def _pieces(vector: Vector, span: slice, count: int) -> Iterator[Array]:
    for start in range(span.start, span.stop, count):
        yield vector[start : min(start + count, span.stop)]


def _fill(vector: Vector, start: int, values: Values) -> None:
    for piece in flat_pieces(values):
        vector[start : (start := start + len(piece))] = piece
