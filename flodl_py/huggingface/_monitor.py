"""Evaluations that steer the training: early stopping, the best model and plateau schedulers.

One rank evaluates the agreed weights while the others wait. All ranks then take up its outcome,
also those that rest, so that any of them can carry on after a death.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import EarlyStoppingCallback, optimization

from flodl_py._training.integration import RunControl, load_settings, settings_of
from flodl_py.huggingface._patching import replaced


class Outcome(msgspec.Struct, frozen=True):
    """Of the last evaluation, with all that came before it."""

    step: int = 0
    metric: float | None = None  # for a plateau scheduler
    is_best: bool = False  # and saved, so the Trainer alone would load it at the end
    stops: bool = False
    patience: tuple[int, ...] = ()  # that each EarlyStoppingCallback has used up
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None


class StepCount:
    """For the run to keep at the number of all ranks' steps, which a plateau scheduler lacks."""

    def __init__(self) -> None:
        self.last_epoch = 0

    def step(self) -> None:
        self.last_epoch += 1

    def state_dict(self) -> dict[str, int]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.last_epoch = state["last_epoch"]


def has_plateau(trainer: Any) -> bool:
    return isinstance(trainer.lr_scheduler, ReduceLROnPlateau | optimization.GreedyLR)


def needs_monitor(trainer: Any) -> bool:
    return bool(trainer.args.load_best_model_at_end or _stoppers(trainer) or has_plateau(trainer))


class Monitor:
    """Part of the run's `extra_state`."""

    def __init__(self, trainer: Any, optimizer: Optimizer) -> None:
        self._trainer = trainer
        self._optimizer = optimizer
        self._plateau = trainer.lr_scheduler if has_plateau(trainer) else None
        self._best_weights: dict[str, Any] = {}  # in memory, since a checkpoint is on one machine
        self._schedule = self._read_schedule()
        self.outcome = self._read_outcome(Outcome())

    def take_part(self, control: RunControl) -> None:
        self._control = control
        control.overhear(self._hear)
        self._stop_if_decided()

    def state_dict(self) -> dict[str, Any]:
        outcome = msgspec.structs.asdict(self.outcome)
        return {"outcome": outcome, "schedule": self._schedule, "weights": self._best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._schedule, self._best_weights = copy.deepcopy((state["schedule"], state["weights"]))
        self._write_outcome(Outcome(**state["outcome"]))

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """The run moves a `StepCount` back with the rates that it had then, which may be stale."""
        if self._schedule:
            load_settings(self._optimizer, self._schedule["settings"])
        yield
        self._stop_if_decided()

    def evaluate(self, report: Callable[[], None], is_due: Callable[[], bool]) -> None:
        """One rank calls `report`, in which the Trainer evaluates, and saves if that is due."""
        before, result = self.outcome, b""
        is_chosen = self._control.begin_evaluation()
        try:
            if is_due() and is_chosen and self.outcome == before:  # or another has just evaluated
                result = msgspec.msgpack.encode(self._evaluated(report))
        finally:  # the other ranks wait
            results = self._control.end_evaluation(result)
        if not is_chosen:
            self._hear(results)
        self._stop_if_decided()

    def load_best(self) -> None:
        self._control.load_weights(self._best_weights)

    def finish(self) -> None:
        """Before the Trainer's own end, which would read the best checkpoint."""
        self.load_best()
        self._write_schedule()
        trainer, state = self._trainer, self._trainer.state
        if state.best_model_checkpoint and not Path(state.best_model_checkpoint).is_dir():
            state.best_model_checkpoint = None  # another machine has it
        if self._best_weights and state.best_model_checkpoint:
            vars(trainer)["_load_best_model"] = lambda: vars(trainer).pop("_load_best_model")

    def _evaluated(self, report: Callable[[], None]) -> Outcome:
        trainer, state = self._trainer, self._trainer.state
        evaluate, save = trainer._evaluate, trainer._save_checkpoint
        metrics: dict[str, float] = {}
        has_saved = False

        def note_metrics(*arguments: Any, **options: Any) -> dict[str, float]:
            metrics.update(evaluate(*arguments, **options))
            return metrics

        def note_saving(*arguments: Any, **options: Any) -> None:
            nonlocal has_saved
            save(*arguments, **options)
            has_saved = True

        self._write_schedule()
        with (
            replaced(trainer, _evaluate=note_metrics, _save_checkpoint=note_saving),
            replaced(trainer.control, should_training_stop=False),  # which is for one rank
        ):
            report()
            stops = trainer.control.should_training_stop
        name = f"eval_{(trainer.args.metric_for_best_model or '').removeprefix('eval_')}"
        is_best = has_saved and state.best_global_step == state.global_step
        metric = float(metrics[name]) if self._plateau else None
        self._adopt(self._read_outcome(Outcome(state.global_step, metric, is_best, stops)))
        return self.outcome

    def _hear(self, results: list[bytes]) -> None:
        for result in results:
            outcome = msgspec.msgpack.decode(result, type=Outcome)
            if self._plateau:
                self._write_schedule()
                self._plateau.step(outcome.metric)
            self._adopt(outcome)
        self._stop_if_decided()

    def _adopt(self, outcome: Outcome) -> None:
        self._write_outcome(outcome)
        self._schedule = self._read_schedule()
        if outcome.is_best and self._trainer.args.load_best_model_at_end:
            self._best_weights = self._control.agreed_weights()

    def _stop_if_decided(self) -> None:
        if self.outcome.stops:
            self._control.stop()

    def _read_outcome(self, outcome: Outcome) -> Outcome:
        state, stoppers = self._trainer.state, _stoppers(self._trainer)
        return msgspec.structs.replace(
            outcome,
            patience=tuple(each.early_stopping_patience_counter for each in stoppers),
            best_metric=None if state.best_metric is None else float(state.best_metric),
            best_global_step=state.best_global_step,
            best_model_checkpoint=state.best_model_checkpoint,
        )

    def _write_outcome(self, outcome: Outcome) -> None:
        self.outcome, state = outcome, self._trainer.state
        for stopper, used in zip(_stoppers(self._trainer), outcome.patience, strict=False):
            stopper.early_stopping_patience_counter = used
        state.best_metric, state.best_global_step = outcome.best_metric, outcome.best_global_step
        state.best_model_checkpoint = outcome.best_model_checkpoint

    def _read_schedule(self) -> dict[str, Any] | None:
        if not self._plateau:
            return None
        state = copy.deepcopy(self._plateau.state_dict())
        return {"scheduler": state, "settings": settings_of(self._optimizer)}

    def _write_schedule(self) -> None:
        if self._plateau and self._schedule:
            self._plateau.load_state_dict(copy.deepcopy(self._schedule["scheduler"]))
            load_settings(self._optimizer, self._schedule["settings"])


def _stoppers(trainer: Any) -> list[Any]:
    callbacks = trainer.callback_handler.callbacks
    return [each for each in callbacks if isinstance(each, EarlyStoppingCallback)]
