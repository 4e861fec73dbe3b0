"""Bugs that about one seed in thousands finds, each put back for the seed that does."""

from dataclasses import replace

import pytest
from msgspec import structs

from flodl_py._localsgd import machine, window_rounds
from flodl_py._localsgd.gradient_sync import GradientSync
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.weights import Weights
from flodl_py._training.schedule import Schedule
from tests.simulation.training.checks import (
    APART_AT_THE_END,
    OUT_OF_STEP,
    RATES_DIFFER,
    STALE,
    UNSAVED,
    UNSENT,
)
from tests.simulation.training.histories import THROWN_AWAY
from tests.simulation.training.world import TrainingWorld
from tests.simulation.training.wrong_ranks import INNOCENT


def _forget_that_the_script_was_to_save(local, error, real=machine.note_failure):
    saving = local.saving
    real(local, error)
    local.saving = saving


def _hand_on_uncommitted_steps(self, ledger, period, *, is_spent, real=Schedule.state):
    return real(self, ledger, period, is_spent=is_spent) | ({} if period else self.snapshot())


def _trust_a_last_step(self, period, *, is_last, real=Schedule.after_batch):
    real(self, 0, is_last=is_last)


async def _overlook_epochs_that_end_meanwhile(self, count, real=TrainingMachine._next_epoch):
    local = self.local
    local.scheduled_epochs = max(local.scheduled_epochs, local.replicated.ledger.epoch)
    return await real(self, count)


def _begin_without_the_schedule(self, real=TrainingMachine._must_check_in):
    return real(self) and not self.gradients.is_on


def _forget_a_thaw_with_the_work(self, real=Weights.drop_work):
    real(self)
    self._has_thawed = False


def _hand_on_an_early_step(self, ledger, period, *, is_spent, real=Schedule.state):
    return real(self, ledger, period, is_spent=False)


def _take_zeros_for_settled_weights(report, squares, real=window_rounds._measured):
    measured = real(report, squares)
    if measured.move and not squares.anchors:
        measured = structs.replace(measured, move=structs.replace(measured.move, reach=0.0))
    return measured


def _carry_errors_into_another_cut(self, action, real=Weights._capture):
    return replace(real(self, action), layout=self._layout)


def _leave_a_resting_rank_its_queue(self, ledger, *arguments, real=Planner.plan, **keywords):
    return bool(ledger.takers()) and real(self, ledger, *arguments, **keywords)


async def _finish_after_signing_off(self):
    if self.local.has_signed_off and self.local.replicated.stopped:
        await self._next_epoch(self.sync.epochs)


@pytest.mark.parametrize(
    ("seed", "bug", "words"),
    [
        (956, (GradientSync, "is_step_spoiled", False), "weigh differently"),
        (1084, (machine, "note_failure", _forget_that_the_script_was_to_save), THROWN_AWAY),
        (1852, (LocalState, "owes_a_last_window", False), UNSENT),
        (2863, (Schedule, "state", _hand_on_uncommitted_steps), RATES_DIFFER),
        (4136, (Weights, "_capture", _carry_errors_into_another_cut), APART_AT_THE_END),
        (4381, (TrainingMachine, "_next_epoch", _overlook_epochs_that_end_meanwhile), RATES_DIFFER),
        (4901, (Schedule, "after_batch", _trust_a_last_step), RATES_DIFFER),
        (4987, (Planner, "plan", _leave_a_resting_rank_its_queue), STALE),
        (10937, (Weights, "drop_work", _forget_a_thaw_with_the_work), OUT_OF_STEP),
        (11221, (LocalState, "has_signed_off", False), "^3$"),  # the rank, in a KeyError
        (11865, (TrainingMachine, "_must_check_in", _begin_without_the_schedule), RATES_DIFFER),
        (14364, (Schedule, "state", _hand_on_an_early_step), RATES_DIFFER),
        (15793, (LocalState, "all_workers_rest", False), UNSAVED),
        (16023, (window_rounds, "_measured", _take_zeros_for_settled_weights), INNOCENT),
        (17580, (TrainingMachine, "_finish_if_stopped", _finish_after_signing_off), "^0$"),
    ],
)
def test_a_seed_passes_that_fails_with_a_rare_bug_put_in(monkeypatch, seed, bug, words):
    TrainingWorld(seed).run()
    monkeypatch.setattr(*bug)
    with pytest.raises((AssertionError, KeyError), match=words):
        TrainingWorld(seed).run()
