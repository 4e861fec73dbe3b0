"""Keeps the user's scheduler where the same script alone would have it, at this point of the data.

The script steps it as ever. If it does so inside the loader's loop, the steps that other ranks'
batches stand for are added here. A scheduler that is stepped by the epoch is left alone, and
so is that of a rank that takes a slice of every batch.
"""

import copy
import sys
import warnings
from collections import deque
from numbers import Integral
from statistics import median_low
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from flodl_py._localsgd.actions import Moment
from flodl_py._localsgd.ledger import Ledger
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._training.optimizer_settings import load_settings, settings_of
from flodl_py.errors import ConfigError


def checked_period(period: object, scheduler: object) -> int | None:
    """The `scheduler_period` of `join`, as `Schedule` takes it."""
    if period is None:
        return None
    if scheduler is None:
        raise ConfigError("scheduler_period is set, but join() was given no scheduler.")
    if isinstance(period, Integral) and not isinstance(period, bool) and int(period) > 0:
        return int(period)
    if isinstance(period, str) and period == "epoch":
        return 0
    raise ConfigError(
        "scheduler_period must be the number of batches between the scheduler's steps, 1 or more, "
        f"or 'epoch', but is {period!r}."
    )


def _clock_of(scheduler: Any) -> Any:
    """The object that counts the steps. A ChainedScheduler leaves that to its parts."""
    clock = (
        scheduler
        if hasattr(scheduler, "last_epoch")
        else getattr(scheduler, "_schedulers", [None])[0]
    )
    if not (hasattr(clock, "last_epoch") and hasattr(scheduler, "state_dict")):
        raise ConfigError(
            "scheduler must be one of torch.optim.lr_scheduler's, or a subclass, but is a "
            f"{type(scheduler).__name__}. Join several with SequentialLR or ChainedScheduler."
        )
    return clock


