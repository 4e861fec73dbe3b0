"""What the status knows of the past. With `--state` it is stored, so it outlasts the controller."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, cast

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from flodl_py._controller.documents import Format
from flodl_py._protocol.overview import EventView, Logged, LostHost, RankView, Telemetry

_METRICS = 64
_POINTS = 400
_GAPS = 20


class Series(Struct):
    """A whole run in a fixed number of points, each the mean of equally many windows."""

    buckets: list[tuple[float, float, int]] = []  # the mean epoch and value, of how many
    width: int = 1
    gaps: list[tuple[float, float]] = []  # from and to which epoch it was NaN or infinite
    is_in_gap: bool = False

    def add(self, epoch: float, value: float) -> None:
        was_in_gap, self.is_in_gap = self.is_in_gap, not math.isfinite(value)
        if self.is_in_gap:
            self.gaps.append((self.gaps.pop()[0] if was_in_gap else epoch, epoch))
            del self.gaps[:-_GAPS]
            return
        buckets, new = self.buckets, (epoch, value, 1)
        if len(buckets) == _POINTS and buckets[-1][2] == self.width:
            buckets[:] = map(_merged, buckets[::2], buckets[1::2])
            self.width *= 2
        is_open = buckets and buckets[-1][2] < self.width
        buckets.append(_merged(buckets.pop(), new) if is_open else new)

    def points(self) -> list[tuple[float, float]]:
        return [(epoch, value) for epoch, value, _ in self.buckets]

    def go_back(self, epoch: float) -> None:
        self.buckets = [bucket for bucket in self.buckets if bucket[0] < epoch]
        self.gaps = [(start, min(end, epoch)) for start, end in self.gaps if start < epoch]
        self.is_in_gap = False

    def stretch(self, factor: float) -> None:
        self.buckets = [(epoch * factor, value, count) for epoch, value, count in self.buckets]
        self.gaps = [(start * factor, end * factor) for start, end in self.gaps]


def _merged(a: tuple[float, float, int], b: tuple[float, float, int]) -> tuple[float, float, int]:
    part = b[2] / (count := a[2] + b[2])
    return a[0] * (1 - part) + b[0] * part, a[1] * (1 - part) + b[1] * part, count


class ProcessWork(Struct):
    """As it has counted them itself, so a controller that was away misses none."""

    id: str = ""
    samples: int = 0
    rejected: int = 0
    last_window: int = 0  # samples, which only its next report would count


class RankWork(Struct):
    """Of all the processes that have had one rank number."""

    host: str = ""
    earlier_samples: int = 0
    earlier_rejected: int = 0
    process: ProcessWork = field(default_factory=ProcessWork)
    why_rejected: str = ""
    rejected_at: float = 0.0
    logged: Logged = {}

    @property
    def rejected(self) -> int:
        return self.earlier_rejected + self.process.rejected

    def samples(self, *, is_gone: bool) -> int:
        return self.earlier_samples + self.process.samples + self.process.last_window * is_gone

    def hand_over(self, process: ProcessWork) -> None:
        self.earlier_samples, self.earlier_rejected = self.samples(is_gone=True), self.rejected
        self.process = process


def with_work(view: RankView, work: RankWork | None, *, is_gone: bool) -> RankView:
    if work is None:
        return view
    return replace(
        view,
        host=view.host or work.host,
        samples=work.samples(is_gone=is_gone),
        metrics=dict(work.logged),
        rejected_windows=work.rejected,
        why_rejected=work.why_rejected,
    )


class Training(Struct):
    """One lineage, through all its runs."""

    name: str
    lineage: str
    epoch: float = 0.0
    epochs: int = 0
    steps: int = 0
    elapsed_s: float = 0.0
    is_finished: bool = False
    has_checkpoint: bool = False
    logged: Logged = {}
    series: dict[str, Series] = {}
    ranks: dict[int, RankWork] = {}

    def move_to(self, told: Telemetry) -> None:
        """A resume may go back to its checkpoint, or ask for another number of steps."""
        steps = told.progress.steps
        factor = self.steps / steps if self.steps and steps else 1.0
        reached = self.epoch * factor
        for series in self.series.values():
            if factor != 1:
                series.stretch(factor)
            if told.epoch < reached and not math.isclose(told.epoch, reached):
                series.go_back(told.epoch)
        self.epoch, self.epochs, self.steps = told.epoch, told.epochs or self.epochs, steps

    def work_of(self, rank: int, process_id: str) -> RankWork:
        work = self.ranks.setdefault(rank, RankWork())
        if work.process.id != process_id:
            process = ProcessWork(process_id)
            for other in self.ranks.values():  # it may have come back under another number
                if process_id and other.process.id == process_id:
                    process, other.process = other.process, ProcessWork()
            work.hand_over(process)
        return work

    def log(self, by_rank: Mapping[int, Logged]) -> None:
        numbers: dict[str, list[float]] = {}
        for rank, metrics in by_rank.items():
            for name, value in metrics.items():
                if name in self.logged or len(self.logged) < _METRICS:
                    self.logged[name] = self.ranks[rank].logged[name] = _for_json(value)
                    if isinstance(value, float):
                        numbers.setdefault(name, []).append(value)
        for name, each in numbers.items():
            self.logged[name] = _for_json(mean := sum(value / len(each) for value in each))
            self.series.setdefault(name, Series()).add(self.epoch, mean)


def _for_json(value: float | str) -> float | str:
    return value if isinstance(value, str) or math.isfinite(value) else str(value)


class Exit(Struct):
    """Of a rank. One that fails may say so before its connection closes, or after."""

    state: Literal["left", "lost", "failed"]
    at: float
    host: str = ""
    why: str = ""


class Run(Struct):
    """From when ranks form one until the last of them is gone."""

    formed_at: float
    counted_at: float  # up to which its time is in its training's
    lineage: str | None = None  # until a window tells, that of the training it may resume
    has_trained: bool = False
    trains: bool = False
    is_finished: bool = False
    is_orphaned: bool = False  # its controller ended first, and the next did not take it up
    drained: set[str] = set()  # hosts
    exits: dict[int, Exit] = {}
    ended_at: float | None = None


class History(Struct):
    run: Run | None = None
    trainings: dict[str, Training] = {}  # by lineage, with the latest last
    events: list[EventView] = []
    lost_hosts: dict[str, LostHost] = {}


HISTORY_FILE = "history.json"
_FORMAT = Format("flodl-status-history", 1, History, "the history of a status page")


def load_history(state: Path) -> History:
    advice = "Until it is moved away, the status starts afresh with each controller."
    return _FORMAT.read(state / HISTORY_FILE, advice) or History()


def store_history(state: Path, encoded: Raw) -> None:
    """Takes it as JSON, so that another thread can write while the history changes."""
    draft = (state / HISTORY_FILE).with_suffix(".draft")
    _FORMAT.write(draft, cast(History, encoded))
    draft.replace(state / HISTORY_FILE)
