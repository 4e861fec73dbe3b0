"""The Trainer's data as a loader that gives all the batches of an optimizer step at once.

The Trainer fetches a step's batches before it trains on any. Windows close between two items of
this loader, so none can close on a batch that is fetched and not yet trained on.
"""

import copy
from collections.abc import Callable, Sized
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler  # type: ignore[import-untyped]
from torch.utils import data
from transformers import TrainingArguments
from transformers.trainer_utils import has_length

from flodl_py._base.logs import get_logger
from flodl_py._training.integration import ResizedSampler, check_sampler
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
class MicroBatches:
    """Collates a step's samples, or this rank's share of them."""

    collate: Callable[[list[Any]], Any]
    size: int
    least: int  # in one, or 0 unless steps may be divided

    def __call__(self, samples: list[Any]) -> list[Any]:
        return [self.collate(part) for part in self.cut(samples)]

    def cut(self, items: list[Any]) -> list[list[Any]]:
        if not self.least:
            return [items[start : start + self.size] for start in range(0, len(items), self.size)]
        # Evenly, since a share seldom ends where a micro-batch does.
        count = min(-(-len(items) // self.size), max(len(items) // self.least, 1))
        ends = [len(items) * index // count for index in range(count + 1)]
        return [items[start:end] for start, end in pairwise(ends)]


@dataclass(frozen=True)
class EpochLayout:
    loader: data.DataLoader[Any]
    micro_batches: MicroBatches
    samples: int  # in an epoch of the run
    epochs: int  # of the run
    steps_an_epoch: int  # of the Trainer
    # The training ends within an epoch, so the run has one long epoch of just the right length.
    is_unbroken: bool

    @property
    def is_stream(self) -> bool:
        return isinstance(self.loader.dataset, data.IterableDataset)


def layout_of(prepared: Any, args: TrainingArguments, max_steps: int, least: int) -> EpochLayout:
    """`least` is the fewest samples that a forward pass needs, or 0 if no step will be divided."""
    theirs = getattr(prepared, "base_dataloader", prepared)
    if type(theirs).__iter__ is not data.DataLoader.__iter__:
        raise refusal(f"a {type(theirs).__name__}", "get_train_dataloader must give a DataLoader.")
    if isinstance(theirs.dataset, data.IterableDataset):
        return _of_a_stream(theirs, args, max_steps)
    if type(batcher := theirs.batch_sampler) is not data.BatchSampler:
        raise refusal(
            f"the batch sampler {type(batcher).__name__}", "Its batches cannot be shared out."
        )
    if not isinstance(batcher.sampler, Sized):
        raise refusal(f"the sampler {type(batcher.sampler).__name__}", "Give it a __len__.")
    if not len(batcher):
        raise refusal("a training set that gives no batch", "Check it, and dataloader_drop_last.")
    sampler = _plain(batcher.sampler, args.seed if args.data_seed is None else args.data_seed)
    if check_sampler(sampler).replicas > 1:
        raise refusal(
            f"a {type(sampler).__name__} of one rank's part",
            "The Trainer would count too few steps. Remove it: the run shares the samples out.",
        )

    stride = batcher.batch_size * args.gradient_accumulation_steps
    size = len(batcher) * batcher.batch_size if batcher.drop_last else len(sampler)
    steps = -(-size // stride)
    epochs, rest = divmod(max_steps, steps)
    if rest:
        epochs, size = 1, max_steps * stride
    micro_batches = MicroBatches(
        theirs.collate_fn, batcher.batch_size, min(least, batcher.batch_size)
    )
    loader = data.DataLoader(
        theirs.dataset,
        stride,
        sampler=sampler if size == len(sampler) else _resized(sampler, size),
        collate_fn=micro_batches,
        **{name: getattr(theirs, name) for name in _KEPT_OPTIONS},
    )
    return EpochLayout(loader, micro_batches, size, epochs, steps, is_unbroken=bool(rest))


def _of_a_stream(theirs: Any, args: TrainingArguments, max_steps: int) -> EpochLayout:
    """It is read pass after pass, in whole steps."""
    if not theirs.batch_size:
        raise refusal("a stream that makes its own batches", "Let it give single samples.")
    stride = theirs.batch_size * args.gradient_accumulation_steps
    micro_batches = MicroBatches(theirs.collate_fn, theirs.batch_size, 0)
    loader = data.DataLoader(
        theirs.dataset,
        stride,
        collate_fn=micro_batches,
        drop_last=theirs.drop_last,
        **{name: getattr(theirs, name) for name in _KEPT_OPTIONS},
    )
    steps = max_steps
    if has_length(theirs):
        steps = -(-len(theirs) // args.gradient_accumulation_steps)
    elif "epoch" in (args.eval_strategy, args.save_strategy):
        get_logger("training").warning(
            "a stream without a length is one epoch, so it is evaluated or saved only at the end",
            fix='Set eval_strategy and save_strategy to "steps".',
        )
    return EpochLayout(loader, micro_batches, max_steps * stride, 1, steps, is_unbroken=True)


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
    if type(sampler) in (data.SequentialSampler, list, tuple, range):
        indices = list(sampler)
        return (indices * -(-size // len(indices)))[:size]
    return ResizedSampler(sampler, size)
