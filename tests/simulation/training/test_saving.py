"""Bugs put back into saving and resuming, to show that the simulator's checks can fail."""

from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd import machine, resuming, rivals, saving
from tests.simulation.training import faults, histories
from tests.simulation.training.checks import UNSAVED
from tests.simulation.training.histories import OUTWEIGHED, THROWN_AWAY
from tests.simulation.training.test_training import assert_caught


def test_it_catches_a_failed_final_save_that_counts_as_stored(monkeypatch):
    save = saving.save_on_own_disk

    async def take_as_stored(local):
        return c.Rescue("", "") if local.replicated.finished else await save(local)

    monkeypatch.setattr(saving, "save_on_own_disk", take_as_stored)
    assert_caught(UNSAVED, aim=("a last save", faults.fill_controller_disk))


def test_it_catches_a_checkpoint_whose_memory_error_ends_the_rank(monkeypatch):
    async def make_unguarded(self):
        return saving.manifest_of(self._local), await c.Encode(await saving._pack(self._local))

    monkeypatch.setattr(saving.Saver, "_make", make_unguarded)
    assert_caught(None, MemoryError, aim=("a commit", faults.exhaust_memory))


def test_it_catches_a_fresh_start_that_displaces_a_trained_model(monkeypatch):
    monkeypatch.setattr(rivals, "_displaces", lambda rival, current: False)
    assert_caught(OUTWEIGHED, aim=("a commit", histories.replace_the_controllers_machine))


def test_it_catches_a_history_that_gives_way_and_is_not_kept(monkeypatch):
    async def keep_nothing(local, winner):
        pass

    monkeypatch.setattr(resuming, "keep_if_displaced", keep_nothing)
    assert_caught(THROWN_AWAY, aim=("a commit", histories.replace_the_controllers_machine))


def test_it_catches_ranks_that_count_on_a_saver_beyond_a_lost_controller(monkeypatch):
    monkeypatch.setattr(machine, "note_failure", lambda local, error: None)
    assert_caught(THROWN_AWAY, aim=("a commit", histories.take_the_controller_away))
