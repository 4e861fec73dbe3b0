"""Reads a stream's shards from any position: by a saved state, or else by skipping."""

import contextlib
import copy
import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from flodl_py._localsgd.lease import SPAN, SavedState, span_of
from flodl_py._localsgd.ranges import Ranges, within
from flodl_py._training.seeding import seeded
from flodl_py._training.stream_shards import Stream
from flodl_py._training.stream_state import as_text, decode, digest_of, is_stateful

_HEAD_SAMPLES = 8
_PROBED_SHARDS = 4  # in case the first are empty
_KEPT_STARTS = 4
_NOTHING = object()


class Epoch(NamedTuple):
    seed: int
    number: int


class _Start(NamedTuple):
    """How a shard began, for a stream that may not begin so again."""

    digests: list[int]
    samples: list[Any]
    state: Any  # after those samples, if it has one


class ShardReader:
    """It has one shard open at a time."""

    def __init__(self, stream: Stream, epoch: Epoch) -> None:
        self.shard = -1
        self.offset = 0
        self.has_ended = False
        self.spent_s = 0.0  # on the open shard, which is what reading it again would take
        self._stream = stream
        self._epoch = epoch
        self._samples: Iterator[Any] = iter(())
        self._owners: tuple[Any, Any] = (None, None)  # the dataset and its iterator, if stateful
        self._ahead = 0  # the offset that they stand at, if it is past `offset`
        self._starts: dict[int, _Start] = {}
        self._sends_state = True
        # Never more than a batch, since a stream may wait for the training, or reuse a buffer.
        self._head = min(stream.batch_size or 1, _HEAD_SAMPLES)

    @property
    def position(self) -> int:
        return self.shard * SPAN + self.offset

    def leave(self, left_at: Ranges) -> None:
        """A dataset may go on from where it was left, so all ranks leave it at the same place."""
        if self.shard >= 0 and not self._stream.can_reopen:
            for _, stop in within(span_of(self.shard), left_at):
                self.skip_to(stop)

    def probe(self, lane: int) -> list[int]:
        """Digests of the first samples. None of them is lost."""
        stream = self._stream
        if not stream.can_reopen:
            self._open_first(lane)
            return self._starts[lane].digests
        shards = [lane] if stream.is_by_worker else range(min(stream.count, _PROBED_SHARDS))
        with seeded((), *self._epoch):  # so that random changes to a sample are the same
            samples = chain.from_iterable(stream.open(each, self._epoch.number) for each in shards)
            return [digest_of(sample) for sample in islice(samples, _HEAD_SAMPLES)]

    def must_start_over(self, position: int, states: Iterable[SavedState]) -> bool:
        is_behind = position // SPAN == self.shard and position < self.position
        return is_behind and not (self._best(position, states) or any(self._owners))

    def go_before(self, position: int, states: Iterable[SavedState]) -> None:
        """To as near `position` as can be had without reading."""
        shard, saved = position // SPAN, self._best(position, states)
        is_on_the_way = shard == self.shard and self.position <= position
        if is_on_the_way and not (saved and saved.position > self.position + _HEAD_SAMPLES):
            return
        if shard > self.shard >= 0 and not self._stream.can_reopen:
            self.skip_to((self.shard + 1) * SPAN)  # what it does at its end prepares the next pass
        if saved:
            self._open(shard, saved.position % SPAN, decode(saved.data))
        elif self._stream.can_reopen:
            self._open(shard)
        elif not (start := self._starts.get(shard)):
            self._open_first(shard)
        elif start.state is not None:
            self._open(shard, len(start.samples), copy.deepcopy(start.state))
            self._put_back(copy.deepcopy(start.samples))
        else:
            self._open_again(shard, position % SPAN, start)

    def skip_to(self, position: int, deadline: float = float("inf")) -> bool:
        """Returns whether it is there, or at the shard's end."""
        while self.position < position and not self.has_ended:
            if time.monotonic() > deadline:
                return False
            self.read(min(position - self.position, self._head))
        return True

    def read(self, count: int) -> list[Any]:
        began = time.monotonic()
        samples = [] if self.has_ended else list(islice(self._samples, count))
        self.offset += len(samples)
        self.has_ended = len(samples) < count
        self.spent_s += time.monotonic() - began
        return samples

    def state(self) -> tuple[int, str] | None:
        """The position, and the text of the state there."""
        if self.has_ended or self.offset < self._ahead or not self._sends_state:
            return None
        text = as_text(self._state()) if any(self._owners) else None
        self._sends_state = text is not None
        return (self.position, text) if text else None

    def _state(self) -> list[Any]:
        return [owner[0].state_dict() if owner else None for owner in self._owners]

    def _best(self, position: int, states: Iterable[SavedState]) -> SavedState | None:
        fitting = (s for s in states if position - position % SPAN <= s.position <= position)
        return max(fitting, key=lambda state: state.position, default=None)

    def _open(self, shard: int, offset: int = 0, state: Any = (None, None)) -> None:
        """In torchdata's order: the dataset's state is loaded before it makes an iterator."""
        stream = self._stream
        dataset: Any = stream.open(shard, self._epoch.number)

        def starting(*owners: object) -> contextlib.AbstractContextManager[None]:
            """A shard that shuffles as it starts must do so alike. Plain streams may differ."""
            is_seeded = stream.can_reopen or any(map(is_stateful, owners))
            return seeded((), *self._epoch, shard) if is_seeded else contextlib.nullcontext()

        with starting(dataset):
            if state[0] is not None:
                dataset.load_state_dict(state[0])
            samples: Any = iter(dataset)
            if state[1] is not None:
                samples.load_state_dict(state[1])

        def rest() -> Iterator[Any]:
            with starting(dataset, samples):
                first = next(samples, _NOTHING)
            if first is not _NOTHING:
                yield first
                while (sample := next(samples, _NOTHING)) is not _NOTHING:
                    yield sample

        # In tuples, since a dataset's truth would be its length.
        owners = [
            (each,) if stream.trusts_state and is_stateful(each) else None
            for each in (dataset, None if samples is dataset else samples)
        ]
        self._owners, self._samples = (owners[0], owners[1]), rest()
        self.shard, self.offset, self._ahead = shard, offset, offset
        self.has_ended, self.spent_s = False, 0.0

    def _put_back(self, samples: list[Any]) -> None:
        self._samples = chain(samples, self._samples)
        self._ahead, self.offset, self.has_ended = self.offset, self.offset - len(samples), False

    def _open_first(self, shard: int) -> None:
        self._open(shard)
        head = self.read(self._head)
        start = _Start(list(map(digest_of, head)), [], None)
        if any(self._owners) and not self.has_ended:
            with contextlib.suppress(TypeError, RuntimeError, copy.Error):  # it is then skipped to
                start = _Start(start.digests, *copy.deepcopy((head, self._state())))
        self._starts = dict([*self._starts.items(), (shard, start)][-_KEPT_STARTS:])
        self._put_back(head)

    def _open_again(self, shard: int, offset: int, start: _Start) -> None:
        """If it does not repeat itself, what is gone stays gone, and it goes on as it was."""
        before = self._samples if shard == self.shard else None
        self._open(shard)
        head = self.read(self._head)
        self._put_back(head)
        if before and list(map(digest_of, head)) != start.digests:
            self._samples, self.offset = chain(head, before), offset
