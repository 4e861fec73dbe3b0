"""`join` and the `Run` that it returns."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, get_args

from flodl_py._base.arguments import check_choice, checked_number, checked_whole
from flodl_py._base.logs import get_logger
from flodl_py._client.connecting import find_training_destination
from flodl_py._localsgd.interval import Policy
from flodl_py._localsgd.outer_step import UNNAMED, Nesterov, SlowMo, checked_outer
from flodl_py._reduce.wires import Wire
from flodl_py._training import accelerate
from flodl_py._training.alone import Alone
from flodl_py._training.loader_view import LoaderView, stoppable
from flodl_py.errors import ConfigError

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader

    from flodl_py._training.ddp_group import Follower, Primary
    from flodl_py._training.driver import TrainingDriver
    from flodl_py._training.evaluation import CallKeys
    from flodl_py._training.metrics import Metrics
    from flodl_py._training.user_objects import Given

    _Role: TypeAlias = TrainingDriver | Primary | Follower
    _T = TypeVar("_T")
    _OneOrMore: TypeAlias = _T | Sequence[_T] | Mapping[str, _T]

DEFAULT_WIRE: Wire = "int8"
# Whoever syncs every step wants one process's result, and "auto" picks a wire by the link.
_WIRES: dict[Policy, Wire | None] = {"sync": "f32", "exact": "f32", "auto": None}
_LARGEST_GAMMA = 8.0  # keeps samples^gamma finite


def join(
    model: _OneOrMore[torch.nn.Module],
    optimizer: _OneOrMore[torch.optim.Optimizer],
    loader: DataLoader[Any] | None = None,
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

    Each of those may be a list or a dict of them. A loop over `Run.steps` needs no loader.

    `policy` says how the ranks share the work: "auto" measures them and chooses, and "exact" gives
    one process's result. Both may divide a batch, into parts of at least `min_batch` samples.
    `outer` says how the ranks' mean change moves the weights; left out, it is fitted to the ranks
    that there are. `wire` says how the change is sent between hosts. A rank's share of the mean
    is its samples to the power `gamma`.
    `extra_state` is copied to newcomers and into checkpoints: a dict or list of plain values,
    tensors and objects with a `state_dict`, or one such object. The members of `inner_group`
    step together by DDP or FSDP2, and count as one rank. `scheduler_period` is the number of
    batches between the script's steps of its scheduler, or "epoch". Without it, that is guessed.

    With no relay and no launcher, the script trains alone, exactly as without this call.
    """
    # Not at the top, so that `from flodl_py import *` works without torch.
    import torch

    from flodl_py._localsgd.spec import TrainingOptions
    from flodl_py._training import user_objects
    from flodl_py._training.driver import TrainingDriver
    from flodl_py._training.extra_state import check_extra
    from flodl_py._training.metrics import Metrics
    from flodl_py._training.schedule import checked_period
    from flodl_py._training.user_objects import Accumulated, Given, UserObjects, listed

    whole = loader.loader if isinstance(loader, Accumulated) else loader
    optimizer, scheduler, loader = accelerate.unwrapped(optimizer, scheduler, loader, policy)
    model = user_objects.as_one_model(model)
    optimizers = listed("optimizer", optimizer, torch.optim.Optimizer)
    schedulers = listed("scheduler", scheduler)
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
    period = checked_period(scheduler_period, schedulers or None)
    loader, accumulation = loader if isinstance(loader, Accumulated) else (loader, None)
    given = Given(
        model, optimizers, loader, schedulers, period, extra_state, min_batch, accumulation
    )
    metrics = Metrics()
    driver: _Role
    if inner_group is not None:
        from flodl_py._training.inner_group import join_as_group

        driver = join_as_group(inner_group, given, options, metrics)
    elif (destination := find_training_destination()) is None:
        # So that what would be refused on many machines is refused on one.
        batches = user_objects.batches_for(given, None)
        user_objects.least_share(given, options, batches, batches.profile.batch, None)
        return Run(None, given, whole, metrics)
    else:
        driver = TrainingDriver(destination, UserObjects(given, options, None), options, metrics)
    accelerate.follow_leader(whole, driver)
    return Run(driver, given, whole, metrics)


def checked_min_batch(min_batch: int | None) -> int | None:
    if min_batch is not None and (min_batch := checked_whole(min_batch, "min_batch")) < 1:
        raise ConfigError(f"min_batch must be 1 or more, but is {min_batch}.")
    return min_batch


def _closed_at_exit(loop: Generator[int, None, None]) -> Iterator[int]:
    """If the script keeps a name for it, Python would close it too late for the last save."""
    reference, owner = weakref.ref(loop), (os.getpid(), threading.get_ident())

    def close() -> None:
        if (held := reference()) and owner == (os.getpid(), threading.get_ident()):
            held.close()

    atexit.register(close)
    return loop


