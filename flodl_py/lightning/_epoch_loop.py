"""Lightning's loop over an epoch's batches, for this rank's share of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer.call import _call_lightning_module_hook

from flodl_py import Run
from flodl_py._training.integration import RunControl
from flodl_py.lightning._clock import Clock
from flodl_py.lightning._refusals import refusal
from flodl_py.lightning._strategy import RankStrategy

_NO_MORE = object()


class _OneBatch(_DataFetcher):
    """Nothing is fetched ahead: a window may close as a batch is taken, and count all before it."""

    def __init__(self, batch: Any, *, is_last: bool) -> None:
        super().__init__()
        self.iterator = iter([(batch, 0, 0)])
        self.done = is_last


class EpochLoop(_TrainingEpochLoop):
    def __init__(
        self, theirs: _TrainingEpochLoop, run: Run, strategy: RankStrategy, clock: Clock
    ) -> None:
        self.__dict__.update(theirs.__dict__)
        self._run = run
        self._control = RunControl(run)
        self._strategy = strategy
        self._clock = clock
        self._validated_at = 0  # in all ranks' batches of this epoch
        self._reported: dict[str, torch.Tensor] = {}

    @property
    def is_stopped(self) -> bool:
        is_asked = self.trainer.should_stop and self.trainer.fit_loop._can_stop_early
        return is_asked or self._control.is_abandoned

    def train(self) -> bool:
        """Returns whether it went on to the epoch's end, where all ranks hold the same weights."""
        self.reset()
        self._validated_at = 0
        clock, batches = self._clock, iter(self._run.loader)
        while self._train_a_step(batches):
            done = self._control.batches_done()
            if self.is_stopped or clock.batches_due <= min(done, clock.batches - 1):
                return False
            if self._is_validation_due(min(int(done), clock.batches - 1)):
                self._validate()
        if self._control.is_abandoned:
            clock.catch_up(*self._control.committed)
        return not self._control.is_abandoned

    def end(self) -> None:
        self.batch_progress.is_last_batch = True
        is_due = self._is_validation_due(self._clock.batches_due)
        if is_due or (self.is_stopped and self._should_check_val_epoch()):
            self._validate()

    def end_after_missing_the_last_epoch(self) -> None:
        """Or this rank's checkpoints would hold nothing newer than the last epoch that it saw."""
        trainer = self.trainer
        self.batch_progress.is_last_batch = True
        if trainer.enable_validation:
            self._validate()
        for saver in trainer.checkpoint_callbacks:
            # A metric of the training would be missing, or that of older weights.
            if trainer.enable_validation or not getattr(saver, "monitor", None):
                saver.on_train_epoch_end(trainer, trainer.lightning_module)
        trainer.fit_loop.epoch_progress.increment_by(1)

    def report(self) -> None:
        """Pass on what was logged since the last call."""
        logged = self.trainer._logger_connector._logged_metrics
        fresh = {n: v for n, v in logged.items() if v is not self._reported.get(n)}
        self._reported.update(fresh)
        self._run.log(**{n: v for n, v in fresh.items() if torch.as_tensor(v).numel() == 1})

    def _train_a_step(self, batches: Iterator[Any]) -> bool:
        accumulation = self.trainer.accumulate_grad_batches
        for index in range(accumulation):
            with self._clock.keeping_rates():
                batch = next(batches, _NO_MORE)
            if batch is _NO_MORE or self._control.is_abandoned:
                return False
            if not index:
                self._clock.begin_step(self._control.batches_done(in_hand=1))
            # Lightning steps on a last batch, so no window commits one whose gradient is unspent.
            is_last = self._control.is_dry
            steps = is_last or index == accumulation - 1
            with contextlib.nullcontext() if steps else self._control.accumulating():
                self._train_a_batch(_OneBatch(batch, is_last=is_last))
            if is_last:  # more may come from a lost rank, and Lightning zeroes by `batch_idx`
                self.batch_progress.current.increment_by(accumulation - index - 1)
                break
        self._batches_that_stepped += 1
        self._save_loggers_on_train_batch_end()
        return True

    def _train_a_batch(self, fetcher: _OneBatch) -> None:
        try:
            self.advance(fetcher)
        except StopIteration:
            raise refusal(
                "an on_train_batch_start that returns -1",
                "Its batch would count as trained. Set trainer.should_stop or limit_train_batches.",
            ) from None
        self.report()

    def _is_validation_due(self, batches_done: int) -> bool:
        trainer = self.trainer
        if not self._should_check_val_epoch():
            return False
        if not (period := trainer.val_check_batch):  # it goes by the time
            return self._should_check_val_fx(_DataFetcher())
        before = 0
        if trainer.check_val_every_n_epoch is None:  # it counts on across epochs
            before = trainer.current_epoch * self._clock.batches
        if (before + batches_done) // period <= (before + self._validated_at) // period:
            return False
        self._validated_at = batches_done
        return True

    def _validate(self) -> None:
        trainer, logs = self.trainer, self.trainer._logger_connector
        with self._strategy.busy():
            trainer.validating = True
            first_loop_iter = logs._first_loop_iter
            _call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
            self.val_loop.run()
            trainer.training = True
            logs._first_loop_iter = first_loop_iter
        self.report()

    def _num_ready_batches_reached(self) -> bool:
        """Not by their number: a rank may take few of the loader's batches, or some twice."""
        return self.batch_progress.is_last_batch

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if update_plateau_schedulers:  # the clock steps the others
            super().update_lr_schedulers(interval, update_plateau_schedulers)
