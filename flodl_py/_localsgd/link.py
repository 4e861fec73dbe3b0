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
_CHORES_S = 2e-3  # up to which a window's work is taken not to depend on its size
_SMALLER = 0.75  # of the last round's size
_RESOLUTION = 0.25  # of the latency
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
    """A round and a rank's work each take a time for any window, and a time by the size."""

    latencies: tuple[float, ...] = ()  # of a round that carries nothing
    overheads: tuple[float, ...] = ()  # that a round takes on top, however little it carries
    transfers: tuple[float, ...] = ()  # of the model as int8
    chores: tuple[float, ...] = ()  # a rank's work for any window
    works: tuple[float, ...] = ()  # and on top, for the whole model
    stalls: tuple[float, ...] = ()  # by which averaging gradients took longer than predicted
    size: float = 0.0  # of the last round that was timed, against the model as int8
    is_probed: bool = False  # that round was a probe
    overheads_due: int = 0  # rounds that are yet to show the overhead, since they became smaller
    values: int = 0  # in all that the windows send
    newcomer_s: float = 0.0  # for the model as int8, to a rank that is catching up

    @property
    def latency_s(self) -> float:
        return _typical(self.latencies)

    @property
    def least_round_s(self) -> float:
        """Of a window."""
        return self.latency_s + _typical(self.overheads)

    def work_s(self, fragments: int = 1) -> float:
        """For which a window with one of so many keeps a rank from training."""
        return _typical(self.chores) + _typical(self._works) / fragments

    def transfer_s(self, wire: Wire) -> float:
        int8_s = max(_typical(self.transfers), _NEWCOMER_MARGIN * self.newcomer_s)
        return int8_s * relative_bytes(wire)

    def round_s(self, wire: Wire, fragments: int = 1) -> float:
        """With one of so many."""
        return self.least_round_s + self.transfer_s(wire) / fragments

    def follow(self, newcomer_rate: float) -> bool:
        """A newcomer's link will be the run's. Returns whether that is news to plan by."""
        before_s = self.newcomer_s
        self.newcomer_s = transfer_s(self.values, "int8", newcomer_rate) if newcomer_rate else 0.0
        if not newcomer_rate and before_s > 2 * _typical(self.transfers):
            self.transfers = (before_s,)
        return not before_s / 2 <= self.newcomer_s <= 2 * before_s

    def gradients_s(self, wire: Wire, buckets: int, backward_s: float) -> float:
        """For which a step waits, once backward has ended."""
        return self._exposed_s(wire, buckets, backward_s) + _typical(self.stalls)

    def learn(self, times: Collection[SyncTimes]) -> None:
        """The least of each time counts, since the last rank to come waited for nobody."""
        if latencies := [each.latency_s for each in times if each.latency_s]:
            self.latencies = _with(self.latencies, min(latencies))
        self.values = max((each.values for each in times), default=0) or self.values
        if worked := [each for each in times if each.work_s]:
            work_s, part = median_low((each.work_s, each.part) for each in worked)
            self.chores = _with(self.chores, chores_s := min(work_s, _CHORES_S))
            self.works = _with(self._works, (work_s - chores_s) / part)
        if timed := [each for each in times if each.round_s]:
            self._learn_round(min(timed, key=lambda each: each.round_s))

    def learn_stall(self, seconds: float, wire: Wire, buckets: int, backward_s: float) -> None:
        self.stalls = _with(self.stalls, seconds - self._exposed_s(wire, buckets, backward_s))

    @property
    def _works(self) -> tuple[float, ...]:
        """The guess counts as a measurement, so that a first window, which is cold, is outvoted."""
        return self.works or (self.values * _WORK_S,)

    def _learn_round(self, times: SyncTimes) -> None:
        """What a smaller round fails to save is overhead.

        Taken for the link's, it would make the link look ever slower and the rounds ever smaller.
        """
        size = times.part * relative_bytes(times.wire)
        seconds = max(times.round_s - self.latency_s, 0.0)
        if size < _SMALLER * self.size:
            self.overheads_due = _KEPT
        elif _SMALLER * size > self.size:
            self.overheads_due = 0
        unexplained_s = seconds - _typical(self.transfers) * size
        if self.overheads_due:
            self.overheads = _with(self.overheads or (0.0,), max(unexplained_s, 0.0))
        elif seconds < _typical(self.overheads):
            self.overheads = _with(self.overheads, seconds)
        if not self.overheads_due or unexplained_s < 0:
            sending_s = seconds if self.overheads_due else seconds - _typical(self.overheads)
            # A round that is nearly all latency cannot show how much faster the link is.
            least_s = min(_typical(self.transfers), _RESOLUTION * self.least_round_s / size)
            earlier = () if self.is_probed else self.transfers  # a probe is a rough guide
            self.transfers = _with(earlier, max(sending_s / size, least_s))
        self.size, self.is_probed = size, times.is_probe
        self.overheads_due = max(self.overheads_due - 1, 0)

    def _exposed_s(self, wire: Wire, buckets: int, backward_s: float) -> float:
        each_s = self.latency_s + self.transfer_s(wire) / buckets
        return max(each_s, buckets * each_s - backward_s * (buckets - 1) / buckets)
