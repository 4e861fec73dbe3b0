"""Drives the training machine: the script's loops and steps go in, and its actions are done."""

import contextlib
import secrets
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import get_logger
from flodl_py._base.run_name import find_origin, find_run_name
from flodl_py._client.connecting import Destination
from flodl_py._localsgd import actions as a
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd import events as e
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._localsgd.procedure import Action, Done, Failed, Procedure, Return, resume
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.spec import TrainingOptions
from flodl_py._training.checkpoint_client import CheckpointClient
from flodl_py._training.gradient_hooks import GradientHooks
from flodl_py._training.metrics import Metrics
from flodl_py._training.reconnecting_group import ReconnectingGroup
from flodl_py._training.replica import Replica
from flodl_py._training.signals import Sigterm
from flodl_py._training.step_scaling import Arguments, StepScaling, closure_of
from flodl_py._training.user_objects import UserObjects


class TrainingDriver:
    def __init__(
        self,
        destination: Destination,
        objects: UserObjects,
        options: TrainingOptions,
        metrics: Metrics,
    ) -> None:
        """Returns once this rank holds the run's state."""
        spec, deadlines = objects.spec(find_run_name(), options), Deadlines.from_environment()
        batches, lineage = objects.batches, secrets.token_hex(8)
        state = ReplicatedState.initial(
            lineage, batches.seed, spec.sampling.size, objects.trained(options), batches.shards()
        )
        self.local = LocalState(spec, options, deadlines, batches.profile, state, objects.weights())
        self.local.launch.origin = find_origin(spec.run)
        self.machine = TrainingMachine(self.local)
        self.replica = Replica(objects, self.machine, metrics)
        self.hooks = GradientHooks(objects.tensors, self.machine.gradients, self.send)
        self._scaling = StepScaling()
        self._sigterm = Sigterm()
        self._objects = objects
        self._log = get_logger("training")
        self._checkpoints = CheckpointClient(destination, deadlines, spec.run)
        self._group = ReconnectingGroup(
            destination, self._sigterm, self._checkpoints.refuse_if_finished
        )
        try:
            self.send(e.JoinWanted())
        except BaseException:
            self._group.close()
            raise

    @property
    def rank(self) -> int:
        return self.local.rank

    @property
    def is_leader(self) -> bool:
        return self.local.is_leader

    def epochs(self, count: int) -> Generator[int, None, None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._sigterm.listening())
            stack.callback(self._leave)
            # On every optimizer, since a script may wrap or replace the one that it joined with.
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            while (epoch := self.send(e.EpochWanted(count))) is not None:
                self._objects.batches.begin_epoch(self.local.replicated.seed, epoch)
                yield epoch

    def batches(self) -> Generator[Any, None, None]:
        wanted = e.BatchWanted(self.send(e.LoaderOpened()))
        while self.send(wanted):
            self.hooks.begin_batch()
            yield self.replica.pop_batch()
            self._scaling.end()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.send(e.Busy(begins=True))
        try:
            yield
        finally:
            self.send(e.Busy(begins=False))

    def send(self, event: e.Event) -> Any:
        """Returns what the event does, once all its actions are done."""
        return self._drive(self._handle, event)

    def _now(self) -> float:
        return time.monotonic()

    def _handle(self, event: Any) -> Action[Any] | Return:
        now = self._now()
        if self._sigterm.has_come:  # not from the handler, which may interrupt the machine
            self.machine.handle(e.Signalled(), now)
        return self.machine.handle(event, now)

    def _drive(self, advance: Callable[[Any], Action[Any] | Return], event: object) -> Any:
        while not isinstance(action := advance(event), Return):
            try:
                event = Done(self._perform(action))
            except BaseException as error:  # KeyboardInterrupt too, so that the procedure ends
                event = Failed(error)
        return action.value

    def _perform(self, action: Action[Any]) -> object:
        match action:
            case a.ScriptAction():
                return self.replica.perform(action)
            case a.WeightsAction():
                return self.replica.weights.perform(action)
            case a.GroupAction():
                return self._group.perform(action)
            case c.CheckpointAction():
                return self._checkpoints.perform(action)
            case a.Spawn(procedure):
                return self._spawn(procedure)
            case a.Poll(task):
                return cast(Future[object], task).done()
            case a.Wait(task):
                return cast(Future[object], task).result()
            case a.ReadClock():
                return self._now()
            case a.Log(level, event, fields):
                getattr(self._log, level)(event, **fields)
            case a.Sleep(seconds):
                time.sleep(seconds)
            case a.Exit(code):
                raise SystemExit(code)
        return None

    def _spawn(self, procedure: Procedure[object]) -> Future[object]:
        """Not in a pool, whose threads would keep a script that has failed from exiting."""
        task: Future[object] = Future()

        def run() -> None:
            try:
                task.set_result(self._drive(partial(resume, procedure), Done()))
            except BaseException as error:
                task.set_exception(error)

        threading.Thread(target=run, name="flodl", daemon=True).start()
        return task

    def _before_step(
        self, optimizer: Optimizer, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Arguments | None:
        if not self._objects.inner.steps_the_model(optimizer):
            return None
        self._objects.inner.before_step(optimizer, self.local.epoch)
        self.replica.watch_for_thaws()
        check_gradients = partial(self.hooks.before_step, optimizer)
        if closure_of((positional, keywords)):
            self.machine.gradients.expect_step()
        else:
            check_gradients()
        return self._scaling.begin((positional, keywords), self.local.inner_scale, check_gradients)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._objects.inner.steps_the_model(optimizer):
            self._scaling.end(optimizer)
            self.send(e.Stepped())

    def _leave(self) -> None:
        self._scaling.close()
        self.hooks.close()
        self._objects.batches.close()
        with contextlib.closing(self._group):
            if not sys.is_finalizing():
                self.send(e.LoopLeft())
