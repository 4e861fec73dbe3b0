"""`limit_train_batches` as a shorter epoch, which the ranks then share out like any other."""

import copy
from typing import Any

from torch.utils import data

from flodl_py.lightning._refusals import refusal


def limited(loader: data.DataLoader[Any], batches: int) -> data.DataLoader[Any]:
    """A loader that draws the first `batches` batches of what this one would."""
    if batches >= len(loader):
        return loader
    loader = copy.copy(loader)
    batcher: Any = copy.copy(loader.batch_sampler)
    # Through vars(), since a DataLoader refuses a new sampler once it is built.
    if batcher is None:
        vars(loader)["sampler"] = _first(loader.sampler, batches)
    else:
        batcher.sampler = _first(batcher.sampler, batches * batcher.batch_size)
        vars(loader)["batch_sampler"] = batcher
    return loader


def _first(sampler: Any, samples: int) -> Any:
    if isinstance(sampler, data.SequentialSampler):
        return range(samples)
    if isinstance(sampler, data.RandomSampler):
        source, generator = sampler.data_source, sampler.generator
        return data.RandomSampler(source, sampler.replacement, samples, generator)
    if isinstance(sampler, data.WeightedRandomSampler):
        sampler = copy.copy(sampler)
        sampler.num_samples = samples
        return sampler
    if isinstance(sampler, data.SubsetRandomSampler):
        raise refusal(
            "limit_train_batches on a SubsetRandomSampler", "Use a Subset with shuffle=True."
        )
    return sampler[:samples]
