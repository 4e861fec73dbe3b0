"""All of a script's schedulers, each kept where one process would have it."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from flodl_py._localsgd.actions import Moment
from flodl_py._localsgd.ledger import Ledger
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._training.instances import instances_of
from flodl_py._training.schedule import Schedule, seek

_FURTHER = "further"  # beside the first one's state


class Schedules:
    """The ranks tell each other the first one's period. Each other one's travels in its state."""

    def __init__(
        self,
        given: Sequence[Any],
        optimizers: Sequence[Optimizer],
        rhythm: tuple[int, int | None],
        period: int | None,
        *,
        rounds_up: bool,
    ) -> None:
        def make(scheduler: Any, period: int | None) -> Schedule:
            own: Any = getattr(scheduler, "optimizer", None)
            optimizer = own if own in optimizers else optimizers[0]
            return Schedule(scheduler, optimizer, *rhythm, period, rounds_up=rounds_up)

        self._given = [make(scheduler, period) for scheduler in given]
        self._found = [make(scheduler, None) for scheduler in _beside(given, optimizers)]
        self._all = [*self._given, *self._found]
        self._heard = [0] * len(self._all)
        for schedule in self._all:
            schedule.keep_with([x for x in self._all if x.optimizer is schedule.optimizer])

    @property
    def moves(self) -> int:
        return sum(schedule.moves for schedule in self._all)

    @property
    def period(self) -> int:
        return self._given[0].period

    @property
    def needs_every_epoch(self) -> bool:
        return any(schedule.needs_every_epoch for schedule in self._given)

    def sets_the_rate_of(self, optimizer: Optimizer) -> bool:
        return any(schedule.optimizer is optimizer for schedule in self._given)

    def follow_loader(self, epoch: int, rhythm: tuple[int, int | None]) -> None:
        for schedule in self._all:
            schedule.follow_loader(epoch, *rhythm)

    def seek(self, moment: Moment, machine: TrainingMachine) -> None:
        for schedule, period in self._periods(machine.local.replicated.period):
            if period or moment != "skipped epoch" or schedule in self._given:
                seek(schedule, moment, machine, period)
        # One that `join` was not given is moved only while it is stepped along with the first.
        for schedule in self._found if moment == "batch's end" else ():
            if schedule.was_stepped != self._given[0].was_stepped:
                schedule.leave_alone()

    def drop_work(self, period: int) -> None:
        for schedule, own in self._periods(period):
            schedule.drop_work(own)

    def state(self, ledger: Ledger, period: int, *, is_spent: bool) -> dict[str, Any]:
        first, *further = (
            schedule.state(ledger, own, is_spent=is_spent) | {"period": own}
            for schedule, own in self._periods(period)
        )
        return first | {_FURTHER: further}

    def load_later(self, state: dict[str, Any]) -> None:
        states = [state, *state.get(_FURTHER, ())]
        for index, (schedule, own) in enumerate(zip(self._all, states, strict=False)):
            self._heard[index] = own.get("period", 0)
            schedule.load_later({key: value for key, value in own.items() if key != _FURTHER})

    def snapshot(self) -> list[dict[str, Any]]:
        return [schedule.snapshot() for schedule in self._all]

    def load(self, snapshots: list[dict[str, Any]]) -> None:
        for schedule, snapshot in zip(self._all, snapshots, strict=True):
            schedule.load(snapshot)

    def _periods(self, first: int) -> Iterator[tuple[Schedule, int]]:
        yield self._all[0], first
        for schedule, heard in zip(self._all[1:], self._heard[1:], strict=True):
            yield schedule, schedule.period or heard


def schedulers_of(optimizers: Sequence[Optimizer]) -> list[LRScheduler]:
    return [x for x in instances_of(LRScheduler) if getattr(x, "optimizer", None) in optimizers]


def _beside(given: Sequence[Any], optimizers: Sequence[Optimizer]) -> list[LRScheduler]:
    """Their other schedulers, less any that drive or are driven."""
    ours = schedulers_of(optimizers)
    inner = {id(part) for x in (*given, *ours) for part in _parts(x)}
    known = set(map(id, given))
    found = (x for x in ours if id(x) not in inner | known and known.isdisjoint(map(id, _parts(x))))
    return sorted((x for x in found if hasattr(x, "last_epoch")), key=lambda x: type(x).__name__)


def _parts(scheduler: object) -> Iterator[object]:
    for value in getattr(scheduler, "__dict__", {}).values():
        yield from value if isinstance(value, list | tuple) else [value]
