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

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import MIB
from flodl_py._base.logs import get_logger
from flodl_py._base.run_name import find_origin, find_run_name
from flodl_py._base.variables import choice
from flodl_py._client.connecting import Destination
from flodl_py._localsgd import actions as a
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd import events as e
from flodl_py._localsgd.evaluation_part import Part, Span
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._localsgd.procedure import Action, Done, Failed, Procedure, Return, resume
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.spec import TrainingOptions
from flodl_py._localsgd.spool import MemorySpool
from flodl_py._net.failure_report import report_uncaught_error
from flodl_py._training.checkpoint_client import CheckpointClient
from flodl_py._training.device_timer import DeviceTimer
from flodl_py._training.gradient_hooks import GradientHooks
from flodl_py._training.memory_check import check_memory
from flodl_py._training.metrics import Metrics
from flodl_py._training.peeks import Peeks
from flodl_py._training.reconnecting_group import ReconnectingGroup
from flodl_py._training.replica import Replica
from flodl_py._training.signals import Sigterm
from flodl_py._training.spool import Spool
from flodl_py._training.step_feed import StepFeed
from flodl_py._training.step_hooks import StepHooks
from flodl_py._training.stop_grace import StopGrace
from flodl_py._training.user_objects import UserObjects
from flodl_py.errors import ConfigError

