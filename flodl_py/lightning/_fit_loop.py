"""Lightning's loop over the epochs, for those that the run gives this rank."""

import contextlib
import signal
from collections.abc import Generator
from typing import Any, cast

from lightning.pytorch.loops.fit_loop import _FitLoop

from flodl_py import Run, join
from flodl_py._training.integration import RunControl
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
        with clock.keeping_rates():
            run = join(
                trainer.lightning_module,
                optimizer,
                loader,
                next(plateaus, None),
                extra_state=self._extra_state,
                **self._options,
            )
        self._strategy.take_part(run, trainer)
        with contextlib.closing(
            cast(Generator[int, None, None], run.epochs(clock.epochs))
        ) as epochs:
            self._train(run, epochs, clock)
        self.on_run_end()

    def _train(self, run: Run, epochs: Generator[int, None, None], clock: Clock) -> None:
        self.epoch_loop = loop = EpochLoop(self.epoch_loop, run, clock)
        while not loop.is_stopped:
            with clock.keeping_rates():
                epoch = next(epochs, None)
            if epoch is None:
                clock.end_training()
                return
            clock.begin_epoch(epoch)
            self._stopping.begin_epoch(epoch)
            if loop.is_stopped:
                break
            self.on_advance_start()
            is_whole = loop.train()
            if not is_whole:  # first, so that what is validated and saved is what all agree on
                with clock.keeping_rates():
                    RunControl(run).finish(epochs)
            self._end_epoch(run, loop, clock, is_counted=is_whole or not loop.is_stopped)
        RunControl(run).finish(epochs)

    def _end_epoch(self, run: Run, loop: EpochLoop, clock: Clock, *, is_counted: bool) -> None:
        with run.busy():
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
            raise SystemExit(0)
