"""Plans written in TOML. One file describes every rank."""

import tomllib
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from flodl_py._base.textfile import explain_toml_error
from flodl_py.placement import _placements as placements
from flodl_py.placement._errors import PlacementError, about, listing
from flodl_py.placement._files import PathLike, as_path, read_text
from flodl_py.placement._plan import PlacementPlan

_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
_NON_EMPTY = msgspec.Meta(min_length=1)
_WHOLE: dict[str, placements.Placement] = {
    "replicated": placements.Replicated(),
    "local": placements.Local(),
    "omit": placements.Omit(),
}


class _Rule(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    match: str | Annotated[list[str], _NON_EMPTY]
    placement: str
    ranks: Annotated[list[_Natural], _NON_EMPTY] | None = None
    expected_shape: list[_Natural] | None = None

    def placement_for(self, rank: int, ranks: Sequence[int]) -> placements.Placement:
        return _WHOLE[self.placement]


class _OnRankRule(_Rule):
    rank: _Natural

    def placement_for(self, rank: int, ranks: Sequence[int]) -> placements.Placement:
        return placements.OnRank(self.rank)


class _ShardRule(_Rule):
    axis: _Natural
    parts: Annotated[int, msgspec.Meta(ge=1)] | None = None
    index: _Natural | None = None

    def placement_for(self, rank: int, ranks: Sequence[int]) -> placements.Placement:
        parts = self.parts or len(ranks)
        if self.index is not None:
            return placements.Shard(self.axis, self.index, parts)
        if len(ranks) % parts:
            raise PlacementError(
                f"{parts} parts cannot be dealt evenly to {len(ranks)} ranks; "
                "leave `parts` out, or give `index`"
            )
        return placements.Shard(self.axis, ranks.index(rank) % parts, parts)


class _RangeRule(_Rule):
    axis: _Natural
    start: _Natural
    end: _Natural

    def placement_for(self, rank: int, ranks: Sequence[int]) -> placements.Placement:
        return placements.Range(self.axis, self.start, self.end)


class _IndicesRule(_Rule):
    axis: _Natural
    indices: list[_Natural]

    def placement_for(self, rank: int, ranks: Sequence[int]) -> placements.Placement:
        return placements.Indices(self.axis, self.indices)


_RULES: dict[str, type[_Rule]] = {
    **dict.fromkeys(_WHOLE, _Rule),
    "on_rank": _OnRankRule,
    "shard": _ShardRule,
    "range": _RangeRule,
    "indices": _IndicesRule,
}


class _PlanFile(msgspec.Struct, forbid_unknown_fields=True):
    default: Literal["replicated", "local", "omit"] | None = None
    rule: list[dict[str, Any]] = []


def read_plan(path: PathLike, rank: int, world_size: int) -> PlacementPlan:
    """The plan that a TOML file gives `rank`."""
    return next(read_plans(path, [rank], world_size))


def read_plans(path: PathLike, ranks: Iterable[int], world_size: int) -> Iterator[PlacementPlan]:
    """Each rank's plan from one reading of the file, which may be a pipe."""
    path = as_path(path, PlacementError)
    text = read_text(path, PlacementError)
    with about(path):
        document = _parse(text)
        for rank in ranks:
            yield _plan_for(document, rank, world_size)


def _plan_for(document: _PlanFile, rank: int, world_size: int) -> PlacementPlan:
    plan = PlacementPlan(rank, world_size, _WHOLE.get(document.default or ""))
    placed: set[str] = set()
    for number, table in enumerate(document.rule, 1):
        with about(f"rule {number} ({table.get('match', 'no match')!r:.200})"):
            _apply(_as_rule(table), plan, placed)
    return plan


def _parse(text: str) -> _PlanFile:
    try:
        return msgspec.convert(tomllib.loads(text), _PlanFile)
    except msgspec.ValidationError as cause:
        raise PlacementError(
            f'{cause}; a plan has [[rule]] tables, after an optional default = "replicated", '
            '"local" or "omit"'
        ) from None
    except (ValueError, RecursionError) as cause:
        raise PlacementError(f"is not valid TOML: {explain_toml_error(text, cause)}") from None


def _as_rule(table: dict[str, Any]) -> _Rule:
    kind = table.get("placement")
    if not isinstance(kind, str) or kind not in _RULES:
        found = "it is missing" if kind is None else f"it is {kind!r:.80}"
        raise PlacementError(f"`placement` must be one of {listing(list(_RULES))}, but {found}")
    if "default" in table:
        raise PlacementError("`default` must come before the first [[rule]]")
    try:
        return msgspec.convert(table, _RULES[kind])
    except msgspec.ValidationError as cause:
        keys = ", ".join(_RULES[kind].__struct_fields__)
        raise PlacementError(f"{cause}; the keys of a {kind} rule are {keys}") from None


def _apply(rule: _Rule, plan: PlacementPlan, placed: set[str]) -> None:
    if rule.ranks and (
        max(rule.ranks) >= plan.world_size or len(set(rule.ranks)) < len(rule.ranks)
    ):
        raise PlacementError(
            f"`ranks` must be distinct and below the world size, {plan.world_size}, "
            f"but they are {rule.ranks}"
        )
    ranks = rule.ranks or range(plan.world_size)
    if plan.rank not in ranks:
        return
    placement = rule.placement_for(plan.rank, ranks)
    for match in [rule.match] if isinstance(rule.match, str) else rule.match:
        if match in placed:
            raise PlacementError(f"{match!r} is placed twice on rank {plan.rank}")
        placed.add(match)
        add = plan.add_pattern if set(match) & set("*?[") else plan.add
        add(match, placement, rule.expected_shape)
