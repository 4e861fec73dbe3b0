"""Divides a rank's lease among its data workers, and takes their batches in turn."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

from torch.utils.data import DataLoader

from flodl_py._localsgd.lease import SPAN, Lease, first_shards, open_shards, span_of, spans_of
from flodl_py._localsgd.ranges import Ranges, union, within, without
from flodl_py._training.lane import Answer, Lane, Request, start_lane
from flodl_py._training.loaders import loader_like
from flodl_py._training.shard_reader import Epoch
from flodl_py._training.stream_shards import Stream, unchanged

_MOST_LANES = 32  # each adds a range or two to a report
_REMEMBERED_RANGES = 256


@dataclass
class _Plan:
    """What one lane is to read. Its answers may be to an older one."""

    ranges: Ranges = ()  # that it has not delivered
    given: Ranges = ()  # since it last restarted
    version: int = 0
    restarts: int = 0
    idle_at: int = 0  # the version of which it has said that it has no more

    @property
    def is_idle(self) -> bool:
        return not self.ranges or self.idle_at == self.version

    def restart(self) -> None:
        self.given, self.version, self.restarts = self.ranges, self.version + 1, self.restarts + 1

    def add(self, ranges: Ranges) -> None:
        self.ranges, self.version = union(self.ranges, ranges), self.version + 1
        if within(ranges, self.given) or len(self.given) > _REMEMBERED_RANGES:
            self.restart()
        self.given = union(self.given, ranges)


class _Requests:
    """The loader's sampler. It is apart, so that no cycle keeps the workers alive."""

    def __init__(self, count: int) -> None:
        self.plans = [_Plan() for _ in range(count)]
        self.unprobed: set[int] = set()
        self.epoch = Epoch(0, 0)
        self.left_at: Ranges = ()
        self.lease = Lease()
        self.is_last = self.is_endless = False

    def __iter__(self) -> Iterator[Request]:
        for lane in cycle(range(len(self.plans))):  # as the loader goes round its workers
            plan, probes = self.plans[lane], lane in self.unprobed
            self.unprobed.discard(lane)
            spans = spans_of(plan.ranges) if self.lease.states else ()
            states = tuple(
                state
                for state in self.lease.states
                if any(a <= state.position < b for a, b in spans)
            )
            yield Request(
                lane,
                self.epoch,
                self.left_at,
                probes,
                plan.version,
                plan.restarts,
                plan.ranges,
                states,
                self.is_last,
                self.lease.compares,
                self.is_endless,
            )


class Lanes:
    def __init__(self, loader: DataLoader[Any], stream: Stream) -> None:
        self.stream = stream
        most = stream.workers if stream.is_by_worker else min(stream.count, _MOST_LANES)
        workers = min(stream.workers, most)
        self.count = max(workers, 1)
        self._prefetched = (loader.prefetch_factor or 0) * (stream.batch_size or 1)
        self._requests = _Requests(self.count)
        self._spare: Ranges = ()  # of the lease, and in no lane yet
        self._lane = Lane(stream)
        self._loader = loader_like(
            loader,
            self._lane,
            sampler=self._requests,
            batch_size=None,
            collate_fn=unchanged,
            num_workers=workers,
            worker_init_fn=partial(start_lane, loader.worker_init_fn),
        )
        self._answers: Iterator[tuple[Any, Answer]] | None = None

    def begin_epoch(self, epoch: Epoch, stream: Stream, left_at: Ranges) -> list[int]:
        """Returns digests of the stream's first samples."""
        requests, self._spare = self._requests, ()
        self.stream = self._lane.stream = stream
        requests.epoch, requests.left_at = epoch, left_at
        requests.plans = [_Plan() for _ in range(self.count)]
        asked = range(self.count if stream.is_by_worker else 1)
        requests.unprobed = set(asked)
        heads: dict[int, list[int]] = {}
        while len(heads) < len(asked):
            _, answer = self._next_answer()
            if answer.head is not None:
                heads[answer.lane] = answer.head
        return [digest for lane in asked for digest in heads[lane]]

    def follow(self, lease: Lease, ranges: Ranges, *, is_endless: bool) -> None:
        """From now on, `ranges` of the lease are what is left to read."""
        requests = self._requests
        requests.lease, requests.is_endless = lease, is_endless
        for plan in requests.plans:
            plan.ranges = within(plan.ranges, ranges)
        self._spare = without(ranges, union(*(plan.ranges for plan in requests.plans)))
        for plan in requests.plans:  # a lane that has a shard open should go on with it
            if own := within(self._spare, spans_of(plan.given)):
                self._give(plan, own)

    def answers(self) -> Iterator[tuple[Any, Answer]]:
        """Those that still hold, until no lane has any more."""
        requests = self._requests
        while True:
            self._assign()
            if all(plan.is_idle for plan in requests.plans):
                return
            value, answer = self._next_answer()
            plan = requests.plans[answer.lane]
            if answer.restarts != plan.restarts:
                continue
            if without(answer.read, plan.ranges):  # some of it has gone to another rank
                plan.restart()
                continue
            plan.ranges = without(plan.ranges, union(answer.read, answer.empty))
            if not (answer.read or answer.is_seeking):
                plan.idle_at = answer.version
            yield value, answer

    def _next_answer(self) -> tuple[Any, Answer]:
        if self._answers is None:
            self._answers = iter(self._loader)
        return next(each for each in self._answers if each[1].epoch == self._requests.epoch)

    def _give(self, plan: _Plan, ranges: Ranges) -> None:
        plan.add(ranges)
        self._spare = without(self._spare, ranges)

    def _assign(self) -> None:
        requests = self._requests
        if self._spare and self.count == 1:
            self._give(requests.plans[0], self._spare)
        while self._spare and self.stream.is_by_worker:
            shard = self._spare[0][0] // SPAN
            self._give(requests.plans[shard % self.count], within(span_of(shard), self._spare))
        if self._spare:
            self._assign_in_runs()
        if requests.is_last != (is_last := requests.lease.is_last and not self._spare):
            requests.is_last = is_last
            for plan in requests.plans:
                plan.version += 1

    def _assign_in_runs(self) -> None:
        """Only as lanes come to need them, or what they have read would lie in many ranges."""
        plans, length = self._requests.plans, self._requests.lease.length
        ahead = 1 + (self._prefetched // length if length else 0)
        for held, _, plan in sorted(
            (0 if plan.is_idle else open_shards(spans_of(plan.ranges)), number, plan)
            for number, plan in enumerate(plans)
        ):
            if self._spare and held <= ahead:
                spans = spans_of(self._spare)
                count = min(ahead, -(-open_shards(spans) // self.count))
                self._give(plan, within(self._spare, first_shards(spans, count)))
