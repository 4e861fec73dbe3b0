"""The Trainer's data as a loader that gives all the batches of an optimizer step at once.

The Trainer fetches a step's batches before it trains on any. Windows close between two items of
this loader, so none can close on a batch that is fetched and not yet trained on.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler  # type: ignore[import-untyped]
from torch.utils import data
from transformers import TrainingArguments

from flodl_py._training.integration import check_sampler
from flodl_py.huggingface._refusals import refusal

_KEPT_OPTIONS = (
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


@dataclass(frozen=True)
class EpochLayout:
    loader: data.DataLoader[Any]
    epochs: int  # of the run
    steps_an_epoch: int  # of the Trainer
    # The training ends within an epoch, so the run has one long epoch of just the right length.
    is_unbroken: bool


@dataclass(frozen=True)
class _InBatches:
    collate: Callable[[list[Any]], Any]
    size: int

    def __call__(self, samples: list[Any]) -> list[Any]:
        starts = range(0, len(samples), self.size)
        return [self.collate(samples[start : start + self.size]) for start in starts]


def layout_of(prepared: Any, args: TrainingArguments, max_steps: int) -> EpochLayout:
    theirs = getattr(prepared, "base_dataloader", prepared)
    if type(theirs).__iter__ is not data.DataLoader.__iter__:
        raise refusal(f"a {type(theirs).__name__}", "get_train_dataloader must give a DataLoader.")
    if type(batcher := theirs.batch_sampler) is not data.BatchSampler:
        raise refusal(
            f"the batch sampler {type(batcher).__name__}", "Its batches cannot be shared out."
        )
    if not len(batcher):
        raise refusal("a training set that gives no batch", "Check it, and dataloader_drop_last.")
    sampler = _plain(batcher.sampler, args.seed if args.data_seed is None else args.data_seed)
    check_sampler(sampler)  # which refuses, by name, any that ranks cannot share

    stride = batcher.batch_size * args.gradient_accumulation_steps
    size = len(batcher) * batcher.batch_size if batcher.drop_last else len(sampler)
    steps = -(-size // stride)
    epochs, rest = divmod(max_steps, steps)
    if rest:
        epochs, size = 1, max_steps * stride
    loader = data.DataLoader(
        theirs.dataset,
        stride,
        sampler=sampler if size == len(sampler) else _resized(sampler, size),
        collate_fn=_InBatches(theirs.collate_fn, batcher.batch_size),
        **{name: getattr(theirs, name) for name in _KEPT_OPTIONS},
    )
    return EpochLayout(loader, epochs, steps, is_unbroken=bool(rest))


def _plain(sampler: Any, seed: int) -> Any:
    """Accelerate puts a sampler of its own in the place of torch's."""
    if type(sampler) is not SeedableRandomSampler:
        return sampler
    generator = sampler.generator or torch.Generator().manual_seed(seed)
    return data.RandomSampler(sampler.data_source, sampler.replacement, len(sampler), generator)


def _resized(sampler: Any, size: int) -> Any:
    """It stops short of a pass's end, or goes on into further passes."""
    if type(sampler) is data.RandomSampler:
        return data.RandomSampler(sampler.data_source, sampler.replacement, size, sampler.generator)
    if type(sampler) is data.WeightedRandomSampler and sampler.replacement:
        resized = copy.copy(sampler)
        resized.num_samples = size
        return resized
    if isinstance(sampler, data.SequentialSampler | list | tuple | range):
        indices = list(sampler)
        return (indices * -(-size // len(indices)))[:size]
    raise refusal(
        f"a {type(sampler).__name__} that is cut short",
        "Train for whole epochs, without dataloader_drop_last.",
    )
