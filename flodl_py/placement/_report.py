"""What `flodl inspect` shows: the tensors of a checkpoint, and each rank's share of them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from flodl_py._base.text import counted, printable
from flodl_py.placement._checkpoint import Checkpoint
from flodl_py.placement._load import locate
from flodl_py.placement._placements import Shape
from flodl_py.placement._plan import PlacementPlan
from flodl_py.placement._plan_file import read_plans
from flodl_py.placement._reader import TensorPart

_POSITIONS_SHOWN = 4


class TensorRow(msgspec.Struct, omit_defaults=True):
    name: str
    dtype: str
    shape: Shape
    bytes: int
    part: str = ""


class RankShare(msgspec.Struct):
    rank: int
    bytes: int
    tensors: list[TensorRow]


class InspectReport(msgspec.Struct):
    checkpoint: str
    bytes: int
    tensors: list[TensorRow]
    ranks: list[RankShare]


def build_report(path: Path, plan_file: Path | None, world_size: int) -> InspectReport:
    checkpoint = Checkpoint(path)
    stored = [checkpoint[name] for name in sorted(checkpoint, key=_natural_order)]
    rows = [TensorRow(each.name, each.dtype_code, each.shape, each.nbytes) for each in stored]
    shares = []
    if plan_file is not None:
        plans = read_plans(plan_file, range(world_size), world_size)
        shares = [_share(checkpoint, plan, rows) for plan in plans]
    total = sum(row.bytes for row in rows)
    return InspectReport(printable(str(checkpoint.path)), total, rows, shares)


def render(report: InspectReport) -> Iterator[str]:
    """Plain lines, never wrapped or shortened, so that names can be copied and searched for."""
    if not report.ranks:
        yield from _table(report.tensors)
        yield ""
    for share in report.ranks:
        yield f"rank {share.rank}"
        yield from _table(share.tensors)
        yield ""
    yield f"{report.checkpoint}: {_total(report.tensors, report.bytes)}"
    for share in report.ranks:
        fraction = f", {share.bytes / report.bytes:.1%}" if report.bytes else ""
        yield f"rank {share.rank}: {_total(share.tensors, share.bytes)}{fraction}"


def _share(checkpoint: Checkpoint, plan: PlacementPlan, stored: list[TensorRow]) -> RankShare:
    parts = locate(checkpoint, plan)
    rows = [
        TensorRow(row.name, row.dtype, part.shape, part.nbytes, _describe(part))
        for row in stored
        if (part := parts.get(row.name))
    ]
    return RankShare(plan.rank, sum(row.bytes for row in rows), rows)


def _describe(part: TensorPart) -> str:
    for axis, (pick, length) in enumerate(zip(part.picks, part.tensor.shape, strict=True)):
        if pick != range(length):
            return f"{_positions(pick)} of {length} on axis {axis}"
    return "whole"


def _positions(pick: Sequence[int]) -> str:
    if isinstance(pick, range):
        return f"{pick.start}:{pick.stop}"
    shown = ", ".join(map(str, pick[:_POSITIONS_SHOWN]))
    return f"[{shown}, ...]" if len(pick) > _POSITIONS_SHOWN else f"[{shown}]"


def _table(rows: list[TensorRow]) -> Iterator[str]:
    cells = [("tensor", "dtype", "shape", "bytes", "part" if rows and rows[0].part else "")]
    for row in rows:
        name, dtype = printable(row.name), printable(row.dtype)
        cells.append((name, dtype, str(list(row.shape)), f"{row.bytes:,}", row.part))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        padded = (f"{cell:{side}{n}}" for cell, side, n in zip(line, "<<<><", widths, strict=True))
        yield f"  {'  '.join(padded)}".rstrip()


def _total(rows: list[TensorRow], nbytes: int) -> str:
    total = f"{counted(len(rows), 'tensor')}, {nbytes:,} bytes"
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{total} ({nbytes / (1 << shift):.1f} {unit})"
    return total


def _natural_order(name: str) -> str:
    """Sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
