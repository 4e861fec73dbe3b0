"""What a sync costs, going by the ranks' reports."""

from collections.abc import Collection
from statistics import median_low

from msgspec import Struct

from flodl_py._localsgd.report import SyncTimes
from flodl_py._reduce.dtypes import F32
from flodl_py._reduce.sparse import BLOCK
from flodl_py._reduce.wires import LOSSY, Wire

_KEPT = 3  # measurements, so that one stall changes nothing
_WORK_S = 4e-9  # a value, until it is measured
_NEWCOMER_MARGIN = 3  # so that the windows' log takes a third of its link, and it gains on them


def transfer_s(values: int, wire: Wire, bytes_per_s: float) -> float:
    return (LOSSY[wire].nbytes(values) if wire in LOSSY else values * F32.itemsize) / bytes_per_s


def relative_bytes(wire: Wire) -> float:
    """Against int8."""
    return transfer_s(BLOCK, wire, 1) / transfer_s(BLOCK, "int8", 1)


def _with(recent: tuple[float, ...], seconds: float) -> tuple[float, ...]:
    return (*recent, seconds)[-_KEPT:]


def _typical(recent: tuple[float, ...]) -> float:
    return median_low(recent) if recent else 0.0


class Link(Struct):
    latencies: tuple[float, ...] = ()
    transfers: tuple[float, ...] = ()  # of the model as int8
    works: tuple[float, ...] = ()  # for the whole model
    stalls: tuple[float, ...] = ()  # by which averaging gradients took longer than predicted
    # Where bytes are not what takes the time, as on one host, a wire saves less than they say.
    ratios: dict[Wire, float] = {}
    last_wire: Wire | None = None  # that carried the model, and not a probe
    values: int = 0  # in all that the windows send
    newcomer_s: float = 0.0  # for the model as int8, to a rank that is catching up

    @property
    def latency_s(self) -> float:
        return _typical(self.latencies)

    @property
    def work_s(self) -> float:
        return _typical(self.works) or self.values * _WORK_S

    def transfer_s(self, wire: Wire) -> float:
        own_s = _typical(self.transfers) * self.ratios.get(wire, relative_bytes(wire))
        return max(own_s, _NEWCOMER_MARGIN * self.newcomer_s * relative_bytes(wire))

    def round_s(self, wire: Wire, fragments: int = 1) -> float:
        """With one of so many."""
        return self.latency_s + self.transfer_s(wire) / fragments

    def follow(self, newcomer_rate: float) -> bool:
        """A newcomer's link will be the run's. Returns whether that is news to plan by."""
        before_s = self.newcomer_s
        self.newcomer_s = transfer_s(self.values, "int8", newcomer_rate) if newcomer_rate else 0.0
        if not newcomer_rate and before_s > 2 * _typical(self.transfers):
            self.transfers, self.ratios = (before_s,), {}
        return not before_s / 2 <= self.newcomer_s <= 2 * before_s

    def gradients_s(self, wire: Wire, buckets: int, backward_s: float) -> float:
        """For which a step waits, once backward has ended."""
        return self._exposed_s(wire, buckets, backward_s) + _typical(self.stalls)

    def learn(self, times: Collection[SyncTimes]) -> None:
        """The least of each time counts, since the last rank to come waited for nobody."""
        if latencies := [each.latency_s for each in times if each.latency_s]:
            self.latencies = _with(self.latencies, min(latencies))
        self.values = max((each.values for each in times), default=0) or self.values
        if works := [each.work_s / each.part for each in times if each.work_s]:
            self.works = _with(self.works, median_low(works))
        if timed := [each for each in times if each.round_s]:
            best = min(timed, key=lambda each: each.round_s)
            self._learn_transfer(best, max(best.round_s - self.latency_s, 0.0) / best.part)

    def learn_stall(self, seconds: float, wire: Wire, buckets: int, backward_s: float) -> None:
        self.stalls = _with(self.stalls, seconds - self._exposed_s(wire, buckets, backward_s))

    def _learn_transfer(self, times: SyncTimes, seconds: float) -> None:
        wire, by_bytes = times.wire, relative_bytes(times.wire)
        if self.last_wire is None:
            self.transfers = ()  # a small part of the model was a rough guide
        elif self.last_wire != wire != "int8" and (before := _typical(self.transfers)):
            self.ratios[wire] = sorted((by_bytes, seconds / before, 1.0))[1]
        self.transfers = _with(self.transfers, seconds / self.ratios.get(wire, by_bytes))
        self.last_wire = None if times.is_probe else wire

    def _exposed_s(self, wire: Wire, buckets: int, backward_s: float) -> float:
        each_s = self.latency_s + self.transfer_s(wire) / buckets
        return max(each_s, buckets * each_s - backward_s * (buckets - 1) / buckets)
