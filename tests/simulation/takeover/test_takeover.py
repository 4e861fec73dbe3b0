"""Take-overs in the simulator, and bugs put in to show that its checks can fail."""

import pytest

from flodl_py._controller.replication import Replication
from flodl_py._protocol.election import Mandate
from tests.simulation.campaign import run_seeds


def test_take_overs_stay_correct():
    counts = run_seeds(range(200), "takeover")
    assert counts["a standby takes over from a standby"] and counts["a majority comes back"]


@pytest.mark.slow
def test_take_overs_reach_every_path():
    counts = run_seeds(range(200, 5000), "takeover")  # the rarest comes once in 600
    assert [path for path, count in counts.items() if not count] == []


def assert_caught(words):
    with pytest.raises(AssertionError, match=words):
        run_seeds(range(2000), "takeover")


def test_it_catches_an_election_by_half_of_the_relays(monkeypatch):
    def can_elect(self, ids):
        return 2 * sum(voter in ids for voter in self.voters) >= len(self.voters) > 0

    monkeypatch.setattr(
        Mandate, "is_elected_by", lambda self, ids: any(can_elect(e, ids) for e in self.electorates)
    )
    assert_caught("two halves|different results|two won|missed a confirmed")


def test_it_catches_a_controller_that_acts_on_a_change_that_is_not_confirmed(monkeypatch):
    monkeypatch.setattr(Mandate, "is_confirmed_by", lambda self, ids: True)
    assert_caught("two halves|different results|missed a confirmed")


@pytest.mark.slow
def test_it_catches_a_controller_that_takes_the_word_of_a_relay_in_another_term(monkeypatch):
    monkeypatch.setattr(Replication, "_may_greet", lambda *_: True)
    assert_caught("two halves|different results|two won|missed a confirmed")
