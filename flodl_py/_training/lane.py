"""Makes a stream's batches from the positions that it is given, as a rule in a data worker."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from flodl_py._localsgd.lease import SPAN, SavedState, begun, span_of
from flodl_py._localsgd.ranges import Ranges, union, within, without
from flodl_py._training.shard_reader import Epoch, ShardReader
from flodl_py._training.stream_shards import Stream
from flodl_py._training.stream_state import digest_of

SEEK_S = 2.0  # after which the rank attends a window, so that it is not taken to have stalled


@dataclass(frozen=True)
class Request:
    lane: int
    epoch: Epoch
    left_at: Ranges
    probes: bool = False
    version: int = 0
    restarts: int = 0  # as it grows, the lane forgets what it has read of `ranges`
    ranges: Ranges = ()
    states: tuple[SavedState, ...] = ()
    is_last: bool = False
    compares: bool = False
    is_endless: bool = False


@dataclass
class Answer:
    lane: int
    epoch: Epoch
    version: int
    restarts: int
    head: list[int] | None = None
    read: Ranges = ()  # the batch's positions, if there is one
    empty: Ranges = ()  # positions that will give no batch
    lengths: list[int] = field(default_factory=list)  # of the shards that have ended
    state: tuple[int, str] | None = None
    contents: int | None = None
    is_seeking: bool = False
    is_far_back: bool = False  # it was sent to a position that is slow to get back to


class Lane(Dataset[tuple[Any, Answer]]):
    """Each data worker has a copy, and is sent requests in the place of indices."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._reader = ShardReader(stream, Epoch(0, 0))
        self._epoch: Epoch | None = None
        self._restarts = 0
        self._done: Ranges = ()
        self._held: list[Any] = []  # for the next batch, which may go on in another shard
        self._held_at: Ranges = ()

    def __getitem__(self, request: Request) -> tuple[Any, Answer]:
        answer = Answer(request.lane, request.epoch, request.version, request.restarts)
        if (request.epoch, request.restarts) != (self._epoch, self._restarts):
            if request.epoch != self._epoch:
                self._reader.leave(request.left_at)
                self._reader = ShardReader(self.stream, request.epoch)
            self._epoch, self._restarts = request.epoch, request.restarts
            self._done, self._held, self._held_at = (), [], ()
        if request.probes:
            answer.head = self._reader.probe(request.lane)
            return None, answer
        self._fill(request, answer)
        is_short = len(self._held) < (self.stream.batch_size or 1)
        if not self._held or (is_short and (answer.is_seeking or not request.is_last)):
            return None, answer
        samples, places, self._held, self._held_at = self._held, self._held_at, [], ()
        if is_short and self.stream.drops_last:
            answer.empty = union(answer.empty, places)
            return None, answer
        answer.read, answer.state = places, self._reader.state()
        if request.compares:
            answer.contents = sum(map(digest_of, samples))
        return self.stream.collate(samples if self.stream.batch_size else samples[0]), answer

    def _fill(self, request: Request, answer: Answer) -> None:
        reader, size = self._reader, self.stream.batch_size or 1
        deadline = float("inf") if request.is_endless else time.monotonic() + SEEK_S
        self._done = within(self._done, request.ranges)
        while len(self._held) < size and (left := without(request.ranges, self._done)):
            start, stop = (within(span_of(reader.shard), left) or begun(left) or left)[0]
            end = (start // SPAN + 1) * SPAN
            if reader.spent_s > SEEK_S and reader.must_start_over(start, request.states):
                answer.is_far_back = True
                if request.is_endless:  # a step cannot wait, so the rank would be left out
                    self._give_up(answer, start, min(stop, reader.position))
                    continue
            reader.go_before(start, request.states)
            if not reader.skip_to(start, deadline):
                answer.is_seeking = True
                return
            samples = reader.read(min(size - len(self._held), min(stop, end) - start))
            places = ((start, start + len(samples)),)
            self._held += samples
            self._held_at, self._done = union(self._held_at, places), union(self._done, places)
            if reader.has_ended:
                answer.lengths.append(reader.offset)
                self._give_up(answer, reader.position, end)

    def _give_up(self, answer: Answer, start: int, stop: int) -> None:
        answer.empty = union(answer.empty, [(start, stop)])
        self._done = union(self._done, [(start, stop)])


def start_lane(theirs: Callable[[int], object] | None, number: int) -> None:
    """The dataset must see itself in `get_worker_info`, and must not divide a shard again."""
    info = get_worker_info()
    assert info and isinstance(info.dataset, Lane)
    stream = info.dataset.stream
    alone = {} if stream.is_by_worker else {"id": 0, "num_workers": 1}
    for name, value in {"dataset": stream.dataset, **alone}.items():
        object.__setattr__(info, name, value)  # it is frozen
    if theirs:
        theirs(number)
