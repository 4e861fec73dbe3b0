"""Lightning's loop over the epochs, for those that the run gives this rank."""

import contextlib
import signal
from collections.abc import Generator
from typing import Any, cast

from lightning.pytorch.loops.fit_loop import _FitLoop

from flodl_py import Run, join
from flodl_py._base.logs import get_logger
from flodl_py._training.integration import Accumulated, RunControl, sigterm_status
from flodl_py.lightning._clock import Clock
from flodl_py.lightning._epoch_loop import EpochLoop
from flodl_py.lightning._limit import limited
from flodl_py.lightning._refusals import check_fit, checked_loader
from flodl_py.lightning._stopping import Stopping
from flodl_py.lightning._strategy import RankStrategy


class FitLoop(_FitLoop):
    def __init__(
        self, theirs: _FitLoop, strategy: RankStrategy, options: dict[str, Any], extra_state: Any
    ) -> None:
        self.__dict__.update(theirs.__dict__)
        self._strategy = strategy
        self._options = options
        self._stopping = Stopping(self.trainer)
        self._extra_state = {"script": extra_state, "stopping": self._stopping}

    def run(self) -> None:
        trainer = self.trainer
        check_fit(trainer)
        self.setup_data()
        if self.skip:
            return
        assert self._combined_loader is not None and self._data_fetcher is not None
        self._data_fetcher.teardown()  # it has started the whole loader's workers
        self._data_fetcher = None
        loader = limited(checked_loader(self._combined_loader.flattened), int(self.max_batches))
        self.reset()
        self.on_run_start()
        self._leave_sigterm_to_the_run()
        clock, optimizer = Clock(trainer, len(loader)), trainer.optimizers[0]
        # Its steps depend on a metric and cannot be replayed, so the run carries its state.
        plateaus = (c.scheduler for c in trainer.lr_scheduler_configs if c.reduce_on_plateau)
        given: Any = loader
        if self._options["policy"] in ("exact", "auto"):  # whose first window must hold a step
            given = Accumulated(loader, trainer.accumulate_grad_batches)
        with clock.keeping_rates():
            run = join(
                trainer.lightning_module,
                optimizer,
                given,
                next(plateaus, None),
                extra_state=self._extra_state,
                **self._options,
            )
        self._strategy.take_part(run, trainer)
        epochs = cast(Generator[int, None, None], run.epochs(clock.epochs))
        with contextlib.closing(epochs):
            self._train(run, epochs, clock)
        self.on_run_end()

    def _train(self, run: Run, epochs: Generator[int, None, None], clock: Clock) -> None:
        self.epoch_loop = loop = EpochLoop(self.epoch_loop, run, self._strategy, clock)
        control, last = RunControl(run), -1  # the last epoch that this rank had a part in
        while not loop.is_stopped:
            with clock.keeping_rates():
                epoch = next(epochs, None)
            if epoch is None:
                break
            clock.begin_epoch(epoch)
            self._stopping.begin_epoch(epoch)
            if loop.is_stopped:
                break
            self.on_advance_start()
            is_whole = loop.train()
            if not is_whole:  # first, so that what is validated and saved is what all agree on
                with clock.keeping_rates():
                    control.finish(epochs)
            self._end_epoch(loop, clock, is_counted=is_whole or not loop.is_stopped)
            last = epoch
        else:
            control.finish(epochs)
            return
        epoch, batches = control.committed
        with clock.keeping_rates():
            control.finish(epochs)
        if epoch + bool(batches) > last + 1:
            clock.catch_up(epoch, batches)
            loop.end_after_missing_the_last_epoch()
            get_logger("training").info(
                "this rank missed the last epochs, so it has checkpoints only of their end",
                first=last + 1,
            )

    def _end_epoch(self, loop: EpochLoop, clock: Clock, *, is_counted: bool) -> None:
        with self._strategy.busy():
            if is_counted:
                clock.end_epoch()
            loop.end()
            self.on_advance_end()
        loop.report()
        self._stopping.end_epoch()

    def _leave_sigterm_to_the_run(self) -> None:
        """Lightning's handler would end the process in the middle of a window."""
        signals = self.trainer._signal_connector
        if (theirs := signals._original_handlers.get(signal.SIGTERM)) is not None:
            signals._register_signal(signal.SIGTERM, theirs)
        if signals.received_sigterm:
            raise SystemExit(sigterm_status())
