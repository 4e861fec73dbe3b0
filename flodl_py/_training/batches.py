"""Batches for the positions that the ledger gives this rank, made as the user's loader would."""

from collections import deque
from collections.abc import Iterator, Sized
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.ranges import Ranges, length, positions
from flodl_py._localsgd.sampling import Sampling
from flodl_py._localsgd.shards import Shards, StreamReport
from flodl_py._training.batch_rows import Batch
from flodl_py._training.custom_order import HELD_SAMPLES, CustomOrder
from flodl_py._training.loaders import is_plain, loader_like, options_of
from flodl_py._training.order import Drawn, Order, is_a, known_order, seed_of
from flodl_py._training.streams import IterableBatches, LeasedBatches
from flodl_py._training.subsets import digest_of_subsets
from flodl_py.errors import ConfigError

__all__ = ["Batch", "IndexedBatches", "IterableBatches", "Place", "batches_of"]


class Place(NamedTuple):
    """In an inner group, whose batch is made of one from each member."""

    member: int
    members: int


_ALONE = Place(0, 1)


def batches_of(loader: object, place: Place | None = None) -> "IndexedBatches | IterableBatches":
    if not isinstance(loader, DataLoader):
        raise ConfigError(
            f"loader must be a torch.utils.data.DataLoader, but is a {type(loader).__name__}."
        )
    if isinstance(loader.dataset, IterableDataset):
        return IterableBatches(loader, place.members) if place else LeasedBatches(loader)
    if not is_plain(loader):
        raise ConfigError(
            f"A {type(loader).__name__} makes its batches in a way of its own, which cannot be "
            "shared out. Pass a plain DataLoader."
        )
    return IndexedBatches(loader, place)