_SPOOLED_BYTES = 64 * MIB  # up to which a copy of the state stays in memory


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
        check_memory(objects, options, state.shared)
        self.local = LocalState(
            spec, options, deadlines, batches.profile, state, objects.tensors.as_joined.weights
        )
        self.local.is_sharded = objects.is_sharded
        self.local.is_guarded = choice("FLODL_GUARD", ("on", "off"), "on") == "on"
        self.local.launch.origin = find_origin(spec.run)
        self.machine = TrainingMachine(self.local)
        self.replica = Replica(objects, self.machine, metrics)
        self.hooks = GradientHooks(objects.tensors, self.machine.gradients, self.send)
        self._step_hooks = StepHooks(objects, self.machine, self.replica, self.hooks, self.send)
        self._peeks = Peeks(objects.inner, self.local.counter)
        self._device = DeviceTimer(objects.tensors, self.local)
        self._sigterm = Sigterm()
        self._objects = objects
        self._log = get_logger("training")
        self._checkpoints = CheckpointClient(destination, deadlines, spec.run)
        self._group = ReconnectingGroup(
            destination, self._sigterm, self._checkpoints.refuse_if_finished
        )
        self._grace = StopGrace(self.local, self._sigterm, self._checkpoints, self._group.hang_up)
        try:
            self.send(e.JoinWanted())
        except BaseException:
            self._group.close()
            raise
        local = self.local
        report_uncaught_error(destination.relay, destination.salt, lambda: local.rank)

    @property
    def rank(self) -> int:
        return self.local.rank

    @property
    def is_leader(self) -> bool:
        return self.local.is_leader

    def epochs(self, count: int) -> Generator[int, None, None]:
        with self._in_the_loop():
            yield from self._epochs(count)

    def steps(
        self, count: int, at_end: Callable[[], None] = lambda: None
    ) -> Generator[int, None, None]:
        self.replica.feed = feed = StepFeed(self._objects, self.local)
        with self._in_the_loop(), contextlib.closing(feed):
            self.send(e.StepsWanted(count))
            self._objects.inner.add_missing_groups()
            for _ in self._epochs(1):
                with contextlib.closing(self.batches()) as steps:
                    for step in steps:
                        feed.begin_step()
                        yield step
                        if feed.end_step():
                            self.send(e.ScriptLed())
                at_end()

    def batches(self) -> Generator[Any, None, None]:
        self._check_the_thread()
        local, ledger = self.local, self.local.replicated.ledger
        place = local.replicated.seed, local.rank, ledger.epoch, ledger.done, local.counter.batches
        with self.replica.script.random.own(*place):
            yield from self._peeks.again()
            wanted = e.BatchWanted(self.send(e.LoaderOpened()))
            self._peeks.begin()
            self._device.follow_the_model()
            while self.send(wanted):
                self.hooks.begin_batch()
                self._step_hooks.begin_batch()
                yield self._peeks.keep(self.replica.pop_batch())
                self._check_the_thread()
                self._step_hooks.end_batch()
                self._device.end_batch()

    def next_batch(self) -> Any:
        assert self.replica.feed
        return self.replica.feed.next_batch()

    def share(self, batch_size: int) -> int:
        return self.replica.feed.share(batch_size) if self.replica.feed else batch_size

    def begin_evaluation(self, key: int = 1) -> Span:
        self._step_hooks.note_evaluation()
        span: Span = self.send(e.EvaluationWanted(key))
        return span

    def end_evaluation(self, result: bytes) -> list[Part]:
        parts: list[Part] = self.send(e.Evaluated(result))
        self.hooks.begin_batch()
        return parts

    @property
    def steps_taken(self) -> int:
        return self.local.counter.all_steps

    def stop(self) -> None:
        self.send(e.StopWanted())

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.send(e.Busy(begins=True))
        try:
            yield
        finally:
            self.send(e.Busy(begins=False))

    def send(self, event: e.Event) -> Any:
        """Returns what the event does, once all its actions are done."""
        try:
            return self._drive(self._handle, event)
        finally:
            self.replica.hand_back()

    def _now(self) -> float:
        return time.monotonic()

    def _handle(self, event: Any) -> Action[Any] | Return:
        now = self._now()
        if self._sigterm.has_come:  # not from the handler, which may interrupt the machine
            self.machine.handle(e.Signalled(), now)
        self._grace.note(action := self.machine.handle(event, now))
        return action

    def _drive(self, advance: Callable[[Any], Action[Any] | Return], event: object) -> Any:
        while not isinstance(action := advance(event), Return):
            try:
                event = Done(self._perform(action))
            except BaseException as error:  # KeyboardInterrupt too, so that the procedure ends
                event = Failed(error)
        return action.value

    def _perform(self, action: Action[Any]) -> object:
        match action:
            case a.TakeBatch():
                self._device.begin_batch()
                return self.replica.perform(action)
            case a.ScriptAction():
                return self.replica.perform(action)
            case a.WeightsAction():
                return self.replica.perform_on_weights(action)
            case a.Connect():
                connected, self.local.place = self._group.perform(action), self._group.place
                return connected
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
            case a.AwaitDevice():
                self._device.wait()
            case a.OpenSpool(nbytes):
                return Spool() if nbytes > _SPOOLED_BYTES else MemorySpool()
            case a.ReadClock():
                return self._now()
            case a.Log(level, event, fields):
                getattr(self._log, level)(event, **fields)
            case a.Sleep(seconds):
                time.sleep(seconds)
            case a.Exit(code):
                raise self._sigterm.exit(code)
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

    def _epochs(self, count: int) -> Iterator[int]:
        while (epoch := self.send(e.EpochWanted(count))) is not None:
            self._objects.batches.begin_epoch(self.local.replicated.seed, epoch)
            self.replica.script.random.begin_epoch()
            self._step_hooks.begin_epoch()
            self._peeks.forget()
            yield epoch
            self.replica.script.random.end_own()

    def _check_the_thread(self) -> None:
        if self.local.epoch is not None and threading.get_ident() != self._step_hooks.thread:
            raise ConfigError(
                "run.loader is read by another thread than the loop's, but asking for a batch is "
                "what syncs the weights, so they would change in mid-step. To fetch ahead, give "
                "the DataLoader num_workers and prefetch_factor."
            )

    @contextlib.contextmanager
    def _in_the_loop(self) -> Iterator[None]:
        with self._sigterm.listening(), self._grace.watching():
            try:
                with self._step_hooks.listening():
                    yield
            finally:
                self._leave()

    def _leave(self) -> None:
        self.hooks.close()
        self._objects.batches.close()
        with contextlib.closing(self._group):
            if not sys.is_finalizing():
                self.replica.script.random.end_own()
                self.send(e.LoopLeft())
        self.replica.model.release()
