"""The order of an epoch, as the user's sampler would draw it, but the same on every rank."""

import functools
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, cast

import numpy as np
import torch
import xxhash
from numpy.random import RandomState  # unlike Generator's, its streams never change
from torch.utils import data

from flodl_py._localsgd.sampling import Sampling
from flodl_py._reduce.dtypes import Array
from flodl_py._training.custom_order import HELD_SAMPLES, CustomOrder
from flodl_py._training.permutation import scrambled, shuffled
from flodl_py.errors import ConfigError

_Lookup: TypeAlias = Callable[[Array], Array]  # from places to indices
_HASHED_AT_ONCE = 2**16


class Drawn(Protocol):
    """One epoch's order."""

    size: int
    digest: int  # of what the sampling and the seed do not settle

    def at(self, places: list[int]) -> list[Any]: ...


@dataclass
class _Computed:
    size: int
    lookup: _Lookup
    digest: int = 0

    def at(self, places: list[int]) -> list[Any]:
        return list(self.lookup(np.array(places, np.int64)).tolist())


@dataclass(frozen=True)
class KnownOrder:
    """Of one of torch's samplers, which is never run."""

    sampling: Sampling
    draw: Callable[[RandomState], _Lookup]
    compute: Callable[[Array, np.uint64], Array] | None = None  # the same odds, with no list
    replicas: int = 1  # that the script has divided the dataset among

    def begin_epoch(self, seed: int, epoch: int) -> None:
        pass

    def of_epoch(self, seed: int, epoch: int) -> Drawn:
        size, compute, bits = self.sampling.size or 0, self.compute, seed % 2**64
        rng = RandomState([bits % 2**32, bits >> 32, epoch])
        if seed < 0 and compute:
            key = np.uint64(rng.randint(2**63, dtype=np.int64))
            return _Computed(size, lambda places: compute(places, key))
        return _Computed(size, self.draw(rng) if size else np.asarray)


Order: TypeAlias = KnownOrder | CustomOrder


def seed_of(sampler: Any, sampling: Sampling) -> int:
    """A script that seeds torch, or its sampler, gets the same orders each time.

    It is negative for an order that is too long to list. The seed is stored with the run, and older
    ones are never negative, so every checkpoint resumes with the order that it had.
    """
    if is_a(sampler, data.DistributedSampler):
        seed = int(sampler.seed) % 2**64
    elif isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
        seed = generator.initial_seed()
    else:
        seed = torch.initial_seed()
    is_long = max(sampling.size or 0, sampling.population or 0) > HELD_SAMPLES
    return ~(seed % 2**63) if is_long else seed


def is_a(sampler: object, kind: Any) -> bool:
    """Whether it draws as `kind` does, which a subclass need not."""
    own = type(sampler)
    if own.__module__.startswith("torchdata."):  # whose samplers only add a `state_dict`
        return bool(own.__name__ == kind.__name__)
    methods = ("__iter__", "__len__")
    return issubclass(own, kind) and all(getattr(own, m) is getattr(kind, m) for m in methods)


def order_of(sampler: Any, dataset: object = None) -> Order:
    return known_order(sampler) or CustomOrder(sampler, dataset, is_batched=False)


def known_order(sampler: Any) -> KnownOrder | None:
    if is_a(sampler, data.SequentialSampler):
        return _sequential(len(sampler))
    if is_a(sampler, data.RandomSampler):
        return _random(len(sampler.data_source), len(sampler), sampler.replacement)
    if is_a(sampler, data.WeightedRandomSampler):
        return _weighted(sampler)
    if is_a(sampler, data.DistributedSampler):  # all its parts together, with no padding
        size = len(cast(Sized, sampler.dataset))
        whole = _random(size, size, False) if sampler.shuffle else _sequential(size)
        return KnownOrder(whole.sampling, whole.draw, whole.compute, sampler.num_replicas)
    if isinstance(sampler, range):
        sampling = Sampling("sequential", len(sampler), _digest_of_range(sampler))
        return KnownOrder(sampling, lambda _: lambda places: sampler.start + places * sampler.step)
    is_subset = is_a(sampler, data.SubsetRandomSampler)
    if is_subset or type(sampler) in (list, tuple, np.ndarray, torch.Tensor):
        if (indices := whole_numbers(sampler.indices if is_subset else sampler)) is None:
            return None
        digest = xxhash.xxh3_64_intdigest(indices.data)
        return KnownOrder(
            Sampling("random" if is_subset else "sequential", len(indices), digest),
            lambda rng: (rng.permutation(indices) if is_subset else indices).take,
        )
    if not isinstance(sampler, Iterable):
        raise ConfigError(f"A sampler must be iterable, but is a {type(sampler).__name__}.")
    return None


def whole_numbers(indices: Any) -> Array | None:
    """A copy, unless they are keys of another kind."""
    try:
        array = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
    except ValueError:  # lists of several lengths
        return None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        return None
    return array.astype(np.int64)


def _sequential(size: int) -> KnownOrder:
    return KnownOrder(Sampling("sequential", size), lambda _: np.asarray)


def _random(population: int, size: int, replacement: bool) -> KnownOrder:
    if size and not population:
        raise ConfigError(f"The sampler is to draw {size} samples, but the dataset is empty.")

    def draw(rng: RandomState) -> _Lookup:
        if replacement:
            return rng.randint(population, size=size, dtype=np.int64).take
        passes = range(-(-size // population))
        return np.concatenate([rng.permutation(population) for _ in passes])[:size].take

    def compute(places: Array, key: np.uint64) -> Array:
        if replacement:
            return scrambled(places, key) % np.uint64(population)
        return shuffled(places, population, key)

    kind = "resampled" if replacement else "random"
    return KnownOrder(Sampling(kind, size, population=population), draw, compute)


def _weighted(sampler: data.WeightedRandomSampler) -> KnownOrder:
    given = torch.as_tensor(sampler.weights).detach().cpu().double()
    weights, size, replace = given.numpy(), len(sampler), sampler.replacement
    least = 1 if replace else size
    if not np.isfinite(weights).all() or (weights < 0).any() or np.count_nonzero(weights) < least:
        raise ConfigError(
            "The WeightedRandomSampler's weights must be finite and not negative, and at least "
            f"{least} of them above 0."
        )
    odds = weights / float(given.sum())
    bounds = functools.cache(odds.cumsum)

    def compute(places: Array, key: np.uint64) -> Array:
        uniform = (scrambled(places, key) >> np.uint64(11)) / 2**53
        return np.asarray(bounds().searchsorted(uniform * bounds()[-1], "right"))

    # Not of the odds, since the last bits of a sum differ between machines.
    digest = xxhash.xxh3_64_intdigest((weights / weights.max()).astype(np.float32).data)
    return KnownOrder(
        Sampling("weighted", size, digest, len(odds), replace),
        lambda rng: rng.choice(len(odds), size, replace, odds).take,
        compute if replace else None,
    )


@functools.lru_cache(16)
def _digest_of_range(indices: range) -> int:
    """The same as of a list of them."""
    state = xxhash.xxh3_64()
    for start in range(0, len(indices), _HASHED_AT_ONCE):
        part = indices[start : start + _HASHED_AT_ONCE]
        state.update(np.arange(part.start, part.stop, part.step, dtype=np.int64).data)
    return state.intdigest()
