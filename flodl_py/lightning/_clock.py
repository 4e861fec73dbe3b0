"""Keeps Lightning's counters and schedulers where one process would have them in the data."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.call import _call_lightning_module_hook

from flodl_py._training.integration import load_settings, settings_of


class Clock:
    """It only goes forward. A rank that joins late replays the schedulers up to the present."""

    def __init__(self, trainer: Any, batches: int) -> None:
        self.batches = batches  # in an epoch, of all ranks
        self._trainer: Trainer = trainer
        self._accumulation = trainer.accumulate_grad_batches
        self._steps = -(-batches // self._accumulation)  # in an epoch
        self._last = sys.maxsize if trainer.max_steps < 0 else trainer.max_steps
        self._configs = [c for c in trainer.lr_scheduler_configs if not c.reduce_on_plateau]
        self._savers = [
            callback
            for callback in trainer.checkpoint_callbacks
            if isinstance(callback, ModelCheckpoint) and callback._every_n_train_steps
        ]
        periods = {saver._every_n_train_steps for saver in self._savers}
        self._periods = (periods | {trainer.log_every_n_steps}) - {0}
        self._epoch = 0
        self._now = 0  # the steps before the one in hand, which the schedulers have taken

    @property
    def epochs(self) -> int:
        most = self._trainer.max_epochs
        by_steps = sys.maxsize if self._last == sys.maxsize else -(-self._last // self._steps)
        return by_steps if most is None or most < 0 else min(most, by_steps)

    @property
    def batches_due(self) -> int:
        """In this epoch. Fewer than `batches` if `max_steps` cuts it short."""
        return min(self.batches, (self._last - self._epoch * self._steps) * self._accumulation)

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._count_epochs(epoch)
        self._go_to(epoch * self._steps)

    def begin_step(self, batches_done: float) -> None:
        step = self._epoch * self._steps + int(batches_done // self._accumulation)
        step = min(step, self._end - 1)
        # Lightning logs and saves when a step ends on a multiple, so a leap must land before one.
        landings = (step - (step + 1) % period for period in self._periods)
        self._go_to(min((at for at in landings if at > self._now), default=step))

    def end_epoch(self) -> None:
        """What was due at steps that other ranks took after this one's last is made up for."""
        trainer, own_last = self._trainer, self._trainer.global_step
        for saver in self._savers:
            if (due := self._end - self._end % saver._every_n_train_steps) > own_last:
                self._show(due)
                saver.on_train_batch_end(trainer, trainer.lightning_module, None, None, 0)
        self._go_to(self._end)

    def catch_up(self, epoch: int, batches_done: int) -> None:
        """To where the others have ended the training, and so into the epoch of their last step."""
        step = epoch * self._steps + batches_done // self._accumulation
        step = min(step, self._last, self.epochs * self._steps)
        self.begin_epoch(max(step - 1, 0) // self._steps)
        self._go_to(step)

    @contextlib.contextmanager
    def keeping_rates(self) -> Iterator[None]:
        """A run gives a newcomer the others' rates, but schedulers build on the ones they set."""
        optimizer = self._trainer.optimizers[0]
        settings = settings_of(optimizer) if self._configs else []
        yield
        load_settings(optimizer, settings)

    @property
    def _end(self) -> int:
        return min((self._epoch + 1) * self._steps, self._last)

    def _count_epochs(self, epochs: int) -> None:
        progress = self._trainer.fit_loop.epoch_progress
        progress.reset()
        progress.increment_by(epochs)

    def _go_to(self, step: int) -> None:
        while self._now < step:
            epoch, taken = divmod(self._now, self._steps)
            self._now += 1
            self._show(self._now)
            self._step_schedulers("step", min((taken + 1) * self._accumulation, self.batches))
            if taken + 1 == self._steps:
                self._step_schedulers("epoch", epoch + 1)
        self._show(self._now)

    def _step_schedulers(self, interval: str, count: int) -> None:
        for config in self._configs:
            if config.interval == interval and count % config.frequency == 0:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                    hook = "lr_scheduler_step"
                    _call_lightning_module_hook(self._trainer, hook, config.scheduler, None)

    def _show(self, step: int) -> None:
        """As `global_step`, and as the loggers' step."""
        loop = self._trainer.fit_loop.epoch_loop
        total = loop.automatic_optimization.optim_progress.optimizer.step.total
        total.ready = total.completed = loop._batches_that_stepped = step
