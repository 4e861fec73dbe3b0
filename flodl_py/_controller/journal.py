"""Takes each commit and each line of the log into the history. All of it is bounded."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from flodl_py._controller.event_text import in_words
from flodl_py._controller.history import Exit, History, Run, Training
from flodl_py._controller.pace import Delays, Forecast
from flodl_py._protocol.overview import EventView, LostHost, RoundView, Telemetry, Totals
from flodl_py._protocol.records import WORLD, Manifest, RoundSummary

_ROUNDS = 120
_EVENTS = 100
_SHARE_ROUNDS = 16
_TRAININGS = 8
_LOST_HOSTS = 64
_LONGEST_DETAIL = 500
# Only the last of each is kept, or a long run or a stranger would push all else out.
_CHATTER = {
    "checkpoint set aside",
    "checkpoint stored",
    "connection refused",
    "link measured",
    "rank is stopped",
    "waiting for late ranks",
    "waiting for the run to form",
    "window rejected",
}

_read_telemetry = msgspec.msgpack.Decoder(Telemetry).decode


class Recent:
    """Of the run, or the last one. It is not stored, since a few windows bring it all back."""

    def __init__(self) -> None:
        self.rounds: deque[RoundView] = deque(maxlen=_ROUNDS)
        self.by_rank: dict[int, Telemetry] = {}
        self.weights: deque[Mapping[int, float]] = deque(maxlen=_SHARE_ROUNDS)
        self.forecast = Forecast()
        self.delays = Delays()
        self.members: tuple[int, ...] = ()
        self.window_at: float | None = None

    def shares(self) -> dict[int, float]:
        sums: Counter[int] = Counter()
        for weights in self.weights:
            sums.update(weights)
        total = sum(sums.values())
        return {rank: sums[rank] / total for rank in sums} if 0 < total < math.inf else {}


class Journal:
    def __init__(self, history: History, clock: Callable[[], float] = time.time) -> None:
        self.history = history
        self.clock = clock
        self.started_at = clock()
        self.totals = Totals()
        self.recent = Recent()

    @property
    def training(self) -> Training | None:
        """The run's. With no run, the last one's stays on show until another forms."""
        run = self.history.run
        return self.history.trainings.get(run.lineage) if run and run.lineage is not None else None

    @property
    def open_run(self) -> Run | None:
        run = self.history.run
        return run if run and run.ended_at is None else None

    def add_round(self, done: RoundSummary, *, trains: bool) -> list[int]:
        """Returns the ranks that tell of a rejected window."""
        outcome, totals = done.outcome, self.totals
        totals.rounds += 1
        totals.nbytes += done.nbytes
        totals.wait_s += done.wait_s
        totals.transfer_s += done.transfer_s
        if outcome.group != WORLD:
            return []
        run = self.open_run or self._begin_run()
        run.trains |= trains
        if not (run.trains or run.has_trained):
            run.lineage = None
        times = done.wait_s, done.transfer_s
        facts = done.op, done.nbytes, len(outcome.ranks), *times, done.attempts
        self.recent.rounds.append(RoundView(outcome.number, self.clock(), *facts))
        if done.op != "average":
            return []
        if any(done.weights.values()):
            self.recent.weights.append(done.weights)
        reports = {}
        for rank, note in outcome.notes.items():
            try:
                reports[rank] = _read_telemetry(note)
            except (msgspec.DecodeError, UnicodeDecodeError):  # it is not a training's
                continue
        if not reports:
            return []
        self._time_the_window(reports, outcome.members)
        return self._add_window(run, reports, outcome.rejected)

    def _time_the_window(self, reports: Mapping[int, Telemetry], members: tuple[int, ...]) -> None:
        recent = self.recent
        recent.by_rank.update(reports)
        if members != recent.members:
            recent.members, recent.delays = members, Delays()
            recent.forecast.restart()
        if recent.window_at is not None:  # a report gives the epoch as of the window before
            recent.forecast.add(recent.window_at, max(told.epoch for told in reports.values()))
        recent.window_at = self.clock()
        work_s = {rank: told.progress.work_s for rank, told in reports.items()}
        recent.delays.add({rank: seconds for rank, seconds in work_s.items() if seconds})

    def _add_window(
        self, run: Run, reports: Mapping[int, Telemetry], rejected: tuple[int, ...]
    ) -> list[int]:
        first = max(reports.values(), key=lambda told: told.epoch)
        training, news = self._training_of(run, first), []
        training.move_to(first)
        self._count_time(run)
        for rank, told in reports.items():
            progress, work = told.progress, training.work_of(rank, told.progress.process)
            if progress.rejected > work.process.rejected:
                work.why_rejected, work.rejected_at = progress.why_rejected, self.clock()
                news.append(rank)
            work.process.samples, work.process.rejected = told.trained, progress.rejected
            work.process.last_window = 0 if rank in rejected else progress.samples
            # A controller that has no history may still take over a training in mid-run.
            training.elapsed_s = max(training.elapsed_s, progress.seconds)
        training.log({rank: told.metrics for rank, told in reports.items()})
        return news

    def _training_of(self, run: Run, told: Telemetry) -> Training:
        history, lineage = self.history, told.progress.lineage
        if not (training := history.trainings.pop(lineage, None)):
            training, lost = Training(told.run, lineage), history.lost_hosts.items()
            history.lost_hosts = {name: host for name, host in lost if host.at > run.formed_at}
        history.trainings[lineage] = training
        _keep_last(history.trainings, _TRAININGS)
        run.lineage, run.has_trained = lineage, True
        return training

    def _count_time(self, run: Run) -> None:
        if training := self.training:
            training.elapsed_s += max(self.clock() - run.counted_at, 0.0)
        run.counted_at = self.clock()

    def add_event(self, level: str, event: str, fields: Mapping[str, object]) -> None:
        self.totals.events[event] = self.totals.events.get(event, 0) + 1
        self._follow(level, event, fields)
        events = self.history.events
        detail = ", ".join(f"{key}: {value}" for key, value in fields.items() if value != [])
        earlier = [e for e in events if e.event == event] if event in _CHATTER else []
        for each in earlier:
            events.remove(each)
        count, text = 1 + sum(each.count for each in earlier), in_words(event, fields)
        events.append(EventView(self.clock(), level, event, _short(detail), count, _short(text)))
        del events[:-_EVENTS]

    def _follow(self, level: str, event: str, fields: Mapping[str, object]) -> None:
        history, run, now = self.history, self.open_run, self.clock()
        match event, fields:
            case "run formed", _:
                self._begin_run()
            case "run resumed", _ if not run:
                self._begin_run()
            case "run ended", _ if run:
                self._count_time(run)
                self.end_run()
            case "rank admitted", {"rank": int(rank)} if run:
                run.exits.pop(rank, None)
            case "rank left" | "rank lost", {"rank": int(rank), "host": str(host)} if run:
                gone = Exit("left" if event == "rank left" else "lost", now, host)
                gone.why = _short(str(fields.get("why", "")))
                run.exits.setdefault(rank, gone).host = host
                if (training := self.training) and rank in training.ranks:
                    training.ranks[rank].host = host
            case "draining", {"host": str(host)} if run:
                run.drained.add(host)
            case "relay gone", {"host": str(host), "why": str(why)}:
                history.lost_hosts.pop(host, None)
                if level != "info" or why != "was shut down":
                    history.lost_hosts[host] = LostHost(host, now, _short(f"it {why}"))
                    _keep_last(history.lost_hosts, _LOST_HOSTS)

    def _begin_run(self) -> Run:
        last, now = self.training, self.clock()
        resumed = last.lineage if last and not last.is_finished else None
        self.history.run, self.recent = Run(now, now, resumed), Recent()
        return self.history.run

    def end_run(self, *, is_orphaned: bool = False) -> None:
        if run := self.open_run:
            run.ended_at, run.is_orphaned = run.counted_at, is_orphaned
            if not run.has_trained:
                run.lineage = None

    def note_finish(self, lineage: str) -> None:
        if run := self.history.run:
            run.is_finished = True
        if training := self.history.trainings.get(lineage):
            training.is_finished = True

    def note_newest(self, manifest: Manifest) -> None:
        """Of a run's checkpoints, which is the one that an export would write."""
        for training in self.history.trainings.values():
            if training.name == manifest.run:
                is_last = manifest.finished or not training.is_finished
                training.has_checkpoint = is_last and training.lineage == manifest.lineage

    def note_failure(self, rank: int, line: str, age_s: float) -> bool:
        """Of a process that is so old. Returns whether it is news: its launcher may tell it too."""
        run, now = self.history.run, self.clock()
        if run is None:
            return True
        gone = run.exits.get(rank)
        left_at = gone.at if gone else run.ended_at
        if left_at is not None and left_at < now - age_s:  # before this process began
            return True
        if gone and gone.state == "failed":
            return False
        run.exits[rank] = Exit("failed", left_at or now, gone.host if gone else "", _short(line))
        return True


def _keep_last(items: dict[str, Any], count: int) -> None:
    while len(items) > count:
        del items[next(iter(items))]


def _short(text: str) -> str:
    return text[:_LONGEST_DETAIL].encode(errors="replace").decode()
