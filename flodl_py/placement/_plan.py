"""Which part of each tensor one rank holds. Nothing here touches a file."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from flodl_py.placement._errors import CoverageError, PlacementError, about, listing
from flodl_py.placement._placements import (
    Cut,
    Indices,
    Local,
    Omit,
    OnRank,
    Placement,
    Range,
    Shape,
    as_shape,
    check_placement,
    natural,
    resolve_cut,
)


class _Entry(NamedTuple):
    placement: Placement
    expected_shape: Shape | None = None


class PlacementPlan:
    """The placement of every tensor of a checkpoint on one rank.

    A tensor takes the entry under its exact name, else the first pattern that matches, else
    `default`. Without a default the plan is strict: a tensor that it does not name is an error.
    Entries are validated as they are added, so a plan never holds an invalid one.
    """

    def __init__(self, rank: int, world_size: int, default: Placement | None = None) -> None:
        self._rank = natural("the rank", rank)
        self._world_size = natural("the world size", world_size)
        if rank >= world_size:
            raise PlacementError(f"there is no rank {rank} in a world of {world_size}")
        self._named: dict[str, _Entry] = {}
        self._patterns: dict[str, _Entry] = {}
        with about("the default placement"):
            self._default = None if default is None else self._validated(default, None)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    def add(
        self, name: str, placement: Placement, expected_shape: Iterable[int] | None = None
    ) -> None:
        """Place one tensor, replacing its earlier entry. `expected_shape` is the uncut shape."""
        with about(f"tensor {name!r}"):
            self._named[_as_name(name)] = self._validated(placement, expected_shape)

    def add_pattern(
        self, pattern: str, placement: Placement, expected_shape: Iterable[int] | None = None
    ) -> None:
        """Place every tensor whose whole name matches a shell pattern: `*`, `?`, `[0-3]`."""
        with about(f"pattern {pattern!r}"):
            self._patterns[_as_name(pattern)] = self._validated(placement, expected_shape)

    def add_quantized(self, prefix: str, placement: Placement, *, biases: bool = False) -> None:
        """Place `prefix.weight`, `prefix.scales` and, if asked, `prefix.biases` alike."""
        self.add(f"{prefix}.weight", placement)
        self.add(f"{prefix}.scales", placement)
        if biases:
            self.add(f"{prefix}.biases", placement)

    def placement(self, name: str) -> Placement | None:
        """What the tensor's name or a pattern gives it; None if it is left to the default."""
        entry = self._explicit(name)
        return None if entry is None else entry.placement

    def is_local(self, name: str) -> bool:
        """Whether this rank reads any of the tensor."""
        return self._holds(self._entry(name).placement)

    def resolve(self, name: str, shape: Iterable[int]) -> Local | Omit | Range | Indices:
        """What this rank reads of a tensor of this shape: all, nothing or a selection."""
        placement, expected_shape = self._entry(name)
        with about(f"tensor {name!r}"):
            shape = as_shape(shape)
            if expected_shape is not None and shape != expected_shape:
                raise PlacementError(f"the plan expects shape {expected_shape}, but it is {shape}")
            if isinstance(placement, Cut):
                return resolve_cut(placement, shape)
        return Local() if self._holds(placement) else Omit()

    def check_coverage(self, names: Iterable[str]) -> None:
        """Raise CoverageError unless `names` has all that this rank needs and nothing unplanned."""
        present = set(names)
        absent = {name: entry for name, entry in self._named.items() if name not in present}
        absent |= {pattern: self._patterns[pattern] for pattern in self._unmatched(present)}
        missing = sorted(name for name, entry in absent.items() if self._holds(entry.placement))
        unexpected = []
        if self._default is None:
            unexpected = sorted(name for name in present if self._explicit(name) is None)
        if missing or unexpected:
            raise self._coverage_error(missing, unexpected)

    def _unmatched(self, names: set[str]) -> list[str]:
        """The patterns that match no name. One that is hidden by earlier ones is refused."""
        unmatched = []
        claimed: set[str] = set()
        for pattern in self._patterns:
            matched = {name for name in names if fnmatchcase(name, pattern)}
            if not matched:
                unmatched.append(pattern)
            elif matched <= claimed and pattern != "*":
                raise PlacementError(
                    f"pattern {pattern!r} has no effect, since earlier patterns take "
                    f"{listing(sorted(matched))}; put it before them"
                )
            claimed |= matched
        return unmatched

    def _coverage_error(self, missing: list[str], unexpected: list[str]) -> CoverageError:
        faults = []
        if missing:
            faults.append(f"missing from the checkpoint: {listing(missing)}")
        if unexpected:
            faults.append(f"unexpected: {listing(unexpected)} (name them, or set a default)")
        message = f"the plan for rank {self._rank} does not fit: {'; '.join(faults)}"
        return CoverageError(message, tuple(missing), tuple(unexpected))

    def _validated(self, placement: Placement, expected_shape: Iterable[int] | None) -> _Entry:
        check_placement(placement)
        if isinstance(placement, OnRank) and placement.rank >= self._world_size:
            raise PlacementError(
                f"its owner, rank {placement.rank}, is not in a world of {self._world_size}"
            )
        if expected_shape is None:
            return _Entry(placement)
        shape = as_shape(expected_shape)
        if isinstance(placement, Cut):
            resolve_cut(placement, shape)
        return _Entry(placement, shape)

    def _explicit(self, name: str) -> _Entry | None:
        if name in self._named:
            return self._named[name]
        matches = (entry for glob, entry in self._patterns.items() if fnmatchcase(name, glob))
        return next(matches, None)

    def _entry(self, name: str) -> _Entry:
        entry = self._explicit(name) or self._default
        if entry is None:
            raise self._coverage_error([], [name])
        return entry

    def _holds(self, placement: Placement) -> bool:
        if isinstance(placement, OnRank):
            return placement.rank == self._rank
        return not isinstance(placement, Omit)


def _as_name(name: object) -> str:
    if not isinstance(name, str):
        raise PlacementError(f"a name must be a string, not {type(name).__name__}")
    return name
