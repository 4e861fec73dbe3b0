"""The order of a sampler that draws in a way of its own, found by running it on every rank."""

import contextlib
from collections.abc import Iterator, Sized
from itertools import chain, islice, zip_longest
from typing import Any

import msgspec
import numpy as np
import xxhash

from flodl_py._base.logs import get_logger
from flodl_py._localsgd.sampling import Sampling
from flodl_py._training.seeding import Survey, seeded
from flodl_py.errors import FlodlError

HELD_SAMPLES = 2**22  # more than all ranks' queues span, so none has to look further back
_CHUNK_SAMPLES = 2**16
_ENDLESS_SAMPLES, _ENDLESS_PASSES = 2**20, 8  # past both, a sampler is taken to have no end
_MISSING = object()


class Listed:
    """An epoch that has been read to its end."""

    def __init__(self, items: list[Any]) -> None:
        self.size = len(items)
        self.digest = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(items, enc_hook=_plain))
        is_whole_numbers = all(type(item) is int and abs(item) < 2**63 for item in items)
        self._items = np.array(items, np.int64) if is_whole_numbers else items

    def at(self, places: list[int]) -> list[Any]:
        if isinstance(self._items, list):
            return [self._items[place] for place in places]
        return list(self._items[places].tolist())


class CustomOrder:
    """An item is an index, or with `is_batched` a whole batch of them."""

    def __init__(self, sampler: Any, dataset: object, *, is_batched: bool) -> None:
        self.sampler = sampler
        self._is_batched = is_batched
        self._next_epoch = 0
        self._remembers: bool | None = None  # whether a draw changes the next, once one is made
        self._endless: tuple[Iterator[Any], int] | None = None  # and the items in an epoch
        self.replicas = 1
        self.sampling = Sampling("custom batch" if is_batched else "custom", 0)
        self.measure(dataset)

    def measure(self, dataset: object) -> None:
        """The size, as far as it can be told without a draw."""
        self._dataset = dataset
        survey = Survey(self.sampler, self._dataset)
        self._samples = len(self._dataset) if isinstance(self._dataset, Sized) else 0
        self._declared = 0
        for _ in self._as_each_replica(survey):
            # A wrapper has a `__len__` even if what it wraps has none.
            with seeded(survey.generators, 0), contextlib.suppress(TypeError, NotImplementedError):
                self._declared += len(self.sampler)
        self.sampling = Sampling(self.sampling.kind, self._declared or self._samples)

    def begin_epoch(self, seed: int, epoch: int) -> None:
        """Before the script's own `set_epoch`, if it has one."""
        while self._next_epoch < epoch and self._remembers is not False:
            self._set_epoch(seed, self._next_epoch)
            self.of_epoch(seed, self._next_epoch)
        self._set_epoch(seed, epoch)

    def of_epoch(self, seed: int, epoch: int) -> "Listed | Unlisted":
        if self._remembers and epoch < self._next_epoch - 1:
            raise FlodlError(
                f"The {type(self.sampler).__name__} changes as it draws, so it cannot draw epoch "
                f"{epoch} again. Let its __iter__ work on a copy, and take the epoch by set_epoch."
            )
        before = Survey(self.sampler, self._dataset)
        batch = max(self._samples // (self._declared or 1), 1) if self._is_batched else 1
        drawn: Listed | Unlisted
        if self._declared * batch > HELD_SAMPLES and self.replicas == 1:
            drawn = Unlisted(self, (seed, epoch), self._declared, -(-_CHUNK_SAMPLES // batch))
        else:
            drawn = Listed(self._read(before, seed, epoch))
        after = Survey(self.sampler, self._dataset)
        has_changed = after.digest != before.digest or after.has_iterator
        self._remembers = bool(self._remembers or self._endless or has_changed)
        self._next_epoch = epoch + 1
        return drawn

    @property
    def can_start_over(self) -> bool:
        return self._remembers is False

    def items(self) -> Iterator[Any]:
        # Copied, since a sampler may fill one list again and again.
        return map(list, self.sampler) if self._is_batched else iter(self.sampler)

    def generators(self) -> list[Any]:
        return Survey(self.sampler, self._dataset).generators

    def _set_epoch(self, seed: int, epoch: int) -> None:
        survey = Survey(self.sampler, self._dataset)
        with seeded(survey.generators, seed, epoch, -1):
            for each in survey.objects:
                if callable(getattr(each, "set_epoch", None)):
                    each.set_epoch(epoch)

    def _as_each_replica(self, survey: Survey) -> Iterator[None]:
        """A sampler that was written for DDP gives one rank's part, but the run needs them all."""
        counts = [(vars(each), _replicas_of(vars(each))) for each in survey.objects]
        sharded = [(fields, fields["rank"]) for fields, count in counts if count > 1]
        self.replicas = max((count for _, count in counts), default=1)
        try:
            for rank in range(self.replicas):
                for fields, _ in sharded:
                    fields["rank"] = rank
                yield
        finally:
            for fields, own in sharded:
                fields["rank"] = own

    def _read(self, survey: Survey, seed: int, epoch: int) -> list[Any]:
        if not self._endless:
            parts, sources = [], []
            for _ in self._as_each_replica(survey):
                with seeded(survey.generators, seed, epoch):
                    sources.append(self.items())
                    parts.append(self._read_to_the_end(sources[-1]))
            items = _interleaved([part for part, _ in parts])
            if all(has_ended for _, has_ended in parts):
                return self._without_padding(items)
            batch = max(len(items[0]), 1) if self._is_batched else 1
            size = self._declared or -(-(self._samples or _ENDLESS_SAMPLES) // batch)
            self._endless = chain(items, chain.from_iterable(zip(*sources, strict=False))), size
            get_logger("training").info("the sampler has no end, so it is cut", an_epoch=size)
        with seeded(survey.generators, seed, epoch, 1):
            return list(islice(*self._endless))

    def _read_to_the_end(self, source: Iterator[Any]) -> tuple[list[Any], bool]:
        """And whether it has one."""
        items: list[Any] = []
        samples, most = 0, max(_ENDLESS_SAMPLES, _ENDLESS_PASSES * self._samples)
        while samples <= most or len(items) <= 2 * self._declared:
            if not (chunk := list(islice(source, 1024))):
                return items, True
            items += chunk
            samples += sum(map(len, chunk)) if self._is_batched else len(chunk)
        return items, False

    def _without_padding(self, items: list[Any]) -> list[Any]:
        """DDP's samplers repeat their first items, to give every rank as many."""
        extra = len(items) - self._samples
        if self._is_batched or not 0 < extra < self.replicas:
            return items
        is_padded = Listed(items[-extra:]).digest == Listed(items[:extra]).digest
        return items[:-extra] if is_padded else items


class Unlisted:
    """An epoch that is too long to hold. It is read in chunks, and the oldest are let go."""

    def __init__(self, order: CustomOrder, key: tuple[int, int], size: int, chunk: int) -> None:
        self.size = size
        self._order, self._key, self._chunk = order, key, chunk
        self._generators = order.generators()
        self._source: Iterator[Any] = iter(())
        self._chunks: dict[int, Listed] = {}
        self._count = 0  # of the chunks that have been read
        self.digest = self._chunk_at(0).digest

    def at(self, places: list[int]) -> list[Any]:
        spots = (divmod(place, self._chunk) for place in places)
        return [self._chunk_at(number).at([place])[0] for number, place in spots]

    def _chunk_at(self, number: int) -> Listed:
        if number < self._count and number not in self._chunks:
            self._count, self._chunks = 0, {}
        while self._count <= number:
            wanted = min(self._chunk, self.size - self._count * self._chunk)
            with seeded(self._generators, *self._key, self._count):
                self._source = self._source if self._count else self._order.items()
                items = list(islice(self._source, wanted))
            if len(items) < wanted:
                raise FlodlError(
                    f"The {type(self._order.sampler).__name__} has a length of {self.size}, but "
                    f"ended after {self._count * self._chunk + len(items)}. Correct its __len__."
                )
            if self._count > number - HELD_SAMPLES // _CHUNK_SAMPLES or self._is_kept_whole:
                self._chunks[self._count] = Listed(items)
            self._count += 1
        if not self._is_kept_whole:
            for old in [
                n for n in self._chunks if n < self._count - HELD_SAMPLES // _CHUNK_SAMPLES
            ]:
                del self._chunks[old]
        return self._chunks[number]

    @property
    def _is_kept_whole(self) -> bool:
        return not self._order.can_start_over


def _replicas_of(fields: dict[str, Any]) -> int:
    count = fields.get("num_replicas", fields.get("world_size"))
    return count if type(count) is int and type(fields.get("rank")) is int else 1


def _interleaved(parts: list[list[Any]]) -> list[Any]:
    if len(parts) == 1:
        return parts[0]
    rows = zip_longest(*parts, fillvalue=_MISSING)
    return [item for row in rows for item in row if item is not _MISSING]


def _plain(value: Any) -> Any:
    """For a digest. The text of an unknown object may hold its address."""
    if isinstance(value, range):
        return value.start, value.stop, value.step
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
