"""A model's view of a split tensor, and its translation to stored, possibly packed, positions."""

from collections.abc import Iterable
from dataclasses import dataclass

from flodl_py.placement._errors import PlacementError
from flodl_py.placement._placements import (
    Cut,
    Indices,
    Omit,
    OnRank,
    Placement,
    Range,
    Selection,
    Shape,
    Shard,
    as_shape,
    axis_length,
    check_placement,
    positions,
    resized,
    resolve_cut,
)


@dataclass(frozen=True, init=False)
class TensorLayout:
    """One rank's share of a parameter, in the logical coordinates of the unpacked tensor.

    `additional` placements cut other axes, and apply before `placement`.
    """

    global_shape: Shape
    placement: Placement
    additional: tuple[Placement, ...]

    def __init__(
        self,
        global_shape: Iterable[int],
        placement: Placement,
        additional: Iterable[Placement] = (),
    ) -> None:
        if not isinstance(additional, Iterable):
            raise PlacementError(f"`additional` must be a list of placements, not {additional!r}")
        object.__setattr__(self, "global_shape", as_shape(global_shape))
        object.__setattr__(self, "placement", placement)
        object.__setattr__(self, "additional", tuple(additional))
        axes = set()
        for each in (*self.additional, placement):
            check_placement(each)
            if isinstance(each, Cut):
                resolve_cut(each, self.global_shape)
                if each.axis in axes:
                    raise PlacementError(f"axis {each.axis} is cut twice; merge the placements")
                axes.add(each.axis)

    @property
    def local_shape(self) -> Shape:
        """The logical shape of this rank's share."""
        shape = self.global_shape
        for cut in cuts(self):
            shape = resized(shape, cut.axis, len(positions(resolve_cut(cut, shape))))
        return shape


def cuts(layout: TensorLayout) -> list[Cut]:
    """The placements that leave something out, in the order in which they apply."""
    placements = (*layout.additional, layout.placement)
    for placement in placements:
        if isinstance(placement, Omit | OnRank):
            raise PlacementError(
                f"{placement} does not say which part this rank holds; "
                "bind a tensor only on the ranks that use it"
            )
    return [placement for placement in placements if isinstance(placement, Cut)]


def stored_selection(cut: Cut, logical_shape: Shape, stored_shape: Shape) -> Selection:
    """Translate `cut` for storage that packs several logical positions into each of its own."""
    if isinstance(cut, Shard):
        return resolve_cut(cut, stored_shape)
    logical = axis_length(logical_shape, cut.axis)
    stored = axis_length(stored_shape, cut.axis)
    packing = f"axis {cut.axis} stores {logical} logical positions in {stored}"
    if isinstance(cut, Indices):
        if stored != logical:
            raise PlacementError(f"{packing}, so indices cannot address it; use a range")
        return cut
    start, end = int(cut.start), int(cut.end)
    for boundary in (start, end):
        if boundary * stored % logical:
            raise PlacementError(f"{packing}, so boundary {boundary} falls inside a stored element")
    return Range(cut.axis, start * stored // logical, end * stored // logical)
