"""Batches for the positions that the ledger gives this rank, made as the user's loader would."""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.ranges import Ranges, length, positions
from flodl_py._localsgd.sampling import Sampling
from flodl_py._localsgd.shards import Shards, StreamReport
from flodl_py._reduce.dtypes import Array
from flodl_py._training.order import order_of, order_of_whole, seed_of, unsupported
from flodl_py._training.signals import start_data_worker
from flodl_py.errors import ConfigError

_KEPT_OPTIONS = (
    "collate_fn",
    "generator",
    "multiprocessing_context",
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
)


class Batch(NamedTuple):
    value: Any
    samples: int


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
        return IterableBatches(loader, place or _ALONE)
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise ConfigError(
            f"A {type(loader).__name__} makes its batches in a way of its own, which cannot be "
            "shared out. Pass a plain DataLoader."
        )
    return IndexedBatches(loader, place)


class IndexedBatches:
    def __init__(self, loader: DataLoader[Any], place: Place | None) -> None:
        batcher: Any = loader.batch_sampler
        if batcher is not None and type(batcher) is not BatchSampler:
            raise unsupported(batcher)
        sampler: Any = loader.sampler if batcher is None else batcher.sampler
        is_sharded = place is not None and type(sampler) is DistributedSampler
        self._order = order_of_whole(sampler) if is_sharded else order_of(sampler)
        self._place = place or _ALONE
        self.sampling = self._order.sampling
        self.seed = sampler.seed % 2**64 if is_sharded else seed_of(sampler)
        prefetch = loader.num_workers * (loader.prefetch_factor or 0)
        batch, drops_last = (
            (1, False) if batcher is None else (batcher.batch_size, batcher.drop_last)
        )
        self.profile = RankProfile(batch * self._place.members, drops_last, prefetch)
        # The samples that a batch stands for in `len(loader)`, by which a scheduler is sized.
        self.rhythm = batch * (sampler.num_replicas if is_sharded else 1), len(loader)
        self.cursor = Cursor()  # what `take` was last given
        self._theirs = loader
        self._ours: DataLoader[Any] | None = None
        self._batches: Iterator[Any] | None = None
        self._drawn: tuple[int, int] | None = None  # the seed and the epoch of `_indices`
        self._indices: Array = np.empty(0, np.int64)
        self._planned: deque[Ranges] = deque()  # asked of the loader, and not yet taken
        self._ran_dry = False

    def begin_epoch(self, seed: int, epoch: int) -> None:
        if self._drawn != (seed, epoch):
            self._drawn, self._indices = (seed, epoch), self._order.of_epoch(seed, epoch)
        self._batches = None
        if not self._theirs.persistent_workers:
            self._ours = None

    def indices(self, places: list[int]) -> list[int]:
        return list(self._indices[places].tolist())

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
        batch, batched = self.profile.batch, self._theirs.batch_sampler is not None
        member, members = self._place
        while (places := self.cursor.batch(len(self._planned), batch)) is not None:
            self._planned.append(places)
            # With an empty slice the script must still step, so it gets a stand-in of no weight.
            stand_in = range(min(self.profile.least, len(self._indices)))
            indices = self.indices(positions(places) or list(stand_in))
            # A short last batch is evened out by repeats, since DDP scripts count on one shape.
            size = -(-len(indices) // members) * members
            own = [indices[i % len(indices)] for i in range(member, size, members)]
            yield own if batched else own[0]
        self._ran_dry = True

    def _loader(self) -> DataLoader[Any]:
        if self._ours is None:
            theirs = self._theirs
            options = {name: getattr(theirs, name) for name in _KEPT_OPTIONS}
            options["worker_init_fn"] = partial(start_data_worker, theirs.worker_init_fn)
            if theirs.batch_sampler is None:
                options |= {"sampler": self, "batch_size": None}
            else:
                options |= {"batch_sampler": self}
            # Persistent, so that starting over within an epoch does not fork again.
            leaks = theirs.pin_memory and torch.__version__ < "2.13"  # descriptors, for each loader
            persistent = theirs.num_workers > 0 and (theirs.persistent_workers or not leaks)
            self._ours = DataLoader(theirs.dataset, persistent_workers=persistent, **options)
        return self._ours


class IterableBatches:
    """Each rank reads its own stream, so nothing can be handed to another."""

    def __init__(self, loader: DataLoader[Any], place: Place) -> None:
        self.sampling = Sampling("iterable")
        self.seed = 0
        self.profile = RankProfile((loader.batch_size or 1) * place.members)
        self.rhythm = self.profile.batch, None
        self.cursor = Cursor()
        self._members = place.members
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    def begin_epoch(self, seed: int, epoch: int) -> None:
        self._batches = None

    def indices(self, places: list[int]) -> list[int]:
        return places

    def take(self, cursor: Cursor) -> Batch | None:
        if self._batches is None:
            theirs = self._loader.worker_init_fn
            self._loader.worker_init_fn = partial(start_data_worker, theirs)
            try:
                self._batches = iter(self._loader)
            finally:
                self._loader.worker_init_fn = theirs
        for value in self._batches:
            rows, most = _rows(value), self._loader.batch_size
            return Batch(value, self._members * (min(rows or most, most) if most else 1))
        self._batches = iter(())
        return None

    def shards(self) -> Shards | None:
        return None

    def stream_report(self, batches: int) -> StreamReport | None:
        return None

    def close(self) -> None:
        self._batches = None


def _rows(batch: object) -> int:
    """The length of the first tensor in a batch, or 0 if it has none."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else 0
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    return next(filter(None, map(_rows, batch)), 0) if isinstance(batch, list | tuple) else 0
