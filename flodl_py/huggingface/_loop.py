"""The run's epochs and steps, in the place of the Trainer's. Each step is the Trainer's own."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from transformers import DefaultFlowCallback, ProgressCallback

from flodl_py import Run
from flodl_py._base.logs import get_logger
from flodl_py._training.integration import RunControl
from flodl_py.huggingface._flow import Flow
from flodl_py.huggingface._monitor import Monitor, StepCount
from flodl_py.huggingface._patching import replaced
from flodl_py.huggingface._refusals import refusal
from flodl_py.huggingface._steps import EpochLayout
from flodl_py.huggingface._weighing import Weighing

_EARLY_PART = 1 / 8  # of the interval, by which an evaluation may come before its step


def cast_as(trainer: Any, rank: int, *, leads: bool) -> None:
    """Process 0 is the one that writes to `output_dir`, in `save_model` and `save_state` too."""
    # A copy, since accelerate shares the original and relies on being process 0 of 1.
    state = trainer.args.distributed_state = copy.copy(trainer.args.distributed_state)
    state.process_index = state.local_process_index = 0 if leads else max(rank, 1)
    trainer.state.is_local_process_zero = leads


class TrainerLoop:
    def __init__(
        self,
        trainer: Any,
        layout: EpochLayout,
        arguments: dict[str, Any],
        scheduler: Any,
        monitor: Monitor | None,
    ) -> None:
        """`arguments` are those of the Trainer's `_run_epoch`. `scheduler` is given to `join`."""
        self._trainer = trainer
        self._layout = layout
        self._arguments = arguments
        self._monitor = monitor
        self._flow = Flow(layout.steps_an_epoch, monitor)
        self._clock = scheduler if hasattr(scheduler, "last_epoch") else scheduler._schedulers[0]
        self._origin = self._clock.last_epoch
        self._trainers_report = trainer._maybe_log_save_evaluate
        self._is_in_epoch = True  # the Trainer has announced the first

    def train(self, run: Run) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._run, self._control = run, RunControl(run)
        self._weighing = Weighing(trainer, self._layout, self._control)
        if self._monitor:
            self._monitor.take_part(self._control)
        callbacks = [
            self._flow if type(each) is DefaultFlowCallback else each for each in handler.callbacks
        ]
        with (
            replaced(handler, callbacks=callbacks),
            replaced(trainer, _maybe_log_save_evaluate=self._report),
        ):
            self._train_on_stream() if self._layout.is_stream else self._train_epochs()
            self._move_to(self._position)
            bars: list[Any] = [each for each in callbacks if isinstance(each, ProgressCallback)]
            for bar in bars:  # the last step may have been another rank's
                bar.on_step_end(trainer.args, trainer.state, trainer.control)
            if self._monitor:
                self._monitor.finish()
            else:
                self._report_the_last()
        trainer.control.should_training_stop = True

    @property
    def _position(self) -> int:
        """All ranks' steps so far, as the run keeps the scheduler at that."""
        return int(self._clock.last_epoch - self._origin)

    def _train_epochs(self) -> None:
        epochs: Any = self._run.epochs(self._layout.epochs)
        with contextlib.closing(epochs):  # an error takes the rank out, whoever keeps its traceback
            # A rank that was told to stop stays to the end, so that its last window is committed.
            for epoch in epochs:
                if not self._trainer.control.should_training_stop:
                    self._train_epoch(epoch)

    def _train_epoch(self, epoch: int) -> None:
        trainer, layout = self._trainer, self._layout
        if hasattr(layout.loader.dataset, "set_epoch"):
            layout.loader.dataset.set_epoch(epoch)
        for batches in self._run.loader:
            if self._control.is_abandoned:
                trainer.control.should_training_stop = True
                break
            self._step(batches)
            if trainer.control.should_training_stop or trainer.control.should_epoch_stop:
                break
        else:
            self._end_of_batches(epoch)
        self._end_epoch()
        if trainer.control.should_training_stop:
            self._control.give_up()
            get_logger("training").warning("a callback stopped this rank, which awaits the others")

    def _train_on_stream(self) -> None:
        trainer = self._trainer
        steps: Any = self._control.steps(trainer.state.max_steps, partial(self._end_of_batches, 0))
        with contextlib.closing(steps):
            for batches in steps:
                self._step(batches)
                if trainer.control.should_training_stop:
                    self._control.stop()

    def _end_of_batches(self, epoch: int) -> None:
        """All ranks hold the same weights here, and the run has not finished yet."""
        layout = self._layout
        if not self._control.is_stopped:
            steps = self._trainer.state.max_steps if layout.is_unbroken else layout.steps_an_epoch
            self._move_to((epoch + 1) * steps)
        self._end_epoch()
        if self._monitor and epoch == layout.epochs - 1 and not self._control.is_stopped:
            self._report_the_last()
        if self._monitor and (epoch == layout.epochs - 1 or self._control.is_stopped):
            self._monitor.load_best()  # so that the run's last checkpoint holds it

    def _step(self, batches: list[Any]) -> None:
        trainer, state, layout = self._trainer, self._trainer.state, self._layout
        before = state.global_step
        # Never backwards, though an estimate may prove too high.
        self._move_to(min(max(self._position, state.global_step - 1), state.max_steps - 1))
        if not self._is_in_epoch:
            self._is_in_epoch = True
            trainer.control = trainer.callback_handler.on_epoch_begin(
                trainer.args, state, trainer.control
            )
        with self._monitor.step() if self._monitor else contextlib.nullcontext():
            self._run_trainers_step(batches)
        if layout.is_unbroken and trainer.control.should_epoch_stop:
            raise refusal("should_epoch_stop", "It needs a whole number of epochs, and no stream.")
        is_new_pass = state.global_step // layout.steps_an_epoch > before // layout.steps_an_epoch
        if layout.is_unbroken and is_new_pass and state.global_step < state.max_steps:
            self._end_epoch()

    def _run_trainers_step(self, batches: list[Any]) -> None:
        trainer, counts_apart = self._trainer, isinstance(self._clock, StepCount)
        if counts_apart:
            self._clock.step()
        with self._as_one_step(), self._weighing.step(batches) as weighed:
            one_step = {
                "train_dataloader": weighed,
                "steps_in_epoch": len(weighed),
                "num_update_steps_per_epoch": 1,
            }
            type(trainer)._run_epoch(trainer, **self._arguments | one_step)
        # One that fp16 has skipped has used up its samples all the same.
        if trainer.accelerator.optimizer_step_was_skipped and not counts_apart:
            trainer.lr_scheduler.step()

    @contextlib.contextmanager
    def _as_one_step(self) -> Iterator[None]:
        """Inside, the Trainer's "epoch" has no end to announce, and cannot be left halfway."""
        handler, held = self._trainer.callback_handler, set[str]()
        on_substep_end = handler.on_substep_end

        def hold_stops(*event: Any) -> Any:
            control = on_substep_end(*event)
            for name in ("should_epoch_stop", "should_training_stop"):
                if getattr(control, name):
                    held.add(name)
                    setattr(control, name, False)
            return control

        with replaced(
            handler, on_substep_end=hold_stops, on_epoch_end=lambda args, state, control: control
        ):
            yield
        for name in held:
            setattr(self._trainer.control, name, True)

    def _end_epoch(self) -> None:
        trainer = self._trainer
        if self._is_in_epoch:
            self._is_in_epoch = False
            trainer.control = trainer.callback_handler.on_epoch_end(
                trainer.args, trainer.state, trainer.control
            )
            self._report_between_steps()

    def _move_to(self, step: int) -> None:
        trainer, state = self._trainer, self._trainer.state
        cast_as(trainer, self._run.rank, leads=self._run.is_leader)
        # Losses are divided by the steps since these two, which must stay this rank's own.
        trainer._globalstep_last_logged += step - state.global_step
        trainer._initial_global_step += step - state.global_step
        state.global_step, state.epoch = step, step / self._layout.steps_an_epoch

    def _report_the_last(self) -> None:
        trainer = self._trainer
        self._flow.ask_for_the_last(trainer.args, trainer.state, trainer.control)
        self._report_between_steps()

    def _report_between_steps(self) -> None:
        trainer, given = self._trainer, self._arguments
        self._report(
            trainer._tr_loss,
            None,
            given["model"],
            given["trial"],
            int(trainer.state.epoch),
            given["ignore_keys_for_eval"],
            given["start_time"],
        )

    def _report(self, *arguments: Any, **options: Any) -> None:
        """Every rank logs. One evaluates and saves."""
        report = partial(self._trainers_report, *arguments, **options)
        if self._monitor and self._trainer.control.should_evaluate:
            self._monitor.evaluate(partial(self._report_for_all, report), self._is_still_due)
            self._trainer.control.should_evaluate = self._trainer.control.should_save = False
        self._report_as_leader(report)

    def _is_still_due(self) -> bool:
        """Once the ranks have met. Early evaluations, on a high estimate, would use up patience."""
        state, interval = self._trainer.state, self._trainer.state.eval_steps
        if self._trainer.args.eval_strategy != "steps" or state.global_step >= state.max_steps:
            return True
        if state.global_step - self._position <= interval * _EARLY_PART:
            return True
        due_at = state.global_step // interval * interval
        self._move_to(self._position)
        return bool(state.global_step >= due_at)

    def _report_for_all(self, report: Callable[[], None]) -> None:
        cast_as(self._trainer, self._run.rank, leads=True)
        report()
        cast_as(self._trainer, self._run.rank, leads=self._run.is_leader)

    def _report_as_leader(self, report: Callable[[], None]) -> None:
        """Only "exact" waits for it."""
        control = self._trainer.control
        if control.should_evaluate or control.should_save:
            self._control.expect_delay()
        if not self._run.is_leader:
            control.should_evaluate = control.should_save = False
        is_slow = control.should_evaluate or control.should_save
        with self._run.busy() if is_slow else contextlib.nullcontext():
            report()
