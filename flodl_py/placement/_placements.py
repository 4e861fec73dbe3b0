"""The seven placements, and the geometry that each must satisfy."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import SupportsIndex, TypeAlias

from flodl_py.placement._errors import PlacementError

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the whole tensor."""


@dataclass(frozen=True)
class Local:
    """This rank holds the whole tensor, whatever the others do."""


@dataclass(frozen=True)
class Omit:
    """This rank does not read the tensor."""


@dataclass(frozen=True)
class OnRank:
    """Only `rank` holds the tensor, whole."""

    rank: int


@dataclass(frozen=True)
class Shard:
    """Piece number `index` of `parts` equal, contiguous pieces along `axis`."""

    axis: int
    index: int
    parts: int


@dataclass(frozen=True)
class Range:
    """Positions `start` up to but not including `end` along `axis`."""

    axis: int
    start: int
    end: int


@dataclass(frozen=True, init=False)
class Indices:
    """Distinct positions along `axis`, in the order given."""

    axis: int
    indices: tuple[int, ...]

    def __init__(self, axis: int, indices: Iterable[SupportsIndex]) -> None:
        object.__setattr__(self, "axis", axis)
        object.__setattr__(self, "indices", _integers("indices", indices))


Selection: TypeAlias = Range | Indices
Cut: TypeAlias = Shard | Range | Indices
Placement: TypeAlias = Replicated | Local | Omit | OnRank | Cut


def natural(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise PlacementError(f"{what} must be an integer of 0 or more, not {value!r}")
    return int(value)


def as_shape(dimensions: Iterable[SupportsIndex]) -> Shape:
    return tuple(natural("a dimension", size) for size in _integers("a shape", dimensions))


def _integers(what: str, values: Iterable[SupportsIndex]) -> tuple[int, ...]:
    try:
        items = list(values)
        if not any(isinstance(item, bool) for item in items):  # a mask would pass as 0s and 1s
            return tuple(item.__index__() for item in items)
    except (TypeError, AttributeError):
        pass
    raise PlacementError(f"{what} must be a sequence of integers, not {values!r:.80}")


def check_placement(placement: Placement) -> None:
    """Refuse a placement that no tensor could satisfy."""
    match placement:
        case Replicated() | Local() | Omit():
            return
        case OnRank(rank):
            natural("the owner's rank", rank)
            return
        case Shard(_, index, parts):
            if natural("a shard's index", index) >= natural("a shard's parts", parts):
                raise PlacementError(f"there is no shard {index} of {parts}: indices start at 0")
        case Range(_, start, end):
            if natural("a range's start", start) >= natural("a range's end", end):
                raise PlacementError(f"range {start}:{end} is empty: the end is exclusive")
        case Indices(_, indices):
            if not indices:
                raise PlacementError("the list of indices is empty; use Omit() to read nothing")
            natural("an index", min(indices))
            if len(set(indices)) < len(indices):
                repeated, _ = Counter(indices).most_common(1)[0]
                raise PlacementError(f"index {repeated} is listed more than once")
        case _:
            raise PlacementError(f"expected a placement such as Replicated(), not {placement!r}")
    natural("the axis", placement.axis)


def axis_length(shape: Shape, axis: int) -> int:
    if natural("the axis", axis) >= len(shape):
        raise PlacementError(f"shape {shape} has no axis {axis}")
    return shape[axis]


def resolve_cut(cut: Cut, shape: Shape) -> Selection:
    """The positions that `cut` takes from a tensor of this shape."""
    check_placement(cut)
    length = axis_length(shape, cut.axis)
    where = f"axis {cut.axis} of shape {shape}"
    if isinstance(cut, Shard):
        width, remainder = divmod(length, int(cut.parts))
        if remainder or not width:
            raise PlacementError(
                f"{where} does not split into {cut.parts} equal shards; "
                "use ranges for unequal parts"
            )
        return Range(cut.axis, int(cut.index) * width, (int(cut.index) + 1) * width)
    if isinstance(cut, Range) and cut.end > length:
        raise PlacementError(f"range {cut.start}:{cut.end} runs past the end of {where}")
    if isinstance(cut, Indices) and max(cut.indices) >= length:
        raise PlacementError(f"index {max(cut.indices)} is past the end of {where}")
    return cut


def positions(selection: Selection) -> Sequence[int]:
    if isinstance(selection, Range):
        return range(selection.start, selection.end)
    return selection.indices


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
