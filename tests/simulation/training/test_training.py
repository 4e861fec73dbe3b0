"""The training machine in the simulator, and bugs put back to show that its checks can fail."""

import dataclasses
import re

import pytest
from msgspec.structs import replace

from flodl_py._localsgd import actions, leaving, machine, recovery, windows
from flodl_py._localsgd.gradient_sync import GradientSync
from flodl_py._localsgd.leaving import others_carry_on
from flodl_py._localsgd.ledger import Ledger
from flodl_py._localsgd.local_state import Drain
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.saving import Saver
from flodl_py._localsgd.sync import WindowSync
from flodl_py._localsgd.weights import Weights
from tests.simulation.campaign import run_seeds
from tests.simulation.faults import sit_out
from tests.simulation.training import faults
from tests.simulation.training.checks import (
    DISPLACED,
    OUT_OF_STEP,
    RATES_DIFFER,
    STALE,
    UNSAVED,
)
from tests.simulation.training.paths import TRAINING_PATHS
from tests.simulation.training.world import TrainingWorld

SEEDS = range(2000)  # of which a test takes as many as it needs
RARE = (151, 161, 325, 341)  # seeds that reach what few do
MISCOUNTED = "counted twice|the weights and the ledger disagree"


def test_many_seeds_stay_correct_and_reach_every_path():
    unreached = set(TRAINING_PATHS)
    for number, seed in enumerate((*RARE, *SEEDS)):
        unreached -= {path for path, count in run_seeds([seed], "training").items() if count}
        if number >= 150 and not unreached:
            break
    assert not unreached


def test_a_batch_that_is_done_again_does_not_take_a_scheduler_past_its_end():
    world = TrainingWorld(245)  # a relay dies inside a batch, so the script's count is one ahead
    world.run()
    assert {rank.scheduler.last_epoch for rank in world.ranks} == {5}


def test_a_seed_repeats_exactly():
    first, second = TrainingWorld(7), TrainingWorld(7)
    assert first.run() == second.run()
    assert first.clock.now == second.clock.now


def assert_caught(
    words, error=AssertionError, among=lambda job: not job.options.is_planned, aim=None
):
    """By the check with these `words`, though others may come first in some seeds.

    An `aim` of the faults finds a rare bug in fewer seeds.
    """
    others = set()
    for seed in SEEDS:
        if among((world := TrainingWorld(seed, aim)).job):
            try:
                world.run()
            except Exception as failure:
                if isinstance(failure, error) and re.search(words or "", str(failure)):
                    return
                others.add(repr(failure))
    pytest.fail(f"No seed has failed with {words!r}, and some with {others}.")


def is_exact(job):
    return job.options.policy == "exact"


def is_auto(job):
    return job.options.policy == "auto"


def test_it_catches_signalled_ranks_that_each_count_on_the_others(monkeypatch):
    def trusting(local):
        has_company = len(local.replicated.ledger.workers) > 1
        return others_carry_on(local) or (local.drain is Drain.SIGNAL and has_company)

    for module in (leaving, windows):
        monkeypatch.setattr(module, "others_carry_on", trusting)
    assert_caught(UNSAVED, aim=("a commit", faults.terminate_all))


def test_it_catches_ranks_that_fail_without_a_turn_at_saving(monkeypatch):
    async def leave_it_to_the_first(self, *, script_ends):
        if self._local.replicated.saver == self._local.rank:
            await self.save_last(script_ends=script_ends)

    monkeypatch.setattr(Saver, "save_together", leave_it_to_the_first)
    assert_caught("gave up on saving", aim=("a commit", faults.terminate_all))


def test_it_catches_a_script_that_leaves_its_loop_unsaved(monkeypatch):
    monkeypatch.setattr(machine, "leave_loop", leaving._leave)
    assert_caught(UNSAVED, aim=("a commit", faults.break_everywhere))


def test_it_catches_a_rank_that_keeps_work_whose_samples_went_back(monkeypatch):
    adopt = Weights._adopt

    def on_top_of_its_work(self, *arguments):
        tally = self._items["tally"]
        work = tally.values - self.anchors.agreed(tally)
        adopt(self, *arguments)
        tally.values[...] = self.anchors.agreed(tally) + work

    monkeypatch.setattr(Weights, "_adopt", on_top_of_its_work)
    monkeypatch.setattr(Weights, "drop_work", lambda self: None)
    assert_caught(MISCOUNTED)


