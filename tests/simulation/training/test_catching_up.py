"""Bugs put into a donor and its newcomer, to show that the simulator's checks can fail."""

import pytest
from msgspec.structs import replace

from flodl_py._localsgd import donor, step_log
from flodl_py._localsgd.newcomer import Newcomer
from tests.simulation.faults import kill_rank
from tests.simulation.training.checks import MISREPLAYED, STILL_BEHIND
from tests.simulation.training.test_training import MISCOUNTED, assert_caught

pytestmark = pytest.mark.slow


def assert_caught_in_a_late_join(words, among=lambda job: True):
    def has_short_windows(job):
        return job.is_large and job.options.policy == "auto" and among(job)

    assert_caught(words, among=has_short_windows, aim=("a commit", kill_rank))


def test_it_catches_a_newcomer_that_lacks_the_window_before_it_is_let_in(monkeypatch):
    follow = Newcomer._follow

    async def only_once(self, pair):
        is_first, self.followed = getattr(self, "followed", None) is not pair, pair
        return is_first and await follow(self, pair)

    monkeypatch.setattr(Newcomer, "_follow", only_once)
    assert_caught_in_a_late_join(STILL_BEHIND)


def test_it_catches_a_snapshot_that_changes_as_the_donor_trains_on(monkeypatch):
    monkeypatch.setattr(donor, "copy_to", lambda spool, arrays: arrays)
    assert_caught_in_a_late_join(f"{MISCOUNTED}|{MISREPLAYED}")


def test_it_catches_a_log_that_lacks_the_outer_steps_settings(monkeypatch):
    record = step_log.record
    monkeypatch.setattr(
        step_log, "record", lambda step, *others: record(replace(step, outer=None), *others)
    )
    assert_caught_in_a_late_join(MISREPLAYED, lambda job: job.options.outer)


def test_it_catches_a_log_that_lacks_a_window(monkeypatch):
    log = donor.Donor.log

    async def every_other(self, *arguments):
        if self._local.replicated.windows % 2:
            await log(self, *arguments)

    monkeypatch.setattr(donor.Donor, "log", every_other)
    assert_caught_in_a_late_join(MISREPLAYED)
