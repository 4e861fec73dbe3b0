"""Follows the steps of every optimizer, since a script may wrap, replace or add to its own."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.optim.optimizer import (
    Optimizer,
)

from flodl_py._base.logs import get_logger
from flodl_py._localsgd import events as e
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._training.cuda_graphs import IdleSteps, UnseenSteps
from flodl_py._training.gradient_hooks import GradientHooks
from flodl_py._training.inner_optimizer import drop_gradients
from flodl_py._training.optimizer_hooks import around_steps
from flodl_py._training.replica import Replica
from flodl_py._training.schedules import schedulers_of
from flodl_py._training.step_scaling import Arguments, StepScaling, closure_of
from flodl_py._training.user_objects import UserObjects

_RATE_CHANGES = 4  # within one epoch, which are a schedule by the step
_CROWD = 1.25  # below which this rank takes nearly all steps


class StepHooks:
    def __init__(
        self,
        objects: UserObjects,
        machine: TrainingMachine,
        replica: Replica,
        gradients: GradientHooks,
        send: Callable[[e.Event], object],
    ) -> None:
        self.thread = threading.get_ident()  # that runs the script's loop
        self._objects = objects
        self._machine = machine
        self._replica = replica
        self._gradients = gradients
        self._send = send
        self._scaling = StepScaling()
        self._idle_steps = IdleSteps()
        self._unseen_steps = UnseenSteps(objects.tensors)
        self._batches = 0
        self._is_in_batch = False
        self._rate = 1.0  # of the step in hand
        self._rates: set[float] | None = set()  # of this epoch, until it has warned of them

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.thread = threading.get_ident()
        with contextlib.closing(self._scaling), around_steps(self._before_step, self._after_step):
            try:
                yield
            finally:
                self._replica.gauges.end_batch()

    def begin_epoch(self) -> None:
        self._is_in_batch = False
        if self._rates:
            self._rates.clear()

    def begin_batch(self) -> None:
        self._batches, self._is_in_batch = self._batches + 1, True
        self._unseen_steps.begin_batch(self._batches)
        self._replica.gauges.begin_batch()

    def note_evaluation(self) -> None:
        self._unseen_steps.note_sync()

    def end_batch(self) -> None:
        self._is_in_batch = False
        self._scaling.end()
        self._unseen_steps.end_batch()
        self._replica.gauges.end_batch()

    def _before_step(
        self, optimizer: Optimizer, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Arguments | None:
        inner, local = self._objects.inner, self._machine.local
        if threading.get_ident() == self.thread:
            inner.survey(optimizer, self._batches if self._is_in_batch else None)
        if not inner.steps_the_model(optimizer):
            return None
        self._unseen_steps.note_step()
        inner.before_step(optimizer, local.epoch)
        self._objects.tensors.writes.before_step()
        self._replica.weights.watch_for_thaws()
        self._watch_the_rate()
        if not self._scaling.is_active:  # else this one is inside a wrapper's step
            self._rate = self._replica.gauges.begin_step(optimizer, local.inner_scale)
        if not (closure := closure_of((positional, keywords))):
            self._idle_steps.note(optimizer)
        if self._machine.evaluator.is_step_void:
            drop_gradients(optimizer)
        check_gradients = partial(self._gradients.before_step, optimizer)
        if closure:
            self._machine.gradients.expect_step()
        else:
            check_gradients()
        return self._scaling.begin((positional, keywords), local.inner_scale, check_gradients)

    def _after_step(self, optimizer: Optimizer) -> None:
        if self._objects.inner.steps_the_model(optimizer):
            self._scaling.end(optimizer)
            self._objects.tensors.writes.after_step()
            if self._replica.feed:
                self._replica.feed.note_optimizer_step()
            self._send(e.Stepped(self._rate))

    def _watch_the_rate(self) -> None:
        if self._rates is None or self._objects.schedules:
            return
        machine, rate = self._machine, self._objects.optimizers[0].param_groups[0].get("lr")
        is_shared_out = not machine.local.share and machine.timer.crowd > _CROWD
        if is_shared_out and isinstance(rate, float) and not self._scaling.is_active:
            self._rates.add(rate)
        if len(self._rates) > _RATE_CHANGES:
            self._rates = None
            if self._replica.feed and not schedulers_of(self._objects.optimizers):
                return  # so it is set from the step's number
            get_logger("training").warning(
                "the script sets its rate by the step, but this rank takes only some of the steps",
                fix="Give join() the scheduler, or set the rate from the numbers of run.steps.",
            )
