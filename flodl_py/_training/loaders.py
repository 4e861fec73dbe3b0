"""Loaders of our own, which load as the script's would."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from flodl_py._training.signals import start_data_worker

# Not `generator`, which would give every rank's data workers the same seeds.
_KEPT_OPTIONS = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)
_WITHOUT_WORKERS: dict[str, Any] = {
    "multiprocessing_context": None,
    "prefetch_factor": None,
    "timeout": 0,
}


def is_plain(loader: DataLoader[Any]) -> bool:
    """Whether it makes its batches as torch's does. A StatefulDataLoader only adds a state."""
    method = type(loader).__iter__
    return method is DataLoader.__iter__ or method.__module__.startswith("torchdata.")


def options_of(loader: DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _KEPT_OPTIONS}


def loader_like(theirs: DataLoader[Any], dataset: Any, **changes: Any) -> DataLoader[Any]:
    options = options_of(theirs) | changes
    options["worker_init_fn"] = partial(start_data_worker, options["worker_init_fn"])
    if not options["num_workers"]:
        return DataLoader(dataset, **options | _WITHOUT_WORKERS)
    # Persistent, so that starting over within an epoch does not fork again.
    leaks = theirs.pin_memory and torch.__version__ < "2.13"  # descriptors, for each loader
    return DataLoader(dataset, persistent_workers=theirs.persistent_workers or not leaks, **options)


def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
    """The script's own, with workers that outlast a signal to all its processes."""
    theirs: Callable[[int], None] | None = loader.worker_init_fn
    loader.worker_init_fn = partial(start_data_worker, theirs)
    generator, loader.generator = loader.generator, None
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn, loader.generator = theirs, generator
