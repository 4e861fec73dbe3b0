"""The training machine in the simulator, and bugs put back to show that its checks can fail."""

import pytest

from flodl_py._localsgd import actions, leaving, machine, recovery
from flodl_py._localsgd.leaving import others_carry_on
from flodl_py._localsgd.local_state import Drain, Saving
from flodl_py._localsgd.saving import Saver
from flodl_py._localsgd.weights import Weights
from tests.simulation.campaign import run_seeds
from tests.simulation.training.checks import UNSAVED
from tests.simulation.training.world import TrainingWorld

SEEDS = range(300)


def test_hundreds_of_seeds_stay_correct_and_reach_every_path():
    counts = run_seeds(SEEDS, "training")
    assert [path for path, count in counts.items() if not count] == []


def test_a_seed_repeats_exactly():
    first, second = TrainingWorld(7), TrainingWorld(7)
    assert first.run() == second.run()
    assert first.clock.now == second.clock.now


def assert_caught(words, error=AssertionError):
    with pytest.raises(error, match=words):
        run_seeds(SEEDS, "training")


def test_it_catches_a_failed_final_save_that_counts_as_stored(monkeypatch):
    write_locally = Saver._write_locally

    async def take_as_stored(self, checkpoint):
        is_final = self._local.replicated.finished
        return Saving.ON_DISK if is_final else await write_locally(self, checkpoint)

    monkeypatch.setattr(Saver, "_write_locally", take_as_stored)
    assert_caught(UNSAVED)


def test_it_catches_signalled_ranks_that_each_count_on_the_others(monkeypatch):
    def trusting(local):
        has_company = len(local.replicated.ledger.workers) > 1
        return others_carry_on(local) or (local.drain is Drain.SIGNAL and has_company)

    for module in (leaving, machine):
        monkeypatch.setattr(module, "others_carry_on", trusting)
    assert_caught(UNSAVED)


def test_it_catches_ranks_that_fail_without_a_turn_at_saving(monkeypatch):
    async def leave_it_to_the_first(self, *, script_ends):
        if self._local.replicated.saver == self._local.rank:
            await self.save_last(script_ends=script_ends)

    monkeypatch.setattr(Saver, "save_together", leave_it_to_the_first)
    assert_caught("gave up on saving")


def test_it_catches_a_script_that_leaves_its_loop_unsaved(monkeypatch):
    monkeypatch.setattr(machine, "leave_loop", leaving._leave)
    assert_caught(UNSAVED)


def test_it_catches_a_checkpoint_whose_memory_error_ends_the_rank(monkeypatch):
    async def make_unguarded(self):
        return self._manifest(), await actions.Encode(await actions.Pack(with_optimizer=True))

    monkeypatch.setattr(Saver, "_make", make_unguarded)
    assert_caught(None, MemoryError)


def test_it_catches_a_rank_that_keeps_work_whose_samples_went_back(monkeypatch):
    monkeypatch.setattr(Weights, "drop_work", lambda self: None)
    assert_caught("counted twice|the weights and the ledger disagree")


def test_it_catches_ranks_whose_outer_momentum_differs(monkeypatch):
    adopt = Weights._adopt

    def forget_the_momentum(self, arrays, shared):
        adopt(self, arrays, shared)
        self._momentum = {}

    monkeypatch.setattr(Weights, "_adopt", forget_the_momentum)
    assert_caught("states differ")


def test_it_catches_a_rank_that_never_connects_again(monkeypatch):
    connect = recovery.connect

    async def only_once(local):
        await (connect(local) if local.rank < 0 else actions.Sleep(1000.0))

    monkeypatch.setattr(recovery, "connect", only_once)
    assert_caught("progress did not resume")
