"""How each kind of iterable dataset is divided into shards, and how one is opened."""

import copy
import inspect
import math
import re
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from numpy.random import RandomState
from torch.utils.data import DataLoader, IterDataPipe

from flodl_py._training.loaders import is_plain, iterate

# The steps of a Hugging Face dataset that give the same samples in shards as whole. Others, such
# as take, skip, repeat and interleave, would give different ones.
_DIVISIBLE_STEPS = {
    "ArrowExamplesIterable",
    "BufferShuffledExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "ShuffledDataSourcesArrowExamplesIterable",
    "ShuffledDataSourcesExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}


class Stream:
    """A plain IterableDataset. What each data worker yields is a shard."""

    is_by_worker = True  # so a shard can be read only by the worker of its number
    can_reopen = False  # for certain, with the same samples
    trusts_state = True

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.workers = loader.num_workers
        self.count = max(loader.num_workers, 1)
        self.batch_size = loader.batch_size
        self.drops_last = loader.drop_last
        self.collate = loader.collate_fn

    def marks(self) -> object:
        """Beside its first samples, what tells it from another rank's. Not paths, which differ."""
        numbers = [value for value in vars(self.dataset).values() if type(value) is int]
        try:
            return numbers, len(self.dataset) if isinstance(self.dataset, Sized) else None
        except (TypeError, NotImplementedError):
            return numbers, None

    def open(self, shard: int, epoch: int) -> Iterable[Any]:
        """Shards from `count` on are those of further passes."""
        return _at_epoch(self.dataset, epoch, shard // self.count)


class _LoaderStream(Stream):
    """A loader that has a way of its own. Its batches are the samples of one shard."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._loader = loader
        self._shape = loader.batch_size, loader.num_workers
        self.workers, self.count, self.batch_size, self.collate = 0, 1, None, unchanged

    def marks(self) -> object:
        return super().marks(), self._shape

    def open(self, shard: int, epoch: int) -> Iterable[Any]:
        super().open(shard, epoch)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iterate(self._loader)


class _ShardedStream(Stream):
    """One that has `num_shards` and `shard(num_shards, index)`."""

    is_by_worker = False
    can_reopen = True

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.count = _shards_of(self.dataset)

    def marks(self) -> object:
        return None

    def open(self, shard: int, epoch: int) -> Iterable[Any]:
        number, index = divmod(shard, self.count)
        whole = copy.copy(self.dataset)  # in case it shards itself in place
        part = whole.shard(self.count, index)
        return _at_epoch(whole if part is None else part, epoch, number)


class _HuggingFaceStream(_ShardedStream):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        steps = list(_steps_of(self.dataset._ex_iterable))
        names = {type(step).__name__ for step in steps}
        self._start = getattr(self.dataset, "_starting_state_dict", None)  # the script's own
        is_split = self.dataset._distributed is not None
        self.is_by_worker = bool(is_split or self._start or names - _DIVISIBLE_STEPS)
        # A shuffle buffer's state lacks the samples that are in it.
        self.trusts_state = "BufferShuffledExamplesIterable" not in names
        # Under another epoch, a shuffle before these would pick other samples.
        self._keeps_epoch = bool(names & {"SkipExamplesIterable", "TakeExamplesIterable"})
        if self.is_by_worker:
            self.count = max(self.workers, 1)
        elif (mixed := max(getattr(step, "max_input_shards", 1) for step in steps)) > 1:
            # Its shuffle draws from several files at once, so each of our shards has several.
            self.count = max(self.count // mixed, math.isqrt(self.count))

    def open(self, shard: int, epoch: int) -> Iterable[Any]:
        number, index = divmod(shard, self.count)
        own = self.dataset.epoch + (0 if self._keeps_epoch else number)
        if self.is_by_worker:
            dataset = self.dataset.shard(1, 0)  # a copy, with an epoch and a state of its own
        else:  # it takes its files in another order in each epoch but the first
            index = int(RandomState(own).permutation(self.count)[index]) if own else index
            dataset = self.dataset.shard(self.count, index)
        dataset.set_epoch(own)
        if self._start and not number:
            dataset.load_state_dict(copy.deepcopy(self._start))
        opened: Iterable[Any] = dataset
        return opened


def stream_of(loader: DataLoader[Any]) -> Stream:
    dataset = loader.dataset
    if not is_plain(loader) or isinstance(dataset, IterDataPipe):  # which the loader itself seeds
        return _LoaderStream(loader)
    if not (_shards_of(dataset) and _follows_the_convention(getattr(dataset, "shard", None))):
        return Stream(loader)
    if type(dataset).__module__ == "datasets.iterable_dataset":
        return _HuggingFaceStream(loader)
    # A subclass of theirs would lose its own `__iter__` in `shard`.
    return Stream(loader) if hasattr(dataset, "_ex_iterable") else _ShardedStream(loader)


def unchanged(value: Any) -> Any:
    return value


def _follows_the_convention(shard: Any) -> bool:
    """Whether it takes a count and then an index. A script's own may be `shard(rank, world)`."""
    try:
        first, *_ = inspect.signature(shard).bind(1, 0).arguments
    except (TypeError, ValueError):
        return False
    return not re.search(r"rank|index|idx|id$|^i$", first)


def _shards_of(dataset: object) -> int:
    count = getattr(dataset, "num_shards", None) or getattr(dataset, "n_shards", 0)
    return count if isinstance(count, int) and count > 0 else 0


def _at_epoch(dataset: Iterable[Any], epoch: int, number: int) -> Iterable[Any]:
    """The first pass is as the script has set it."""
    if number and callable(set_epoch := getattr(dataset, "set_epoch", None)):
        set_epoch(epoch + number)
    return dataset


def _steps_of(step: Any) -> Iterator[Any]:
    yield step
    inner = [step.ex_iterable] if hasattr(step, "ex_iterable") else []
    for each in getattr(step, "ex_iterables", inner):
        yield from _steps_of(each)
