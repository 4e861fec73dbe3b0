"""Bugs put into partial windows, to show that the simulator's checks can fail."""

import pytest
from msgspec.structs import replace

from flodl_py._localsgd import window_rounds
from flodl_py._localsgd.rotation import Rotation, UnsentSamples
from flodl_py._localsgd.sync import WindowSync
from flodl_py._localsgd.weights import Weights
from tests.simulation.faults import kill_rank
from tests.simulation.training.checks import APART_AT_THE_END, SENT_TWICE, UNSENT
from tests.simulation.training.faults import terminate_rank
from tests.simulation.training.test_training import MISCOUNTED, assert_caught, is_auto
from tests.simulation.training.unsent import LEFT_BEHIND

NO_FAULT = ("a commit",)


def is_sparse(job):
    return job.options.wire == "sparse" and not job.options.is_planned


def has_only_fragments(job):
    return is_auto(job) and job.options.wire in ("f32", "int8")


def after_each_window(monkeypatch, **fields):
    advance = Rotation.advance

    def and_then(self, *arguments):
        advance(self, *arguments)
        for name, value in fields.items():
            setattr(self, name, value)

    monkeypatch.setattr(Rotation, "advance", and_then)


def test_it_catches_a_fragment_that_never_has_its_turn(monkeypatch):
    after_each_window(monkeypatch, position=0)
    assert_caught(LEFT_BEHIND, among=has_only_fragments)


def test_it_catches_an_epoch_that_ends_with_no_whole_window(monkeypatch):
    after_each_window(monkeypatch, has_unsent=False)
    assert_caught(APART_AT_THE_END, among=is_sparse, aim=NO_FAULT)


def test_it_catches_unsent_work_that_has_no_weight(monkeypatch):
    monkeypatch.setattr(UnsentSamples, "carried_by", lambda self, turn, samples: samples)
    assert_caught(f"{LEFT_BEHIND}|{MISCOUNTED}", among=has_only_fragments)


def test_it_catches_a_sparse_windows_rest_that_has_no_weight(monkeypatch):
    commit = UnsentSamples.commit

    def as_if_dense(self, turn, samples):
        commit(self, replace(turn, is_sparse=False), samples)

    monkeypatch.setattr(UnsentSamples, "commit", as_if_dense)
    assert_caught(f"{APART_AT_THE_END}|{UNSENT}", among=is_sparse, aim=NO_FAULT)


def test_it_catches_a_change_that_stays_in_the_model_once_it_is_sent(monkeypatch):
    write = Weights._write

    def unless_it_has_trained_on(self, change, anchor):
        if change.sent is None:
            write(self, change, anchor)
        else:
            self._model.rebase(change.fragment, anchor - change.values, anchor)

    monkeypatch.setattr(Weights, "_write", unless_it_has_trained_on)
    assert_caught(
        SENT_TWICE, among=lambda job: job.options.policy == "async" and not job.options.outer
    )


def test_it_catches_a_window_that_is_applied_though_a_rank_was_lost_inside_it(monkeypatch):
    monkeypatch.setattr(window_rounds, "_among", lambda counted, outcome: frozenset(counted))
    aim = "a window's later round", kill_rank
    assert_caught(
        MISCOUNTED, among=lambda job: job.is_large and not job.options.is_planned, aim=aim
    )


@pytest.mark.slow
def test_it_catches_a_recovery_that_drops_unsent_work(monkeypatch):
    monkeypatch.setattr(UnsentSamples, "__bool__", lambda self: False)
    assert_caught(UNSENT, among=is_auto, aim=("unsent work", kill_rank))


def test_it_catches_a_drained_rank_that_leaves_after_a_partial_window(monkeypatch):
    report = WindowSync._report

    async def leaving_at_once(self, reason, *arguments, **keywords):
        own = await report(self, reason, *arguments, **keywords)
        return replace(own, leaving=own.leaving or bool(self._local.drain and own.asks_agreement))

    monkeypatch.setattr(WindowSync, "_report", leaving_at_once)
    assert_caught(UNSENT, among=is_sparse, aim=("unsent work", terminate_rank))
