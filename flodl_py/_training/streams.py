"""Batches of an iterable dataset: those of the rank's lease, and what to report of them."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace
from torch.utils.data import DataLoader

from flodl_py._base.logs import get_logger
from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.lease import (
    SPAN,
    Identity,
    Lease,
    SavedState,
    Status,
    StreamReport,
    pack,
    spans_of,
)
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.ranges import Ranges, length, union, within, without
from flodl_py._localsgd.sampling import Sampling
from flodl_py._localsgd.shards import Shards
from flodl_py._training.batch_rows import Batch, samples_in
from flodl_py._training.lane import Answer
from flodl_py._training.lanes import Lanes
from flodl_py._training.loaders import iterate, options_of
from flodl_py._training.shard_reader import Epoch
from flodl_py._training.stream_shards import stream_of
from flodl_py._training.stream_state import encode
from flodl_py.errors import ConfigError

_REPORT_BYTES = 1400
_MOST_REPORTED_RANGES = 96


class IterableBatches:
    """For the members of an inner group. Each reads its own stream, and nothing is leased."""

    is_divisible = False
    digest = 0

    def __init__(self, loader: DataLoader[Any], members: int) -> None:
        self.sampling = Sampling("iterable")
        self.seed = 0
        self.profile = RankProfile((loader.batch_size or 1) * members)
        self.rhythm: tuple[int, int | None] = self.profile.batch, None
        self.cursor = Cursor()
        self.is_endless = False  # the stream starts over when it ends
        self._members = members
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    def begin_epoch(self, seed: int, epoch: int) -> None:
        self._batches = None

    def refresh(self) -> None:
        self.profile = replace(self.profile, batch=(self._loader.batch_size or 1) * self._members)
        self.rhythm = self.profile.batch, None

    def indices(self, places: list[int]) -> list[int]:
        return places

    def take(self, cursor: Cursor) -> Batch | None:
        for _ in range(2):
            if self._batches is None:
                self._batches = iterate(self._loader)
            for value in self._batches:
                return Batch(value, self._members * samples_in(value, self._loader.batch_size))
            if not self.is_endless:
                self._batches = iter(())
                return None
            self._batches = None
        raise _gives_no_batch()

    def shards(self) -> Shards | None:
        return None

    def stream_report(self, batches: int) -> StreamReport | None:
        return None

    def close(self) -> None:
        self._batches = None


class LeasedBatches(IterableBatches):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader, 1)
        prefetch = loader.num_workers * (loader.prefetch_factor or 0)
        self.profile = replace(self.profile, prefetch=prefetch)
        self._dataset = loader.dataset
        self._marks = stream_of(loader).marks()  # now, since a dataset may count what it yields
        self._lanes: Lanes | None = None
        self._setup: object = None
        self._lengths = (0, 0)  # how many shards it has seen the end of, and their samples
        self._reports = 0
        self._has_warned = False
        self._begin(Epoch(0, 0))

    def begin_epoch(self, seed: int, epoch: int) -> None:
        if self._epoch != (seed, epoch):
            self._begin(Epoch(seed, epoch))

    def _begin(self, epoch: Epoch) -> None:
        self._epoch = epoch
        self._identity: Identity | None = None
        self._status: Status = "reading"
        self._lease: Lease | None = None  # that the lanes follow
        self._taken: deque[Answer] = deque()  # of the batches that may not be committed yet
        self._empty: Ranges = ()
        self._has_overrun = False
        self._last = 0  # the position after the last that it has read

    def take(self, cursor: Cursor) -> Batch | None:
        self.cursor = cursor
        try:
            lanes = self._opened()
            if cursor.lease != self._lease or cursor.batches != len(self._taken):
                self._follow(lanes, cursor)
            batch = self._next(lanes)
            return self._run_on(lanes) if batch is None and self.is_endless else batch
        except BaseException:
            self.close()  # an iterator that has raised gives no more, and would seem to have ended
            raise

    def shards(self) -> Shards | None:
        return Shards()

    def stream_report(self, batches: int) -> StreamReport | None:
        """Of the last `batches` that it has given."""
        if self.is_endless and not self._identity:
            self._opened()
        if not (self._identity and self._lanes):
            return None
        taken = list(self._taken)[-batches:] if batches else []
        read = union(*(answer.read for answer in taken))
        ranges = union(read, self._empty)
        if len(ranges) > _MOST_REPORTED_RANGES:  # the ends of shards whose samples wait for a batch
            ranges = union(read, within(self._empty, spans_of(read)))
        digested = [answer for answer in taken if answer.contents is not None]
        report = StreamReport(
            self._epoch.number,
            self._identity,
            self._status,
            self._lanes.count,
            self._lanes.stream.batch_size or 1,
            -(-self._lengths[1] // (self._lengths[0] or 1)),
            length(read),
            pack(ranges),
            (),
            (
                sum(length(answer.read) for answer in digested),
                sum(answer.contents or 0 for answer in digested) % 2**64,
            ),
            self._has_overrun,
        )
        room = _REPORT_BYTES - len(msgspec.msgpack.encode(report))
        return replace(report, states=self._states(taken, room))

    def close(self) -> None:
        self._lanes = self._lease = None  # which ends the data workers

    def _opened(self) -> Lanes:
        """A rank learns which stream it has by reading the start of it."""
        if self._lanes and self._identity:
            return self._lanes
        loader, stream = self._loader, stream_of(self._loader)
        if loader.dataset is not self._dataset:
            self._dataset, self._marks = loader.dataset, stream.marks()
        setup = [id(self._dataset), stream.count, stream.batch_size, options_of(loader)]
        is_kept = setup == self._setup and (loader.persistent_workers or not stream.workers)
        if not (self._lanes and is_kept):
            self._lanes = None  # the old workers end before the new ones start
            self._lanes, self._setup = Lanes(loader, stream), setup
        head = self._lanes.begin_epoch(self._epoch, stream, self.cursor.left_at)
        digest = xxhash.xxh3_64_intdigest(repr((head, stream.count, self._marks)).encode())
        self._identity = self._identity or Identity(digest, head[0] if head else 0, stream.count)
        return self._lanes

    def _follow(self, lanes: Lanes, cursor: Cursor) -> None:
        """After a window, or after its work was dropped."""
        while len(self._taken) > cursor.batches:
            self._taken.popleft()
        lease = self._lease = cursor.lease
        self._has_overrun = False
        self._empty = within(self._empty, spans_of(within(lease.ranges, self._empty)))
        lanes.follow(lease, self._unread(lease.ranges), is_endless=self.is_endless)

    def _unread(self, ranges: Ranges) -> Ranges:
        return without(ranges, union(self._empty, *(answer.read for answer in self._taken)))

    def _next(self, lanes: Lanes) -> Batch | None:
        for value, answer in lanes.answers():
            if answer.empty:
                self._empty = union(self._empty, answer.empty)
                count, samples = self._lengths
                self._lengths = count + len(answer.lengths), samples + sum(answer.lengths)
            if answer.is_far_back:
                self._warn_of_going_back()
            if answer.read:
                self._taken.append(answer)
                self._status, self._last = "reading", answer.read[-1][1]
                if lanes.stream.batch_size:
                    return Batch(value, length(answer.read))
                return Batch(value, samples_in(value, self._loader.batch_size))
            if answer.is_seeking:
                self._status = "seeking"
                return None
        self._status = "reading" if self.is_endless else "dry"
        return None

    def _run_on(self, lanes: Lanes) -> Batch:
        """A step cannot wait for a lease. What is read instead may be read by another rank too."""
        assert self._lease
        self._has_overrun = True
        start, count = self._last, lanes.stream.count
        for _ in range((lanes.stream.batch_size or 1) + 1):  # a pass may have a single sample
            stop = (start // SPAN + count + 1) * SPAN
            ranges = union(self._lease.ranges, [(self._last, stop)])
            lanes.follow(self._lease, self._unread(ranges), is_endless=True)
            if batch := self._next(lanes):
                return batch
            start = stop - SPAN
        raise _gives_no_batch()

    def _states(self, taken: list[Answer], room: int) -> tuple[SavedState, ...]:
        """If not all fit, they take turns. An older one is as right, only slower to go on from."""
        newest = {state[0] // SPAN: state for answer in taken if (state := answer.state)}
        ended = {start // SPAN for start, _ in self._empty}
        texts = deque(state for shard, state in newest.items() if shard not in ended)
        self._reports += 1
        texts.rotate(self._reports)
        found = []
        for position, text in texts:
            if (data := encode(text)) and len(data) + 16 <= room:
                found.append(SavedState(position, data))
                room -= len(data) + 16
        return tuple(found)

    def _warn_of_going_back(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            outcome = "so they are left out" if self.is_endless else "which takes long"
            get_logger("training").warning(
                "to get back to the samples of a lost window, the stream must be read again from "
                f"its start, {outcome}; give it state_dict and load_state_dict, or smaller shards",
                dataset=type(self._dataset).__name__,
            )


def _gives_no_batch() -> ConfigError:
    return ConfigError(
        "The stream gives no batch when it is started over. Let its __iter__ begin anew each time."
    )
