"""The callback. A callback's hooks cannot shape the loops, so it puts its own in their place."""

import contextlib
import fcntl
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn

from flodl_py import Nesterov, SlowMo
from flodl_py._base.tested import warn_if_untested
from flodl_py._client.connecting import find_training_destination
from flodl_py._reduce.wires import Wire
from flodl_py._rendezvous import detect
from flodl_py._training.integration import UNNAMED, Policy, check_extra, checked_min_batch
from flodl_py.errors import ConfigError
from flodl_py.lightning._fit_loop import FitLoop
from flodl_py.lightning._refusals import check_strategy, check_trainer
from flodl_py.lightning._strategy import RankStrategy


class FlodlCallback(Callback):
    """Shares `Trainer.fit` out among the ranks of a run. The options are `flodl_py.join`'s.

    With no relay set it does nothing.
    """

    def __init__(
        self,
        *,
        policy: Policy = "cadence",
        outer: Literal["nesterov", "average"] | Nesterov | SlowMo = UNNAMED,
        wire: Wire | None = None,
        gamma: float = 1.0,
        extra_state: Any = None,
        min_batch: int | None = None,
    ) -> None:
        check_extra(extra_state)
        self._options = {
            "policy": policy,
            "outer": outer,
            "wire": wire,
            "gamma": gamma,
            "min_batch": checked_min_batch(min_batch),
        }
        self._extra_state = extra_state

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning lends each callback the module's `log`. That is all that a callback hears of a
        # fit before `prepare_data`, and before a DDP strategy waits for peers that never come.
        if name == "log" and isinstance(module := getattr(value, "__self__", 0), LightningModule):
            _before_setup(module.trainer)
        super().__setattr__(name, value)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not _fits_in_a_run(trainer):
            return
        if isinstance(trainer.fit_loop, FitLoop):
            raise ConfigError(
                "A Trainer takes part in one training, so give it one FlodlCallback and call its "
                "fit() once."
            )
        check_trainer(trainer)
        strategy = RankStrategy(trainer.strategy)
        trainer._accelerator_connector.strategy = strategy
        trainer.fit_loop = FitLoop(trainer.fit_loop, strategy, self._options, self._extra_state)


def _fits_in_a_run(trainer: Trainer) -> bool:
    if trainer.state.fn != TrainerFn.FITTING:
        return False
    if isinstance(trainer.strategy, SingleDeviceStrategy):
        return find_training_destination() is not None
    # Lightning's own DDP sets RANK and WORLD_SIZE too, and those ranks do not train alone.
    return bool((found := detect()).relay or found.controller)


def _before_setup(trainer: Trainer) -> None:
    if _fits_in_a_run(trainer) and not isinstance(trainer.fit_loop, FitLoop):
        warn_if_untested("lightning", lightning.__version__)
        check_strategy(trainer)
        data = trainer._data_connector
        vars(data)["prepare_data"] = partial(_in_turn, partial(type(data).prepare_data, data))


def _in_turn(prepare_data: Callable[[], None]) -> None:
    """Each rank takes itself for its host's first, and would download over the others' files."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            folder = os.open(".", os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a forked child would keep it
        prepare_data()
