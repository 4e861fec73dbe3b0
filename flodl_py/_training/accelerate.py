"""What `accelerator.prepare` returns, as `join` takes it. Other objects pass through unchanged."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from flodl_py._base.tested import warn_if_untested
from flodl_py._localsgd.interval import Policy
from flodl_py.errors import ConfigError


def unwrapped(optimizer: Any, scheduler: Any, loader: Any, policy: Policy) -> tuple[Any, Any, Any]:
    """The script goes on with the wrappers, which drive these."""
    from flodl_py._training.user_objects import Accumulated

    optimizer = _inside(optimizer, "optimizer", "AcceleratedOptimizer")
    scheduler = _inside(scheduler, "scheduler", "AcceleratedScheduler")
    if not _is_prepared(loader):
        _refuse_if_sharded(loader)
        return optimizer, scheduler, loader
    plain, batches = plain_loader(loader), loader.gradient_state.num_steps
    # A plan's first window must hold a step, and a schedule must count an epoch's short last one.
    is_told = batches > 1 and (policy in ("exact", "auto") or not _is_stream(loader))
    return optimizer, scheduler, Accumulated(plain, batches) if is_told else plain


def plain_loader(loader: Any) -> Any:
    if not _is_prepared(loader):
        return loader
    if loader.skip_batches:
        raise ConfigError(
            "This loader comes from skip_first_batches(), but a run keeps its own place in the "
            "data. Pass the whole loader, and resume with `flodl run --state`."
        )
    return loader.base_dataloader


def placed(loader: Any, batch: Any) -> Any:
    """On the device where `loader` would have put it."""
    if not _is_prepared(loader):
        return batch
    # The loader of a stream has no device of its own.
    device = loader.device if "device" in vars(loader) else loader.state.device
    if device is None:
        return batch
    return _accelerate().utils.send_to_device(batch, device, non_blocking=loader._non_blocking)


def fed(loader: Any, batches: Iterator[Any], driver: Any) -> Iterator[Any]:
    """This rank's `batches`, as `loader` would give them."""
    return _fed(loader, batches, driver.local) if _is_prepared(loader) else batches


def follow_leader(loader: Any, driver: Any) -> None:
    """Or every rank would print and save, as the only process that accelerate knows of."""
    if _is_prepared(loader):
        state = _accelerate().PartialState
        state.is_main_process = state.is_local_main_process = property(lambda _: driver.is_leader)


def _fed(loader: Any, batches: Iterator[Any], local: Any) -> Iterator[Any]:
    has_length = not _is_stream(loader)
    loader.begin()
    loader.remainder = -1  # no sample is repeated, so `gather_for_metrics` must drop none
    try:
        for batch in batches:
            # `accumulate` steps on a last batch, so no window commits a gradient that is unspent.
            loader.end_of_dataloader = has_length and local.batches_left <= 0
            yield placed(loader, batch)
    finally:
        loader.end()


def _inside(value: Any, attribute: str, wrapper: str) -> Any:
    if isinstance(value, list | tuple):
        return [_inside(each, attribute, wrapper) for each in value]
    if isinstance(value, Mapping):
        return {key: _inside(each, attribute, wrapper) for key, each in value.items()}
    while _is_a(value, attribute, wrapper):
        value = getattr(value, attribute)
    return value


def _refuse_if_sharded(loader: Any) -> None:
    """A stream may be, for the members of an `inner_group`."""
    if _processes_of(loader) > 1 and not _is_stream(loader):
        raise ConfigError(
            f"accelerate has started DDP among {_processes_of(loader)} processes, and has sharded "
            "this loader, but join() shares the samples out itself. Start the script with "
            "`flodl run`, with no MASTER_ADDR and no init_process_group."
        )


def _is_stream(loader: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(loader.dataset, IterableDataset)


def _is_prepared(loader: object) -> bool:
    return _processes_of(loader) == 1


def _processes_of(loader: object) -> int:
    """That accelerate has prepared it for, or 0."""
    is_its = _is_a(loader, "data_loader", "DataLoaderAdapter")
    return int(_accelerate().PartialState._shared_state.get("num_processes", 1)) if is_its else 0


def _is_a(value: object, module: str, name: str) -> bool:
    """By its true type, since a prepared loader gives another as its `__class__`."""
    kind = getattr(sys.modules.get(f"accelerate.{module}"), name, None)
    if kind is None or not issubclass(type(value), kind):
        return False
    warn_if_untested("accelerate", _accelerate().__version__)
    return True


def _accelerate() -> Any:
    return sys.modules["accelerate"]
