"""The order of an epoch, as the user's sampler would draw it, but the same on every rank."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import xxhash
from numpy.random import RandomState  # unlike Generator's, its streams never change
from torch.utils import data

from flodl_py._localsgd.sampling import Sampling
from flodl_py._reduce.dtypes import Array
from flodl_py.errors import ConfigError


@dataclass(frozen=True)
class Order:
    sampling: Sampling
    draw: Callable[[RandomState], Array]

    def of_epoch(self, seed: int, epoch: int) -> Array:
        return self.draw(RandomState([seed % 2**32, seed >> 32, epoch]))


def seed_of(sampler: object) -> int:
    """A script that seeds torch, or its sampler, gets the same orders each time."""
    generator = getattr(sampler, "generator", None)
    return int(generator.initial_seed() if generator else torch.initial_seed())


def order_of(sampler: Any) -> Order:
    kind = type(sampler)  # exactly, since a subclass may draw in any way
    if kind is data.SequentialSampler:
        size = len(sampler)
        return Order(Sampling("sequential", size), lambda _: np.arange(size))
    if kind is data.RandomSampler:
        return _random(len(sampler.data_source), len(sampler), sampler.replacement)
    if kind is data.WeightedRandomSampler:
        weights = np.asarray(sampler.weights.cpu())
        odds = weights / float(sampler.weights.sum())
        size, replace = len(sampler), sampler.replacement
        # Not of the odds, since the last bits of a sum differ between machines.
        digest = xxhash.xxh3_64_intdigest((weights / weights.max()).astype(np.float32).data)
        sampling = Sampling("weighted", size, digest, len(odds), replace)
        return Order(sampling, lambda rng: rng.choice(len(odds), size, replace, odds))
    if kind is data.SubsetRandomSampler:
        indices = _whole_numbers(sampler.indices)
        return Order(_listed("random", indices), lambda rng: rng.permutation(indices))
    if kind in (list, tuple, range):
        indices = _whole_numbers(sampler)
        return Order(_listed("sequential", indices), lambda _: indices)
    raise unsupported(sampler)


def order_of_whole(sampler: data.DistributedSampler[Any]) -> Order:
    """Of all its shards together."""
    everything = range(len(cast(Sized, sampler.dataset)))
    return order_of((data.RandomSampler if sampler.shuffle else data.SequentialSampler)(everything))


def unsupported(sampler: object) -> ConfigError:
    advice = (
        "Remove it: join() shares the samples out itself."
        if isinstance(sampler, data.DistributedSampler)
        else "Use shuffle=True or False, torch's own RandomSampler, SubsetRandomSampler or "
        "WeightedRandomSampler, or a list of indices; or move the sampling into an IterableDataset."
    )
    return ConfigError(
        f"The loader's sampler is a {type(sampler).__name__}, whose order cannot be reproduced on "
        f"every rank. {advice}"
    )


def _random(population: int, size: int, replacement: bool) -> Order:
    def draw(rng: RandomState) -> Array:
        if replacement:
            return rng.randint(population, size=size, dtype=np.int64)
        passes = range(-(-size // population))
        return np.concatenate([rng.permutation(population) for _ in passes])[:size]

    kind = "resampled" if replacement else "random"
    return Order(Sampling(kind, size, population=population), draw)


def _whole_numbers(indices: Any) -> Array:
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ConfigError(f"The sampler's indices must be whole numbers, but are {array.dtype}.")
    return array.astype(np.int64)


def _listed(kind: str, indices: Array) -> Sampling:
    return Sampling(kind, len(indices), xxhash.xxh3_64_intdigest(indices.data))