def test_it_catches_ranks_whose_outer_momentum_differs(monkeypatch):
    adopt = Weights._adopt

    def forget_the_momentum(self, *arguments):
        adopt(self, *arguments)
        for flat in self.anchors.flats():
            flat.momentum = None

    monkeypatch.setattr(Weights, "_adopt", forget_the_momentum)
    assert_caught("states differ")


def test_it_catches_a_rank_that_never_connects_again(monkeypatch):
    connect = recovery.connect

    async def only_once(local):
        await (connect(local) if local.rank < 0 else actions.Sleep(1000.0))

    monkeypatch.setattr(recovery, "connect", only_once)
    assert_caught("progress did not resume")


def test_it_catches_a_lost_ranks_samples_that_go_back_after_exact_steps(monkeypatch):
    settle = ReplicatedState.settle
    monkeypatch.setattr(ReplicatedState, "settle", lambda *arguments: settle(*arguments[:-1]))
    assert_caught(MISCOUNTED, among=is_exact)


def test_it_catches_samples_that_are_committed_though_their_step_was_left_out(monkeypatch):
    monkeypatch.setattr(GradientSync, "drop_step", lambda self: None)
    aim = "an exact step", faults.give_nan_gradient
    assert_caught(MISCOUNTED, among=lambda job: is_exact(job) and not job.has_scaler, aim=aim)


def test_it_catches_a_short_batch_that_is_weighed_as_a_full_one(monkeypatch):
    begin_batch = GradientSync.begin_batch

    def as_if_full(self):
        begin_batch(self)
        self.factor = float(bool(self.factor))

    monkeypatch.setattr(GradientSync, "begin_batch", as_if_full)
    assert_caught("weigh differently", among=is_exact)


def test_it_catches_slices_that_are_dealt_again_while_a_round_overlaps_them(monkeypatch):
    deal_slices = Ledger.deal_slices

    def forget_the_work_in_hand(self, *arguments, **keywords):
        for worker in self.workers.values():
            worker.pinned = 0
        deal_slices(self, *arguments, **keywords)

    monkeypatch.setattr(Ledger, "deal_slices", forget_the_work_in_hand)
    assert_caught(f"{MISCOUNTED}|not its own", among=is_auto)


def test_it_catches_exact_steps_on_optimizers_that_have_trained_apart(monkeypatch):
    load = recovery.load

    async def keep_its_own(local, snapshot, *, with_optimizer):
        await load(local, snapshot, with_optimizer=with_optimizer and local.lacks_optimizer)

    monkeypatch.setattr(recovery, "load", keep_its_own)
    assert_caught(f"{OUT_OF_STEP} optimizers", among=is_auto)


def test_it_catches_a_rank_that_rested_and_goes_on_with_its_own_optimizer(monkeypatch):
    deal = ReplicatedState._deal

    def without_asking(self, policy, reports, *arguments, **keywords):
        deal(self, policy, {}, *arguments, **keywords)

    monkeypatch.setattr(ReplicatedState, "_deal", without_asking)
    assert_caught(STALE, among=is_auto)


def test_it_catches_a_rank_that_rested_and_is_elected_as_the_donor(monkeypatch):
    elect = recovery.elect

    def whatever_its_optimizer(statuses):
        alike = {"lacks_optimizer": False, "lacks_schedule": False, "wants_optimizer": False}
        return elect({rank: replace(status, **alike) for rank, status in statuses.items()})

    monkeypatch.setattr(recovery, "elect", whatever_its_optimizer)
    assert_caught("stale optimizer", among=lambda job: is_auto(job) and not job.has_plateau)


def test_it_catches_ranks_that_rest_and_do_not_wait_for_a_busy_one(monkeypatch):
    contribution = actions.RunRound.contribution

    def never_following(self, rank):
        return replace(contribution(self, rank), follows=self.follows and self.op != "average")

    monkeypatch.setattr(actions.RunRound, "contribution", never_following)
    assert_caught(DISPLACED, among=is_auto, aim=("a commit", sit_out))


def test_it_catches_a_scheduler_that_stays_behind_by_an_epoch_that_had_no_batch(monkeypatch):
    start = WindowSync.start

    async def without_telling(self, reason, *arguments, **keywords):
        await start(self, dataclasses.replace(reason, awaits_epoch=False), *arguments, **keywords)
        self._local.lacks_schedule = False

    monkeypatch.setattr(WindowSync, "start", without_telling)
    assert_caught(RATES_DIFFER, among=lambda job: job.has_plateau)
