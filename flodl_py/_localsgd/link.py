"""What a sync costs, going by the ranks' reports."""

from collections.abc import Collection
from statistics import median_low

from msgspec import Struct

from flodl_py._localsgd.report import SyncTimes
from flodl_py._reduce.dtypes import F32
from flodl_py._reduce.wires import GROUP, LOSSY, Wire

_KEPT = 3  # measurements, so that one stall changes nothing


def relative_bytes(wire: Wire) -> float:
    """Against int8."""
    nbytes = LOSSY[wire].nbytes(GROUP) if wire in LOSSY else GROUP * F32.itemsize
    return nbytes / LOSSY["int8"].nbytes(GROUP)


def _with(recent: tuple[float, ...], seconds: float) -> tuple[float, ...]:
    return (*recent, seconds)[-_KEPT:]


def _typical(recent: tuple[float, ...]) -> float:
    return median_low(recent) if recent else 0.0


class Link(Struct):
    latencies: tuple[float, ...] = ()
    transfers: tuple[float, ...] = ()  # of the model as int8
    works: tuple[float, ...] = ()
    stalls: tuple[float, ...] = ()  # by which averaging gradients took longer than predicted
    # Where bytes are not what takes the time, as on one host, a wire saves less than they say.
    ratios: dict[Wire, float] = {}
    last_wire: Wire | None = None  # that carried the whole model

    @property
    def latency_s(self) -> float:
        return _typical(self.latencies)

    @property
    def work_s(self) -> float:
        return _typical(self.works)

    def transfer_s(self, wire: Wire) -> float:
        return _typical(self.transfers) * self.ratios.get(wire, relative_bytes(wire))

    def round_s(self, wire: Wire) -> float:
        return self.latency_s + self.transfer_s(wire)

    def gradients_s(self, wire: Wire, buckets: int, backward_s: float) -> float:
        """For which a step waits, once backward has ended."""
        return self._exposed_s(wire, buckets, backward_s) + _typical(self.stalls)

    def learn(self, times: Collection[SyncTimes]) -> None:
        """The least of each time counts, since the last rank to come waited for nobody."""
        if latencies := [each.latency_s for each in times if each.latency_s]:
            self.latencies = _with(self.latencies, min(latencies))
        if works := [each.work_s for each in times if each.work_s]:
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
        elif self.last_wire != wire != "int8" and (before := self.transfer_s("int8")):
            self.ratios[wire] = sorted((by_bytes, seconds / before, 1.0))[1]
        self.transfers = _with(self.transfers, seconds / self.ratios.get(wire, by_bytes))
        self.last_wire = wire if times.part == 1 else None

    def _exposed_s(self, wire: Wire, buckets: int, backward_s: float) -> float:
        each_s = self.latency_s + self.transfer_s(wire) / buckets
        return max(each_s, buckets * each_s - backward_s * (buckets - 1) / buckets)
