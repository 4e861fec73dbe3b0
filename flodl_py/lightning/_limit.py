"""`limit_train_batches` as a shorter epoch, which the ranks then share out like any other."""

import copy
from typing import Any

from torch.utils import data

from flodl_py._training.integration import ResizedSampler


def limited(loader: data.DataLoader[Any], batches: int) -> data.DataLoader[Any]:
    """A loader that draws the first `batches` batches of what this one would."""
    if batches >= len(loader):
        return loader
    loader = copy.copy(loader)
    batcher: Any = copy.copy(loader.batch_sampler)
    # Through vars(), since a DataLoader refuses a new sampler once it is built.
    if batcher is None:
        vars(loader)["sampler"] = _first(loader.sampler, batches)
    elif type(batcher) is not data.BatchSampler:
        vars(loader)["batch_sampler"] = ResizedSampler(batcher, batches)
    else:
        batcher.sampler = _first(batcher.sampler, batches * batcher.batch_size)
        vars(loader)["batch_sampler"] = batcher
    return loader


def _first(sampler: Any, samples: int) -> Any:
    if type(sampler) is data.SequentialSampler:
        return range(samples)
    if type(sampler) is data.RandomSampler:
        source, generator = sampler.data_source, sampler.generator
        return data.RandomSampler(source, sampler.replacement, samples, generator)
    if type(sampler) is data.WeightedRandomSampler:
        sampler = copy.copy(sampler)
        sampler.num_samples = samples
        return sampler
    if isinstance(sampler, list | tuple | range):
        return sampler[:samples]
    return ResizedSampler(sampler, samples)
