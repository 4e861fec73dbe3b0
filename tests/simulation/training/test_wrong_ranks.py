"""Bugs put into the guard, to show that the simulator's checks of it can fail."""

import pytest

from flodl_py._localsgd import guard
from flodl_py._localsgd.guard import Guard
from flodl_py._localsgd.replicated import ReplicatedState
from tests.simulation.training.test_training import assert_caught, is_exact
from tests.simulation.training.wrong_ranks import INNOCENT, LET_IN

pytestmark = pytest.mark.slow


def test_it_catches_a_window_that_is_not_judged(monkeypatch):
    monkeypatch.setattr(Guard, "judge_window", lambda *_: ({}, {}))
    assert_caught(LET_IN)


def test_it_catches_an_exact_step_that_is_not_judged(monkeypatch):
    monkeypatch.setattr(Guard, "judge_step", lambda *_: {})
    assert_caught(LET_IN, among=is_exact)


def test_it_catches_a_wire_that_keeps_a_wrong_ranks_rounding_errors(monkeypatch):
    monkeypatch.setattr(ReplicatedState, "wire_era", 0)
    assert_caught(LET_IN, among=lambda job: job.options.wire != "f32")


def test_it_catches_limits_that_a_sound_rank_exceeds(monkeypatch):
    monkeypatch.setattr(guard, "_FAR", 1.0)
    monkeypatch.setattr(guard, "_FAR_PAST", 0.5)
    assert_caught(INNOCENT)
