"""`join` and the `Run` that it returns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from flodl_py._base.arguments import check_choice, checked_number, checked_whole
from flodl_py._base.logs import get_logger
from flodl_py._client.connecting import find_training_destination
from flodl_py._localsgd.interval import Policy
from flodl_py._localsgd.outer_step import UNNAMED, Nesterov, SlowMo, checked_outer
from flodl_py._reduce.wires import Wire
from flodl_py.errors import ConfigError

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader

    from flodl_py._training.ddp_group import Follower, Primary
    from flodl_py._training.driver import TrainingDriver
    from flodl_py._training.metrics import Metrics

    _Role: TypeAlias = TrainingDriver | Primary | Follower

DEFAULT_WIRE: Wire = "int8"
# Whoever syncs every step wants one process's result, and "auto" picks a wire by the link.
_WIRES: dict[Policy, Wire | None] = {"sync": "f32", "exact": "f32", "auto": None}
_LARGEST_GAMMA = 8.0  # keeps samples^gamma finite


def join(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: DataLoader[Any],
    scheduler: Any = None,
    *,
    policy: Policy = "cadence",
    outer: Literal["nesterov", "average"] | Nesterov | SlowMo = UNNAMED,
    wire: Wire | None = None,
    gamma: float = 1.0,
    extra_state: Any = None,
    inner_group: torch.distributed.ProcessGroup | None = None,
    scheduler_period: int | Literal["epoch"] | None = None,
    min_batch: int | None = None,
) -> Run:
    """Join a training. On return the model, optimizer and scheduler hold the run's state.

    `policy` says how the ranks share the work: "auto" measures them and chooses, and "exact" gives
    one process's result. Both may divide a batch, into parts of at least `min_batch` samples.
    `outer` says how the ranks' mean change moves the weights; left out, it is fitted to the ranks
    that there are. `wire` says how the change is sent between hosts. A rank's share of the mean
    is its samples to the power `gamma`.
    `extra_state` is copied to newcomers and into checkpoints: a dict or list of plain values,
    tensors and objects with a `state_dict`, or one such object. The members of `inner_group`
    step together by DDP, and count as one rank. `scheduler_period` is the number of batches
    between the script's steps of its scheduler, or "epoch". Without it, that is guessed.

    With no relay and no launcher, the script trains alone, exactly as without this call.
    """
    # Not at the top, so that `from flodl_py import *` works without torch.
    import torch

    from flodl_py._localsgd.spec import TrainingOptions
    from flodl_py._training.batches import batches_of
    from flodl_py._training.driver import TrainingDriver
    from flodl_py._training.extra_state import check_extra
    from flodl_py._training.metrics import Metrics
    from flodl_py._training.schedule import checked_period
    from flodl_py._training.user_objects import Accumulated, Given, UserObjects, least_share

    for name, value, kind in (
        ("model", model, torch.nn.Module),
        ("optimizer", optimizer, torch.optim.Optimizer),
    ):
        if not isinstance(value, kind):
            raise ConfigError(f"{name} must be a {kind.__name__}, but is a {type(value).__name__}.")
    check_choice("policy", policy, get_args(Policy))
    if wire is None:
        wire = _WIRES.get(policy, DEFAULT_WIRE)
    else:
        check_choice("wire", wire, get_args(Wire))
    min_batch = checked_min_batch(min_batch)
    check_extra(extra_state)
    if not 0 <= (gamma := checked_number(gamma, "gamma")) <= _LARGEST_GAMMA:
        raise ConfigError(f"gamma must be from 0 to {_LARGEST_GAMMA:g}, but is {gamma}.")
    options = TrainingOptions(policy, checked_outer(outer), wire, gamma)
    if policy == "exact" and isinstance(options.outer, Nesterov | SlowMo):
        get_logger("training").warning('outer= has no effect under policy="exact"')
    period = checked_period(scheduler_period, scheduler)
    loader, accumulation = loader if isinstance(loader, Accumulated) else (loader, 1)
    given = Given(model, optimizer, loader, scheduler, period, extra_state, min_batch, accumulation)
    metrics = Metrics()
    if inner_group is not None:
        from flodl_py._training.ddp_group import join_as_ddp_group

        return Run(join_as_ddp_group(inner_group, given, options, metrics), loader, metrics)
    if (destination := find_training_destination()) is None:
        # So that what would be refused on many machines is refused on one.
        least_share(given, options, batches_of(loader).profile.batch, None)
        return Run(None, loader, metrics)
    driver = TrainingDriver(destination, UserObjects(given, options, None), options, metrics)
    return Run(driver, loader, metrics)


def checked_min_batch(min_batch: int | None) -> int | None:
    if min_batch is not None and (min_batch := checked_whole(min_batch, "min_batch")) < 1:
        raise ConfigError(f"min_batch must be 1 or more, but is {min_batch}.")
    return min_batch


class _Loader:
    """This rank's share of the epoch. Its length and attributes are those of the whole loader."""

    def __init__(self, driver: _Role, whole: DataLoader[Any]) -> None:
        self._driver = driver
        self._whole = whole

    def __iter__(self) -> Iterator[Any]:
        return self._driver.batches()

    def __len__(self) -> int:
        return len(self._whole)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)


class Run:
    """This rank's part in a training. Get one from `flodl_py.join()`."""

    def __init__(self, _driver: _Role | None, _loader: DataLoader[Any], _metrics: Metrics) -> None:
        self._driver = _driver
        self._loader = _Loader(_driver, _loader) if _driver else _loader
        self._metrics = _metrics
        self._started = False

    @property
    def loader(self) -> DataLoader[Any] | _Loader:
        """Iterate over it once in each epoch, for this rank's batches."""
        return self._loader

    @property
    def rank(self) -> int:
        return self._driver.rank if self._driver else 0

    @property
    def is_leader(self) -> bool:
        """True on one live rank, as of the last window."""
        return self._driver.is_leader if self._driver else True

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs from the run's current one to `count` - 1, less any that this rank misses.

        When they end, every rank holds the same weights and buffers. Leaving the loop early takes
        this rank out of the run.
        """
        if (count := checked_whole(count, "The number of epochs")) < 0:
            raise ConfigError(f"The number of epochs must be 0 or more, but is {count}.")
        if self._started:
            raise ConfigError("run.epochs() was called before. One call covers the whole training.")
        self._started = True
        return self._driver.epochs(count) if self._driver else iter(range(count))

    def log(self, /, **metrics: Any) -> None:
        """Record numbers, one-element tensors or strings. It waits for no device and no peer."""
        self._metrics.add(metrics)
        if not self._driver and self._metrics.is_due():
            self._metrics.show([self._metrics.drain()])

    def busy(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the other ranks do not wait for this one. It catches up afterwards."""
        return self._driver.busy() if self._driver else contextlib.nullcontext()

    def __repr__(self) -> str:
        return f"<flodl_py.Run rank={self.rank} is_leader={self.is_leader}>"
