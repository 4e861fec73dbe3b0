"""The loops that the script iterates over. All syncing happens between two of their yields."""

import contextlib
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from flodl_py._base.logs import get_logger
from flodl_py._localsgd.ranges import Ranges, length
from flodl_py._localsgd.timer import WindowTimer
from flodl_py._training.batches import Batch
from flodl_py._training.checkpoints import Archive
from flodl_py._training.link import BEHIND, Link
from flodl_py._training.metrics import Metrics
from flodl_py._training.muster import Muster
from flodl_py._training.signals import Drain
from flodl_py._training.state import State
from flodl_py._training.windows import Flight, Intent, Windows
from flodl_py.errors import ConfigError, FlodlError


class Trainer:
    def __init__(self, link: Link, state: State, metrics: Metrics, drain: Drain) -> None:
        self.gave_up = False  # on the training, which the others may go on with
        self._link = link
        self._state = state
        self._drain = drain
        link.on_drained = self._drain.ask
        self._archive = Archive(link, state)
        self._muster = Muster(link, state, self._archive, self._drain)
        self._windows = Windows(link, state, metrics)
        self._flight: Flight | None = None
        self._is_exhausted = False  # the script has been through this epoch's loader
        self._is_first_batch = False
        self._checks_in = False  # before it spends a window on weights that may be stale
        self._was_storing = False  # as the last window closed, so its call for one may be stale
        self._busy = 0
        self._is_torn = False  # by an exception in the middle of applying a window
        try:
            self._catch_up(link.deadlines.grace_s)
        except BaseException:
            link.close()
            raise

    @property
    def rank(self) -> int:
        return self._link.rank

    @property
    def is_leader(self) -> bool:
        return self._state.progress.leader == self.rank

    def epochs(self, count: int) -> Generator[int, None, None]:
        state, self._windows.epochs = self._state, min(count, sys.maxsize)
        with contextlib.ExitStack() as stack:
            stack.callback(self._leave)
            stack.enter_context(self._drain.listening())
            # On every optimizer, since a script may wrap or replace the one that it joined with.
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            while not state.progress.finished:
                if state.progress.ledger.epoch < count:
                    if not self._is_ready_for_epoch():
                        continue
                    yield self._begin_epoch()
                    # After a `break`, what the script has done since is no part of that batch.
                    state.meter.end_batch(timed=False)
                    while self._is_in_epoch():  # the script left the loader early
                        self._close(Intent(spent=True, leaving=self._drain.asked))
                    state.epoch = None
                elif self._closes_alone():
                    return
            self._follow_schedule()

    def batches(self) -> Generator[Any, None, None]:
        if self._state.epoch is None:
            raise ConfigError("Iterate over run.loader inside `for epoch in run.epochs(N)`.")
        if self._is_exhausted:
            raise ConfigError(
                "run.loader gives each sample once an epoch, and this epoch's are used up. "
                "For another pass, iterate over your own loader."
            )
        epoch = self._state.epoch
        self._end_batch(timed=False)
        while self._state.epoch == epoch and (batch := self._next_batch()):
            yield batch.value
            self._end_batch()
        self._is_exhausted = self._state.epoch == epoch

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        if self._flight:
            self._flight.outcomes.exception()  # the connection is the flight's until then
        self._busy += 1
        began = time.monotonic()
        self._link.sit_out(True)
        try:
            yield
        finally:
            self._busy -= 1
            if not self._busy:
                self._link.sit_out(False)
                self._state.meter.excuse(time.monotonic() - began)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._state.inner.before_step(optimizer, self._state.epoch)
        if self._state.inner.steps_the_model(optimizer):
            self._state.replica.watch_for_thaws()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._state.inner.steps_the_model(optimizer):
            self._state.meter.step()

    def _is_ready_for_epoch(self) -> bool:
        """Or takes a step towards that. Scripts divide by their count of an epoch's batches."""
        state, ledger = self._state, self._state.progress.ledger
        self._follow_schedule()
        if self._attend_to_duties():
            return False
        if not self._timing.begin_epoch() and (ledger.size is None or self._queue()):
            return True
        epoch = ledger.epoch
        applied = self._close(Intent(leaving=self._drain.asked))
        if applied and ledger.epoch > epoch and state.schedule:
            state.schedule.skip_epoch(state.progress.period)
        return False

    def _begin_epoch(self) -> int:
        state = self._state
        state.epoch = state.progress.ledger.epoch
        self._is_first_batch, self._is_exhausted = True, False
        state.feed.begin_epoch(state.progress.seed, state.epoch)
        state.meter.rest()
        return state.epoch

    def _follow_schedule(self) -> None:
        state = self._state
        state.take_up_settings()
        if state.schedule:
            state.schedule.begin_epoch(state.progress.ledger, state.progress.period)

    def _is_in_epoch(self) -> bool:
        """Does all that is owed before the next batch, unless the epoch is over."""
        while True:
            progress = self._state.progress
            if progress.finished or progress.ledger.epoch != self._state.epoch:
                return False
            if self._flight or not self._attend_to_duties():
                return True

    def _attend_to_duties(self) -> bool:
        """Not straight after an epoch's last window, so that the state includes the epoch's end."""
        progress = self._state.progress
        if self._windows.checkpoint_due and progress.saver == self.rank and not self._was_storing:
            self._archive.store_in_background()
        self._windows.checkpoint_due = False
        if progress.recovery_due:
            self._catch_up(self._timing.grace_s())
            return True
        return False

    def _next_batch(self) -> Batch | None:
        state, meter = self._state, self._state.meter
        if self._is_first_batch:
            state.take_up_settings()
            self._is_first_batch, self._checks_in = False, self._timing.begin_epoch()
        while self._is_in_epoch():
            if self._flight:
                if self._must_land(self._flight):
                    self._land()
                    continue
            elif intent := self._reason_to_close():
                self._close(intent)
                continue
            asked_at = time.monotonic()
            if batch := state.feed.take(self._queue(), meter.samples):
                self._begin_batch(batch, asked_at)
                return batch
            if self._flight:
                self._land()
            elif state.progress.ledger.size is None:
                self._close(Intent(spent=True, leaving=self._drain.asked))
            else:
                starved = bool(meter.samples) and not self._is_between_steps(dry=True)
                self._close(Intent(starved=starved, leaving=self._drain.asked))
        return None

    def _queue(self) -> Ranges:
        return self._state.progress.ledger.workers[self.rank].queue

    def _begin_batch(self, batch: Batch, asked_at: float) -> None:
        state, meter = self._state, self._state.meter
        state.replica.watch_for_thaws()
        if state.schedule:
            ahead, left = meter.samples * self._timing.crowd, length(self._queue()) - meter.samples
            state.schedule.before_batch(state.progress.ledger, state.progress.period, ahead, left)
        meter.begin_batch(batch.samples, asked_at)

    def _end_batch(self, *, timed: bool = True) -> None:
        state = self._state
        if state.meter.in_batch:
            state.meter.end_batch(timed=timed)
            if state.schedule:
                state.schedule.after_batch()

    def _is_between_steps(self, *, dry: bool = False) -> bool:
        meter = self._state.meter
        if not (meter.unstepped and meter.samples):
            return True
        overdue = dry or 0 < meter.accumulation <= meter.unstepped
        if overdue and self._state.inner.holds_no_work():
            meter.rest()
            return True
        return False

    def _must_land(self, flight: Flight) -> bool:
        report, meter = flight.report, self._state.meter
        if meter.samples >= report.samples + report.reserve:
            return True
        return (flight.outcomes.done() or self._drain.asked) and self._is_between_steps()

    def _reason_to_close(self) -> Intent | None:
        state, meter = self._state, self._state.meter
        leaving = self._drain.asked
        if leaving and not (meter.samples or meter.steps):
            raise self._exit()
        stepped = meter.samples and not meter.unstepped
        if state.progress.wary and stepped and not state.replica.is_finite():
            return Intent(leaving=leaving, culprit=min(meter.last_step_samples, meter.samples))
        due = leaving or self._checks_in or self._timing.is_due(meter.samples, meter.steps)
        if not (due and self._is_between_steps()):
            return None
        if leaving or self._checks_in or state.progress.wary or state.options.policy != "async":
            return Intent(leaving=leaving)
        reserve = self._timing.quota
        if state.progress.ledger.size is not None:
            reserve = min(reserve, length(self._queue()) - meter.samples)
        return Intent(reserve=reserve - reserve % meter.profile().stride)

    def _close(self, intent: Intent) -> bool:
        """Returns whether the window is over and applied."""
        if self._flight:
            self._land()
            return False
        if self.gave_up:
            intent = replace(intent, gave_up=True)
            if self._link.misses_a_member:  # it has nothing to do but ask again
                time.sleep(self._link.deadlines.heartbeat_s)
        self._checks_in, self._was_storing = False, self._archive.is_storing
        try:
            self._flight = self._windows.launch(intent, self._timing.grace_s())
        except BEHIND as error:
            self._fall_behind(error)
            return False
        return not intent.reserve and self._land()

    def _land(self) -> bool:
        flight, self._flight = self._flight, None
        assert flight
        state, self._is_torn = self._state, True
        try:
            applied = self._windows.land(flight)
        except BEHIND as error:
            self._is_torn = False
            self._fall_behind(error)
            return False
        self._is_torn = False
        if applied:
            if state.schedule:
                state.schedule.commit(state.progress.ledger, state.progress.period)
            if flight.report.leaving:
                raise self._exit()
            self._open_window()
        return applied

    def _open_window(self) -> None:
        state = self._state
        window = state.progress.window(state.options.policy)
        self._timing = WindowTimer(
            window, self.rank, state.meter.profile(), self._link.deadlines.grace_s
        )

    def _fall_behind(self, error: FlodlError) -> None:
        self._muster.fall_behind(error)
        self._catch_up(0.0)

    def _catch_up(self, grace_s: float) -> None:
        self._muster.hold(grace_s)
        self._open_window()
        progress = self._state.progress
        if self._state.epoch in (None, progress.ledger.epoch):
            self._follow_schedule()
        if progress.finished:
            self._link.close()

    def _closes_alone(self) -> bool:
        """One more window takes in what followed the last. True if other ranks train on."""
        self._follow_schedule()
        if self._attend_to_duties():
            return False
        applied = self._close(Intent(closing=True))
        progress = self._state.progress
        if applied and progress.finished:
            self._catch_up(0.0)
        return applied and self.rank not in progress.ledger.workers

    def _exit(self) -> SystemExit:
        get_logger("training").info("leaving the run", on=self._drain.cause)
        return SystemExit(0 if self._leave() else 1)

    def _leave(self) -> bool:
        """However the loop ends. What was committed is sound even if the script has failed.

        Returns False if the run was stopped, and its last window could not be stored.
        """
        state, progress = self._state, self._state.progress
        state.feed.close()
        with contextlib.ExitStack() as stack:
            stack.callback(self._link.close)
            stack.callback(setattr, state, "epoch", None)  # after the checkpoint has noted it
            if not self._link.is_open or sys.is_finalizing():
                return True
            if not self._flight:
                self._link.sit_out(True)
            self._archive.wait()
            is_sound = self._muster.current and not self._is_torn
            if is_sound and progress.saver == self.rank and progress.windows:
                state.inner.cleanse()
                is_stopping = self._link.is_stopping
                return self._archive.store_last(insists=is_stopping) or not is_stopping
            return True