class Run:
    """This rank's part in a training. Get one from `flodl_py.join()`."""

    def __init__(
        self, _driver: _Role | None, _given: Given, _loader: Any, _metrics: Metrics
    ) -> None:
        self._driver = _driver
        self._role = _driver or Alone(_loader)
        self._given = _given
        self._keys: CallKeys | None = None
        self._whole = _loader
        self._metrics = _metrics
        self._loop: Literal["epochs", "steps"] | None = None
        self._is_inside = False
        self._view = LoaderView(_loader, self._batches, self._has_company)

    @property
    def loader(self) -> DataLoader[Any] | LoaderView:
        """Iterate over it once in each epoch, for this rank's batches."""
        self._need_a_loader("run.loader")
        return self._view if self._driver else self._own_loader

    @cached_property
    def _own_loader(self) -> Any:
        return stoppable(
            self._whole, lambda: self._role.batches() if self._is_inside else iter(self._whole)
        )

    @property
    def rank(self) -> int:
        return self._role.rank

    @property
    def is_leader(self) -> bool:
        """True on one live rank, as of the last window."""
        return self._role.is_leader

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs from the run's current one to `count` - 1, less any that this rank misses.

        When they end, every rank holds the same weights and buffers. Leaving the loop early takes
        this rank out of the run.
        """
        self._need_a_loader("run.epochs()")
        return _closed_at_exit(self._tracked(self._role.epochs(self._begin("epochs", count))))

    def steps(self, count: int) -> Iterator[int]:
        """The numbers of the steps that this rank takes, of the run's 0 to `count` - 1.

        With whole batches each goes to one rank. Where they are divided, every rank takes each.
        """
        return _closed_at_exit(self._tracked(self._role.steps(self._begin("steps", count))))

    def next_batch(self) -> Any:
        """Inside `steps`: this rank's next batch from the loader, across its epochs."""
        self._need_a_loader("run.next_batch()")
        if not (self._loop == "steps" and self._is_inside):
            raise ConfigError("Call run.next_batch() inside `for step in run.steps(N)`.")
        batch = self._role.next_batch()
        return accelerate.placed(self._whole, batch) if self._driver else batch

    def share(self, batch_size: int) -> int:
        """Inside `steps`: how many samples this rank should draw, where one process draws these.

        Anywhere else it is all of them.
        """
        if (batch_size := checked_whole(batch_size, "The batch size")) < 1:
            raise ConfigError(f"The batch size must be 1 or more, but is {batch_size}.")
        return self._role.share(batch_size) if self._is_inside else batch_size

    def evaluate(self, loader: Iterable[Any], function: Callable[[Any], Any]) -> Any:
        """The mean over the samples of `function(batch)`, which gives a number or a dict of them.

        It runs on the agreed weights, in eval mode and without gradients. The ranks that call it
        at the same point share the batches, and get the same result.
        """
        from flodl_py._training.driver import TrainingDriver
        from flodl_py._training.evaluation import CallKeys, evaluate
        from flodl_py._training.extra_state import modules_in

        driver = self._driver
        sharer = driver if self._is_inside and isinstance(driver, TrainingDriver) else None
        self._keys = self._keys or CallKeys()
        key = self._keys.of(sys._getframe(1), sharer and sharer.steps_taken)
        models = [self._given.model, *modules_in(self._given.extra)]
        return evaluate(
            models, self._whole if loader is self._view else loader, function, sharer, key
        )

    def stop(self) -> None:
        """End the loop on all ranks, with the same weights. The run then counts as finished."""
        self._role.stop()

    def log(self, /, **metrics: Any) -> None:
        """Record numbers, one-element tensors or strings. It waits for no device and no peer."""
        self._metrics.add(metrics)
        if not self._driver and self._metrics.is_due():
            self._metrics.show([self._metrics.drain()])

    def busy(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the other ranks do not wait for this one. It catches up afterwards."""
        return self._role.busy()

    def __repr__(self) -> str:
        return f"<flodl_py.Run rank={self.rank} is_leader={self.is_leader}>"

    def _begin(self, loop: Literal["epochs", "steps"], count: int) -> int:
        if (count := checked_whole(count, f"The number of {loop}")) < 0:
            raise ConfigError(f"The number of {loop} must be 0 or more, but is {count}.")
        if self._loop:
            raise ConfigError(
                f"run.{self._loop}() was called before. One call covers the whole training."
            )
        self._loop = loop
        return count

    def _tracked(self, numbers: Iterator[int]) -> Generator[int, None, None]:
        self._is_inside = True
        try:
            for number in numbers:
                self._view._begin_epoch()
                yield number
        finally:
            self._is_inside = False
            if isinstance(numbers, Generator):
                numbers.close()

    def _has_company(self) -> bool:
        local = getattr(self._driver, "local", None)  # which a member of an inner group lacks
        return local is None or len(local.strategy.shares) > 1

    def _need_a_loader(self, what: str) -> None:
        if self._whole is None:
            raise ConfigError(f"{what} needs a loader, but join() was given none.")

    def _batches(self) -> Iterator[Any]:
        if self._loop == "steps":
            raise ConfigError("Inside run.steps, take a batch with run.next_batch().")
        if self._is_inside:
            yield from accelerate.fed(self._whole, self._role.batches(), self._driver)
            return
        yield from islice(self._whole, 1)  # for a script that looks at one before its loop
        raise ConfigError("Iterate over run.loader inside `for epoch in run.epochs(N)`.")
