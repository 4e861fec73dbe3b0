"""The recent past, for the status: rounds, what ranks logged, and events. All of it is bounded."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping

import msgspec

from flodl_py._controller.rounds import Committed
from flodl_py._protocol.overview import EventView, Logged, RoundView, Telemetry, Totals
from flodl_py._protocol.records import WORLD

_ROUNDS = 120
_EVENTS = 100
_SHARE_ROUNDS = 16
_METRICS = 64
_POINTS = 400
_LONGEST_DETAIL = 500
# Only the last of each is kept, or a long run or a stranger would push all else out.
_CHATTER = {
    "checkpoint stored",
    "connection refused",
    "link measured",
    "waiting for late ranks",
    "waiting for the run to form",
}

_read_telemetry = msgspec.msgpack.Decoder(Telemetry).decode


class Series:
    """A whole run in a fixed number of points, each the mean of equally many windows."""

    def __init__(self) -> None:
        self._buckets: list[tuple[float, float, int]] = []  # the mean epoch and value, of how many
        self._width = 1

    def add(self, epoch: float, value: float) -> None:
        buckets, new = self._buckets, (epoch, value, 1)
        if len(buckets) == _POINTS and buckets[-1][2] == self._width:
            buckets[:] = map(_merged, buckets[::2], buckets[1::2])
            self._width *= 2
        is_open = buckets and buckets[-1][2] < self._width
        buckets.append(_merged(buckets.pop(), new) if is_open else new)

    def points(self) -> list[tuple[float, float]]:
        return [(epoch, value) for epoch, value, _ in self._buckets]


def _merged(a: tuple[float, float, int], b: tuple[float, float, int]) -> tuple[float, float, int]:
    part = b[2] / (count := a[2] + b[2])
    return a[0] * (1 - part) + b[0] * part, a[1] * (1 - part) + b[1] * part, count


class RunJournal:
    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self.rounds: deque[RoundView] = deque(maxlen=_ROUNDS)
        self.latest: Telemetry | None = None
        self.by_rank: dict[int, Telemetry] = {}
        self.logged_by: dict[int, Logged] = defaultdict(dict)
        self.logged: Logged = {}
        self.series: dict[str, Series] = defaultdict(Series)
        self._weights: deque[Mapping[int, float]] = deque(maxlen=_SHARE_ROUNDS)

    def shares(self) -> dict[int, float]:
        sums: Counter[int] = Counter()
        for weights in self._weights:
            sums.update(weights)
        total = sum(sums.values())
        return {rank: sums[rank] / total for rank in sums} if 0 < total < math.inf else {}

    def add_average(self, weights: Mapping[int, float], notes: Mapping[int, bytes]) -> None:
        if any(weights.values()):
            self._weights.append(weights)
        values: dict[str, list[float]] = defaultdict(list)
        for rank, note in notes.items():
            try:
                self.latest = self.by_rank[rank] = told = _read_telemetry(note)
            except (msgspec.DecodeError, UnicodeDecodeError):  # it is not a training's
                continue
            for name, value in told.metrics.items():
                if name in self.logged or len(self.logged) < _METRICS:
                    self.logged[name] = self.logged_by[rank][name] = _for_json(value)
                    if isinstance(value, float):
                        values[name].append(value)
        for name, each in values.items():
            assert self.latest
            self.logged[name] = _for_json(mean := sum(value / len(each) for value in each))
            if math.isfinite(mean):
                self.series[name].add(self.latest.epoch, mean)


def _for_json(value: float | str) -> float | str:
    return value if isinstance(value, str) or math.isfinite(value) else str(value)


class Journal:
    def __init__(self) -> None:
        self.started_at = time.time()
        self.totals = Totals()
        self.events: deque[EventView] = deque(maxlen=_EVENTS)
        self._run = RunJournal("")

    def of_run(self, run_id: str | None) -> RunJournal:
        """With no run, the last one's, which stays on show until another forms."""
        if run_id not in (None, self._run.id):
            assert run_id is not None
            self._run = RunJournal(run_id)
        return self._run

    def add_round(self, done: Committed) -> None:
        outcome, totals = done.outcome, self.totals
        totals.rounds += 1
        totals.nbytes += done.nbytes
        totals.wait_s += done.wait_s
        totals.transfer_s += done.transfer_s
        if outcome.group != WORLD:
            return
        run = self.of_run(outcome.run)
        times = done.wait_s, done.transfer_s
        facts = done.op, done.nbytes, len(outcome.ranks), *times, done.attempts
        run.rounds.append(RoundView(outcome.number, time.time(), *facts))
        if done.op == "average":
            run.add_average(done.weights, outcome.notes)

    def add_event(self, level: str, event: str, fields: Mapping[str, object]) -> None:
        self.totals.events[event] = self.totals.events.get(event, 0) + 1
        detail = ", ".join(f"{key}: {value}" for key, value in fields.items() if value != [])
        earlier = [e for e in self.events if e.event == event] if event in _CHATTER else []
        for each in earlier:
            self.events.remove(each)
        count = 1 + sum(each.count for each in earlier)
        text = detail[:_LONGEST_DETAIL].encode(errors="replace").decode()
        self.events.append(EventView(time.time(), level, event, text, count))
