"""The speed that a rank reports and logs, on a clock that the test sets."""

import re

import pytest
from msgspec.structs import replace

from flodl_py._base.deadlines import Deadlines
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.meter import SpeedMeter
from flodl_py._localsgd.procedure import Done, Return, resume
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.report import WindowReport
from flodl_py._localsgd.spec import TrainingOptions
from flodl_py._localsgd.strategy import Strategy

WHOLE = Strategy("whole", {0: 32, 1: 32}, 20, "int8")
EXACT = Strategy("exact", {0: 21, 1: 11}, 20, "f32")
ALONE = Strategy("divided", {0: 32}, 20, "int8")


def logged(procedure):
    lines = {}
    while not isinstance(action := resume(procedure, Done()), Return):
        lines[action.event] = action.fields
    return lines


class Rank:
    def __init__(self, rank=0, rates=(100, 50), policy="async"):
        """`rates` are each rank's samples a second, or 0 if it has not been timed."""
        paces = [1 / rate if rate else 0.0 for rate in rates]
        self.profiles = {r: RankProfile(32, pace=pace, least=1) for r, pace in enumerate(paces)}
        state = ReplicatedState.initial("lineage", 0, 32_000, ())
        state.enrol(policy, self.profiles, (), self.profiles)
        options = TrainingOptions(policy, None, "int8", 1.0)
        self.local = LocalState(None, options, Deadlines(), self.profiles[rank], state)
        self.local.rank = rank
        self.meter = SpeedMeter(self.local)
        self.meter.start()

    def train(self, strategy, samples_per_s, windows=1, seconds=10, leaders=None):
        """`leaders` is what the leader says of the speed. Returns the events that this logs."""
        reports = {
            rank: WindowReport(profile, 0, run="r") for rank, profile in self.profiles.items()
        }
        reports[0] = replace(reports[0], samples=round(samples_per_s * seconds), speed=leaders)
        events = []
        for _ in range(windows):
            self.local.now += seconds
            events += logged(self.meter.add_window(reports, strategy))
        return events

    @property
    def speed(self):
        return self.meter.speed.run

    def last_line(self):
        return logged(self.meter.sum_up()).get("training finished")


def test_whole_batches_measure_the_speedup_and_only_estimate_its_use():
    rank = Rank()
    assert rank.meter.speed is None
    rank.train(WHOLE, 140)
    assert (rank.speed.mode, rank.speed.speedup) == ("whole", pytest.approx(1.4))
    assert 0 < rank.speed.estimated_useful_speedup < 1.4
    line = rank.last_line()
    assert line["measured"] == "140 samples/s, 1.40x the fastest rank alone (100 samples/s)"
    assert re.match(r"[\d.]+x as fast to the same loss; rank 0 ", line["estimated"])


def test_a_speed_alone_that_is_scaled_up_from_slices_is_never_called_measured():
    rank = Rank()
    rank.train(EXACT, 140)
    assert rank.last_line() == {
        "measured": "140 samples/s",
        "estimated": "1.40x the fastest rank alone (100 samples/s), and 1.40x as fast to the same "
        "loss; rank 0 adds 0.90x; rank 1 adds 0.40x",
    }
    rank.train(ALONE, 100)
    assert rank.speed.is_alone_measured
    assert rank.last_line()["measured"] == "120 samples/s"


def test_a_rank_that_slows_the_run_is_said_to_cost():
    rank = Rank()
    rank.train(EXACT, 70)
    assert rank.last_line()["estimated"].endswith("rank 1 costs 0.30x")


def test_time_between_epochs_is_left_out():
    rank = Rank()
    rank.train(WHOLE, 140)
    rank.local.now += 1000
    rank.meter.start()
    rank.train(WHOLE, 140)
    assert rank.last_line()["measured"].startswith("140 samples/s")


def test_the_status_is_of_the_recent_past_and_the_last_line_of_the_whole_run():
    rank = Rank()
    rank.train(WHOLE, 140, windows=30)
    rank.train(WHOLE, 60, windows=30)
    assert rank.speed.samples_per_s == pytest.approx(60, rel=0.01)
    assert rank.last_line()["measured"].startswith("100 samples/s")


def test_a_new_strategy_is_not_judged_by_the_old_one_or_by_the_change():
    rank = Rank()
    rank.train(WHOLE, 30, windows=5)
    rank.train(ALONE, 10)
    rank.train(ALONE, 99)
    assert (rank.speed.strategy, rank.speed.mode) == ("rank 0 alone", "alone")
    assert rank.speed.speedup == pytest.approx(0.99)
    assert "rank 1 rests, and would " in rank.last_line()["estimated"]


def test_only_the_leader_speaks_for_the_run():
    rank = Rank(1)
    rank.train(EXACT, 140)
    assert (rank.speed, rank.last_line()) == (None, None)
    assert rank.meter.speed.gain == pytest.approx(0.4)


def test_a_ranks_gain_agrees_with_the_leaders_figure_and_not_with_its_own_clock():
    leader, rank = Rank(), Rank(1)
    leader.train(EXACT, 140)
    rank.train(EXACT, 70, leaders=leader.meter.speed)  # it waited while the leader validated
    assert rank.meter.speed.gain == pytest.approx(0.4)


def test_the_figures_stay_until_a_new_strategy_has_run_for_long_enough():
    rank = Rank()
    rank.train(WHOLE, 140)
    rank.train(EXACT, 20, windows=3, seconds=0.1)
    assert rank.speed.samples_per_s == 140
    rank.train(EXACT, 20, windows=30, seconds=0.1)
    assert rank.speed.samples_per_s == pytest.approx(20)


def test_one_rank_has_no_gain_to_tell_of():
    rank = Rank(rates=(100,))
    rank.train(ALONE, 100)
    assert (rank.meter.speed.gain, rank.last_line()) == (None, None)


def test_a_rank_that_was_never_timed_is_left_out():
    rank = Rank(rates=(100, 50, 0))
    rank.train(EXACT, 140)
    assert rank.last_line()["estimated"].endswith("rank 1 adds 0.40x")


@pytest.mark.parametrize(("policy", "times"), [("cadence", 1), ("async", 0)])
def test_the_default_policy_is_told_once_that_auto_would_do_better(policy, times):
    rank = Rank(rates=[100] * 8, policy=policy)
    events = rank.train(Strategy("whole", dict.fromkeys(range(8), 32), 20, "int8"), 800, 10)
    assert events == ['policy="auto" would reach this loss sooner'] * times
