"""Take-overs in the simulator, and bugs put in to show that its checks can fail."""

import pytest
from msgspec.structs import replace

from flodl_py._controller.replication import Replication
from flodl_py._protocol.election import Electorate, Mandate
from flodl_py._relay.candidate import Candidate
from tests.simulation.campaign import run_seeds

RARE = (381, 1084)  # seeds that reach what few do


def test_take_overs_commit_one_result_for_each_round_and_reach_every_path():
    counts = run_seeds([*range(200), *RARE], "takeover")
    assert [path for path, count in counts.items() if not count] == []


def a_controller_needs_no_majority(monkeypatch):
    monkeypatch.setattr(Mandate, "is_confirmed_by", lambda *_: True)


def a_standby_needs_no_majority(monkeypatch):
    monkeypatch.setattr(Mandate, "is_elected_by", lambda self, _: self.electorates != ())


def half_is_a_majority(monkeypatch):
    def is_elected_by(self, ids):
        return self.electorates != () and all(
            Electorate.can_elect(replace(each, voters=(*each.voters, "")), ids | {""})
            for each in self.electorates
        )

    monkeypatch.setattr(Mandate, "is_elected_by", is_elected_by)


def a_standby_goes_on_from_its_own_state(monkeypatch):
    count = Candidate.count

    def count_without_its_state(self, vote):
        return self._campaign and count(self, replace(vote, replica=self._campaign.newest))

    monkeypatch.setattr(Candidate, "count", count_without_its_state)


def a_voter_keeps_its_old_controller(monkeypatch):
    monkeypatch.setattr(Replication, "_may_greet", lambda *_: True)


def the_electorate_changes_in_one_step(monkeypatch):
    publish = Replication._publish
    monkeypatch.setattr(Replication, "_publish", lambda self, each: publish(self, each[-1:]))


@pytest.mark.parametrize(
    "plant",
    [
        a_controller_needs_no_majority,
        a_standby_needs_no_majority,
        half_is_a_majority,
        pytest.param(a_standby_goes_on_from_its_own_state, marks=pytest.mark.slow),
        pytest.param(a_voter_keeps_its_old_controller, marks=pytest.mark.slow),
        the_electorate_changes_in_one_step,
    ],
)
def test_it_catches_that(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"different results|two halves|two won|missed a"):
        run_seeds(range(5000), "takeover")