class IndexedBatches:
    """A position is a sample, or a whole batch if the script's own batch sampler has made it."""

    def __init__(self, loader: DataLoader[Any], place: Place | None) -> None:
        self.profile = RankProfile(1)
        self.cursor = Cursor()  # what `take` was last given
        self.is_endless = False  # positions run on from one epoch into the next
        self._place = place or _ALONE
        self._theirs = loader
        self._ours: DataLoader[Any] | None = None
        self._batches: Iterator[Any] | None = None
        self._planned: deque[Ranges] = deque()  # asked of the loader, and not yet taken
        self._ran_dry = False
        self._begun: tuple[int, int] | None = None  # the run's seed, and the epoch
        self._drawn: dict[int, Drawn] = {}  # by epoch
        self._custom: CustomOrder | None = None
        self._order, sampler = self._read_the_sampler()
        self.seed = seed_of(sampler, self._order.sampling)
        self._describe(self._order.sampling.size or 0)
        self._subsets = digest_of_subsets(loader.dataset)
        self._setup = self._read_the_setup()
        self.digest = self._digest(0)  # as of the last `refresh`, and so of one epoch

    @property
    def epoch_size(self) -> int:
        return self.profile.usable(self.sampling.size or 0)

    def begin_epoch(self, seed: int, epoch: int) -> None:
        if self._begun != (seed, epoch):
            self._begun, self._drawn = (seed, epoch), {}
            self._order.begin_epoch(seed, epoch)
        self._batches = None
        if not self._theirs.persistent_workers:
            self._ours = None

    def refresh(self) -> None:
        """Read the script's loader again, as it opens."""
        before, old = self._order, (self.digest, self.profile)
        sampling = before.sampling
        self._order, _ = self._read_the_sampler()
        is_custom = self._order is self._custom
        if self._order.sampling != sampling or (is_custom and self._order is not before):
            self._drawn = {}
        if self._begun and is_custom and self._order is not before:
            self._order.begin_epoch(*self._begun)
        # Only a draw tells how long such an epoch is.
        drawn = self._of_pass(0) if self._begun and is_custom else None
        self._describe(drawn.size if drawn else self._order.sampling.size or 0)
        self._subsets = digest_of_subsets(self._theirs.dataset)
        self.digest = self._digest(drawn.digest if drawn else 0)
        setup, self._setup = self._setup, self._read_the_setup()
        if setup != self._setup:
            self.close()  # data workers hold copies
        elif old != (self.digest, self.profile):
            self._batches = None

    def indices(self, places: list[int]) -> list[Any]:
        size = self.epoch_size if self.is_endless else self.sampling.size
        if places and not size:
            raise ConfigError("The loader gives no batch. Check its dataset, and drop_last.")
        found = []
        for number, group in groupby(places, lambda place: place // (size or 1)):
            drawn = self._of_pass(number)
            found += drawn.at([place % (size or 1) % drawn.size for place in group])
        return found

    def take(self, cursor: Cursor) -> Batch | None:
        """The cursor's next batch, if it has one."""
        if (wanted := cursor.batch(0, self.profile.batch)) is None:
            return None
        self.cursor = cursor
        on_course = self._planned[0] == wanted if self._planned else not self._ran_dry
        batches, self._batches = self._batches, None  # an error in the dataset leaves it None
        if batches is None or not on_course:
            self._planned.clear()  # what was prefetched has gone to another rank
            self._ran_dry = False
            batches = iter(self._loader())
        value = next(batches)
        self._planned.popleft()
        self._batches = batches
        return Batch(value, length(wanted))

    def shards(self) -> Shards | None:
        return None

    def stream_report(self, batches: int) -> StreamReport | None:
        return None

    def close(self) -> None:
        self._batches = self._ours = None  # which ends the data workers

    def __iter__(self) -> Iterator[list[int] | int]:
        """As the sampler of our loader, which draws ahead of `take`."""
        batch, batched = self.profile.batch, self._batcher is not None
        member, members = self._place
        while (places := self.cursor.batch(len(self._planned), batch)) is not None:
            self._planned.append(places)
            # With an empty slice the script must still step, so it gets a stand-in of no weight.
            stand_in = range(min(self.profile.least, self.sampling.size or 0))
            indices = self.indices(positions(places) or list(stand_in))
            # A short last batch is evened out by repeats, since DDP scripts count on one shape.
            size = -(-len(indices) // members) * members
            own = [indices[i % len(indices)] for i in range(member, size, members)]
            yield own if batched else own[0]
        self._ran_dry = True

    def _read_the_sampler(self) -> tuple[Order, Any]:
        batcher: Any = self._theirs.batch_sampler
        self._batcher = batcher if is_a(batcher, BatchSampler) else None
        self.is_divisible = batcher is self._batcher
        sampler = self._theirs.sampler if batcher is None else batcher
        sampler = batcher.sampler if self._batcher is not None else sampler
        if self.is_divisible and (known := known_order(sampler)):
            self._custom = None
            return known, sampler
        if self._custom and self._custom.sampler is sampler:
            self._custom.measure(self._theirs.dataset)
        else:
            self._custom = CustomOrder(
                sampler, self._theirs.dataset, is_batched=not self.is_divisible
            )
        return self._custom, sampler

    def _describe(self, size: int) -> None:
        loader, batcher, replicas = self._theirs, self._batcher, self._order.replicas
        batch = 1 if batcher is None else batcher.batch_size
        drops_last = batcher is not None and bool(batcher.drop_last)
        self.sampling: Sampling = replace(self._order.sampling, size=size)
        self.profile = replace(
            self.profile,
            batch=batch * self._place.members,
            drops_last=drops_last,
            prefetch=loader.num_workers * (loader.prefetch_factor or 0),
        )
        own = -(-size // replicas)
        batches = (
            (own // batch if drops_last else -(-own // batch)) if self._custom else len(loader)
        )
        # The samples that a batch stands for in `len(loader)`, by which a scheduler is sized.
        self.rhythm: tuple[int, int | None] = batch * replicas, batches

    def _read_the_setup(self) -> list[object]:
        """All that our loader and its workers are made from."""
        loader = self._theirs
        self._dataset = dataset = loader.dataset  # held, so that no other can have its id
        size = len(dataset) if isinstance(dataset, Sized) else None
        return [id(dataset), size, self._subsets, loader.batch_sampler is None, options_of(loader)]

    def _digest(self, of_order: int) -> int:
        parts = self.sampling, of_order, self._subsets
        return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(parts))

    def _of_pass(self, number: int) -> Drawn:
        """The order of the epoch that is `number` after the one begun."""
        assert self._begun
        seed, first = self._begun
        if first + number not in self._drawn:
            # In turn, since a sampler that changes as it draws cannot go back to one it skipped.
            is_in_turn = self._custom and not self._custom.can_start_over
            last = max(self._drawn, default=first - 1)
            start = min(last + 1, first + number) if is_in_turn else first + number
            for epoch in range(start, first + number + 1):
                if epoch > first:
                    self._order.begin_epoch(seed, epoch)
                drawn = self._order.of_epoch(seed, epoch)
                while len(self._drawn) > max(HELD_SAMPLES // max(drawn.size, 1024), 1):
                    del self._drawn[next(iter(self._drawn))]
                self._drawn[epoch] = drawn
        return self._drawn[first + number]

    def _loader(self) -> DataLoader[Any]:
        if self._ours is None:
            theirs = self._theirs
            if theirs.batch_sampler is None:
                self._ours = loader_like(theirs, theirs.dataset, sampler=self, batch_size=None)
            else:
                self._ours = loader_like(theirs, theirs.dataset, batch_sampler=self)
        return self._ours