class Schedule:
    def __init__(
        self,
        scheduler: Any,
        optimizer: torch.optim.Optimizer,
        batch: int,
        batches: int | None,
        period: int | None = None,
        *,
        rounds_up: bool = False,
    ) -> None:
        """`batches` is the length of the user's loader, if it has one.

        `period` is the batches between the script's steps: 0 if it steps by the epoch, and None
        if that is to be guessed. If `rounds_up`, an epoch's last batches make a step, however few.
        """
        self.moves = 0  # that the script did not make
        self._scheduler = scheduler
        self.optimizer = optimizer
        self.longest_period = 0  # that may be guessed, where a longer one hangs on a step's number
        self.step_number = 0
        self.was_stepped = False  # by the script, in its last batch
        self._peers: list[Schedule] = []  # of the same optimizer, whose rate they change in turn
        self._rounds_up = rounds_up
        self._earlier: list[tuple[int, int]] = []  # epochs that were of other lengths, and those
        self._batch = batch
        self._batches = batches
        self._given_period = period
        self._clock = _clock_of(scheduler)
        self._replays = not isinstance(scheduler, ReduceLROnPlateau)  # its steps need a metric
        self._origin = self._clock.last_epoch
        self._gaps: deque[int] = deque(maxlen=5)  # in batches, between the script's steps
        self._stepped_at_once = False  # which says nothing of the period, as in `step % 100 == 0`
        self._gap = 0
        self._doubts_gap = False
        self._seen = 0
        self._may_have_redone = False  # a batch, which shifts a script's own count towards a step
        self._is_stepped = False  # in the batch in hand
        self._epoch_began = (0, 0)  # which, and at what position
        self._start = self.snapshot()
        self._mark, self._marked = self._start, 0  # and its position, as of the last commit
        self._deferred: dict[str, Any] | None = None
        self._in_epoch = self._start, 0  # and its position, as of the epoch's latest batch
        self._takes_every_step = False
        self._captured: tuple[dict[str, Any], int] | None = None  # the mark of the window in hand

    @property
    def position(self) -> int:
        return int(self._clock.last_epoch - self._origin)

    @property
    def period(self) -> int:
        if self.longest_period:
            is_plain = self._gaps and max(self._gaps) <= self.longest_period
            return self._given_or(median_low(self._gaps) if is_plain else 0)
        if self._gaps:
            return self._given_or(median_low(self._gaps))
        return self._given_or(self._gap + 1 if self._stepped_at_once else 0)

    @property
    def needs_every_epoch(self) -> bool:
        """`skip_epoch` cannot make its step."""
        return not self._replays

    def keep_with(self, schedules: list["Schedule"]) -> None:
        """Before any has been stepped."""
        self._peers = [each for each in schedules if each is not self]
        self._mark = self._start = self.snapshot()
        self._in_epoch = self._start, 0

    def leave_alone(self) -> None:
        self._replays = False

    def follow_loader(self, epoch: int, batch: int, batches: int | None) -> None:
        if self._batches not in (None, batches) and (since := epoch - self._first_epoch) > 0:
            self._earlier = [*self._earlier, (since, self._batches)]
        self._batch, self._batches = batch, batches

    @property
    def _first_epoch(self) -> int:
        """Of the present length."""
        return sum(epochs for epochs, _ in self._earlier)

    def _steps_in(self, batches: int, period: int) -> int:
        return -(-batches // period) if self._rounds_up else batches // period

    def _counts_on(self, period: int) -> bool:
        """Across epochs, as a script that steps so seldom must."""
        return self._batches is None or (2 * period > self._batches and not self._rounds_up)

    def _lengths(self, epoch: int) -> list[tuple[int, int]]:
        """Of the epochs before this one."""
        return [*self._earlier, (epoch - self._first_epoch, self._batches or 0)]

    def _steps_before(self, epoch: int, period: int) -> int:
        return sum(count * self._steps_in(each, period) for count, each in self._lengths(epoch))

    def _given_or(self, guess: int) -> int:
        if self._given_period is None:
            return guess
        return self._given_period if self._replays else 0

    def note_division(self, ledger: Ledger, period: int, batch: int, *, has_work: bool) -> None:
        """`batch` is the size of those that this rank takes a slice of, or 0."""
        if batch != self._batch or not ledger.is_even(batch):
            self._takes_every_step = False
        elif not (self._takes_every_step or has_work):  # it counts on from what is committed
            self._seek(ledger, period)
            # In a loop of steps it may have missed the first, which only a period can make up for.
            self._takes_every_step = bool(self.period or period or not self.longest_period)

    def begin_epoch(self, ledger: Ledger, period: int, *, has_work: bool = False) -> None:
        """Also the first moment at which the script has made its step for the epoch before."""
        period = self._given_or(period)
        state, self._deferred = self._deferred, None
        if state and state.get("earlier"):
            self._earlier, self._batches = state["earlier"], state["batches"]
        if state and period and state["batches"] != self._batches:
            self._seek(ledger, period)
        elif state:
            self.load(state)
            self._mark, self._marked = self.snapshot(), self.position
            if not period:  # it may have been stored between an epoch's last window and that step
                epoch, position = state["epoch_began"]
                self._advance(position + ledger.epoch - epoch)
        if not self._takes_every_step:
            self._seek(ledger, period)
        elif not has_work:
            self._mark, self._marked = self.snapshot(), self.position
        if period and self._gap and ledger.epoch != self._epoch_began[0]:
            self._doubts_gap = True  # the script may count its batches afresh in each epoch
        if state or ledger.epoch != self._epoch_began[0]:
            self._in_epoch = self.snapshot(), self.position
        self._epoch_began = (ledger.epoch, self.position)

    def skip_epoch(self, period: int) -> None:
        """The script was not given this epoch, so it made no step for it."""
        if not self._given_or(self.period or period):
            self._advance(self.position + 1)

    def before_batch(self, ledger: Ledger, period: int, ahead: float, own_left: int) -> None:
        """`ahead` estimates all ranks' uncommitted samples, and `own_left` bounds this one's."""
        total = getattr(self._scheduler, "total_steps", sys.maxsize)
        # After a pause, the script may have made its step for this batch already.
        period = 0 if self._is_stepped else self._given_or(self.period or period)
        if period and not self._takes_every_step:
            if ledger.size is not None:  # the script's own steps must not pass the epoch's end
                ahead = min(ahead, ledger.size - ledger.done - own_left)
            limit = min(self._last_in_epoch(ledger, period), total - 1)
            self._go_back_to(limit)
            self._advance(min(self._target(ledger, period, int(ahead)), limit))
        elif period and (self.moves or self._may_have_redone) and self.position >= total:
            # It is ahead through no fault of the script's.
            self._go_back_to(total - 1)
            self._advance(total - 1)
        elif not (period or self.longest_period):
            self._in_epoch = self.snapshot(), self.position
        self._seen = self.position

    def before_step(self, period: int) -> None:
        """In a loop that counts them, of which this rank takes only some."""
        if (period := self._given_or(self.period or period)) and not self._is_stepped:
            self._go_back_to(self.step_number // period)
            self._advance(self.step_number // period)
        self._seen = self.position

    def pause(self) -> None:
        """Within a batch, before anything but the script may move it."""
        self._is_stepped |= self.position > self._seen

    def after_batch(self, period: int, *, is_last: bool) -> None:
        """An epoch's last step may be short, so it is a guide only for want of any other."""
        self._gap += 1
        self.pause()
        self.was_stepped, self._is_stepped = self._is_stepped, False
        if getattr(self._clock, "T_cur", 0) % 1:  # as in `step(epoch + i / len(loader))`
            self._replays = False
        if self.was_stepped and self._replays:
            is_no_guide = is_last and bool(self._gaps or period)
            if self._gap == 1 and not (self._gaps or self._stepped_at_once or is_no_guide):
                self._stepped_at_once = True
            elif not (self._doubts_gap or is_no_guide):
                self._gaps.append(self._gap)
            self._gap, self._doubts_gap = 0, False

    def capture(self) -> None:
        """As a window closes. The script may step on before it is committed."""
        self._captured = (self.snapshot(), self.position) if self._takes_every_step else None

    def commit(self, ledger: Ledger, period: int, *, is_settling: bool = False) -> None:
        captured, self._captured = self._captured, None
        if not (self._takes_every_step and (is_settling or ledger.is_even(self._batch))):
            self._seek(ledger, period)
        elif captured:
            self._mark, self._marked = captured

    def drop_work(self, period: int) -> None:
        self._captured = None
        self._may_have_redone |= bool(self.position or self._gap)
        if self._takes_every_step and self._given_or(self.period or period):
            self._go_back_to(self._marked)

    def _seek(self, ledger: Ledger, period: int) -> None:
        if period := self._given_or(self.period or period):
            target = self._target(ledger, period, 0)
            self._go_back_to(target)  # if the estimate was too high, or work was dropped
            self._advance(target)
            self._mark, self._marked = self.snapshot(), self.position

    def state(self, ledger: Ledger, period: int, *, is_spent: bool) -> dict[str, Any]:
        """As of the last commit. If `is_spent`, the script has left the epoch before the others."""
        if self._given_or(self.period) and not self._given_or(period):
            now = self.snapshot()  # it has learnt its period since, so that commit set no mark
            self._seek(ledger, 0)
            self.load(now)
        ours, began = self._mark, self._epoch_began
        if not self._given_or(self.period or period):
            ours, (before, position) = self.snapshot(), self._in_epoch
            # Whoever takes it up is given this epoch, and makes that step again.
            if is_spent and self.position > position and not self.longest_period:
                ours, began = before, (began[0], position)
        return self._deferred or ours | {
            "epoch_began": began,
            "earlier": self._earlier,
            "batches": self._batches,
        }

    def load_later(self, state: dict[str, Any]) -> None:
        """At the next `begin_epoch`, so that a step for an epoch that was missed does not count."""
        self._deferred = state

    def _target(self, ledger: Ledger, period: int, ahead: int) -> int:
        if self._batches is None:
            return (ledger.batches + ahead // self._batch) // period
        batches = min(int((ledger.done + ahead) * ledger.worth) // self._batch, self._batches)
        batches -= ledger.uncounted // self._batch
        if self._counts_on(period):
            before = sum(count * each for count, each in self._lengths(ledger.epoch))
            return (before + batches) // period
        target = self._steps_before(ledger.epoch, period) + batches // period
        return min(target, self._last_in_epoch(ledger, period))

    def _last_in_epoch(self, ledger: Ledger, period: int) -> int:
        """Any batch may end in a step, and some schedulers raise on one step too many."""
        if self._counts_on(period):
            return sys.maxsize
        uncounted = ledger.uncounted // self._batch // period
        return self._steps_before(ledger.epoch + 1, period) - 1 - uncounted

    def _go_back_to(self, target: int) -> None:
        """Or further, since a scheduler only steps forward."""
        if self._replays and self.position > target:
            positions = [peer.position for peer in self._peers]
            self.load(self._mark if self._marked <= target else self._start)
            for peer, position in zip(self._peers, positions, strict=True):
                peer._advance(position)

    def _advance(self, target: int) -> None:
        target = min(target, getattr(self._scheduler, "total_steps", target))
        if self._replays and self.position < target:
            self.moves += 1
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(target - self.position):
                    self._scheduler.step()

    def snapshot(self) -> dict[str, Any]:
        return {
            "scheduler": self._own_state(),
            "peers": [peer._own_state() for peer in self._peers],
            "settings": settings_of(self.optimizer),
            "batches": self._batches,
        }

    def _own_state(self) -> dict[str, Any]:
        state = self._scheduler.state_dict()
        return copy.deepcopy({k: v for k, v in state.items() if not callable(v)})

    def load(self, state: dict[str, Any]) -> None:
        self.moves += 1
        self._scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
        for peer, theirs in zip(self._peers, state.get("peers", ()), strict=False):
            peer._scheduler.load_state_dict(copy.deepcopy(theirs))
        load_settings(self.optimizer, state["settings"])


def seek(schedule: Schedule, moment: Moment, machine: TrainingMachine, period: int) -> None:
    local = machine.local
    ledger = local.replicated.ledger
    if loop := local.replicated.steps:
        schedule.follow_loader(0, loop.batch, loop.count)
        schedule.longest_period = local.counter.accumulation or 1
    has_work = local.counter.batches > 0
    is_settling = local.replicated.is_settling  # so the epoch's steps are all taken
    # A commit is of the window before, and may have ended the epoch.
    if moment != "commit" and not is_settling:
        batch = local.counter.batch if local.share else 0
        schedule.note_division(ledger, period, batch, has_work=has_work)
    match moment:
        case "capture":
            schedule.capture()
        case "batch" if loop and local.takes_some_steps:
            if not local.counter.is_in_batch:  # else it comes back to its step from an evaluation
                schedule.step_number = loop.number(local.cursor, ledger, local.counter.batches)
            schedule.before_step(period)
        case "batch":
            schedule.before_batch(ledger, period, machine.samples_ahead, local.samples_left)
        case "pause" if local.counter.is_in_batch:
            schedule.pause()
        case "batch's end":
            is_last = ledger.size is not None and local.batches_left <= 0
            schedule.after_batch(period, is_last=is_last)
        case "commit":
            schedule.commit(ledger, period, is_settling=is_settling)
        case "epoch":
            schedule.begin_epoch(ledger, period, has_work=has_work)
        case "skipped epoch":
            schedule.skip_epoch(period)
