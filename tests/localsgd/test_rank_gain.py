"""What a rank adds to the speed-up. The estimates' own figures are not pinned."""

import pytest

from flodl_py._localsgd import estimates
from flodl_py._localsgd.estimates import Conditions
from flodl_py._localsgd.link import Link
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.rank_gain import rank_gain
from flodl_py._localsgd.strategy import Strategy

ALONE = Strategy("divided", {0: 64}, 1000, "int8", True)


def conditions(*steps_s, sync_s=0.001):
    profiles = {rank: RankProfile(64, pace=s / 64, least=1) for rank, s in enumerate(steps_s)}
    return Conditions(profiles, Link(transfers=(sync_s,)))


def test_of_two_ranks_each_is_judged_against_the_other_alone_with_no_syncs():
    given = conditions(1, 2, sync_s=5)
    exact = estimates.tuned("exact", given)
    assert [rank_gain(rank, exact, given, 0.8) for rank in (0, 1)] == pytest.approx([0.3, -0.2])


def test_a_faster_rank_adds_more_and_all_agree_with_the_speedup_that_is_shown():
    given = conditions(1, 2, 4)
    exact = estimates.tuned("exact", given)
    gains = [rank_gain(rank, exact, given, 1.5) for rank in range(3)]
    assert 1.5 > gains[0] > gains[1] > gains[2] > 0
    assert rank_gain(2, exact, given, 0.75) == pytest.approx(gains[2] / 2)


def test_the_rank_that_trains_alone_is_judged_against_the_next_fastest():
    assert rank_gain(0, ALONE, conditions(1, 10, 4), 1.0) == pytest.approx(0.75)


def test_a_resting_rank_would_add_only_if_it_is_fast_enough():
    assert rank_gain(1, ALONE, conditions(1, 1), 1.0) > 0.5
    assert rank_gain(1, ALONE, conditions(1, 10_000), 1.0) < 0.01


def test_a_slow_rank_costs_where_all_wait_for_it_at_each_step():
    given, whole = conditions(1, 1, 10), Strategy("whole", dict.fromkeys(range(3), 64), 1, "f32")
    assert rank_gain(2, whole, given, 0.2, equal_steps=True) < -0.5
    assert rank_gain(2, whole, given, 0.2) > -0.1
