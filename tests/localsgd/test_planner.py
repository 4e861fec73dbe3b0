"""What the planner learns of a sync, and the windows that it makes of that for a large model."""

import pytest

from flodl_py._localsgd import estimates
from flodl_py._localsgd.estimates import Conditions
from flodl_py._localsgd.link import Link, relative_bytes
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.report import SyncTimes
from flodl_py._localsgd.strategy import Strategy

VALUES = 124_000_000


def window(wire="int8", part=1.0, round_s=0.0, work_s=0.0, values=VALUES):
    return [SyncTimes(wire, part, round_s, work_s, values=values)]


def conditions(link, step_s=1.0, steps=10_000):
    profiles = dict.fromkeys(range(2), RankProfile(32, pace=step_s / 32, least=1, fixed=0.05))
    return Conditions(profiles, link, 0.8, steps, steps)


def test_a_cold_first_window_is_not_believed_but_two_slow_ones_are():
    link = Link(values=VALUES)
    guess_s = link.work_s()
    link.learn(window(part=1 / 16, work_s=5))
    assert link.work_s() == pytest.approx(guess_s, rel=0.01)
    link.learn(window(part=1 / 16, work_s=5))
    assert link.work_s(16) == pytest.approx(5)


def test_what_a_smaller_round_does_not_save_is_not_taken_for_a_slower_link():
    link = Link(latencies=(0.001,))
    for wire, part in [("int8", 1.0)] * 3 + [("sparse", 1 / 8)] * 6:
        link.learn(window(wire, part, round_s=0.021 + part * relative_bytes(wire)))
    assert link.round_s("int8") == pytest.approx(1.021, rel=0.05)
    assert link.round_s("sparse", 8) == pytest.approx(0.021 + relative_bytes("sparse") / 8)


def test_a_link_that_changes_is_followed_both_ways():
    link = Link(latencies=(0.001,))
    for transfer_s in (1, 10, 0.1):
        for _ in range(3):
            link.learn(window(part=1 / 4, round_s=0.001 + transfer_s / 4))
        assert link.transfer_s("int8") == pytest.approx(transfer_s)


def test_a_window_is_at_most_four_times_the_last_whatever_was_measured():
    given = conditions(Link(transfers=(1.0,), works=(500.0,), values=VALUES))
    planner = Planner(False, None, Strategy("divided", {0: 16, 1: 16}, 2, "int8"))
    assert estimates.best(given).steps > 100
    assert planner._choice(given).steps == 8


@pytest.mark.parametrize(
    ("values", "mbit", "latency_s", "step_s", "steps", "work_s"),
    [
        (VALUES, 100, 0.04, 1.0, 320, 0.5),
        (VALUES, 100, 0.04, 1.0, 320, 1.0),
        (VALUES, 100, 0.04, 1.0, 1000, 2.0),
        (VALUES, 100, 0.04, 1.0, 100_000, 3.0),
        (4_000_000, 20, 0.002, 0.06, 3600, 0.05),
    ],
)
def test_a_large_model_on_a_slow_link_trains_on_all_ranks_and_hardly_waits(
    values, mbit, latency_s, step_s, steps, work_s
):
    transfers = (8 * values / mbit / 1e6,)
    link = Link((latency_s,), transfers=transfers, chores=(0.002,), works=(work_s,), values=values)
    given = conditions(link, step_s, steps)
    chosen = estimates.best(given)
    training_s = chosen.steps * estimates.step_s(chosen, given)
    assert len(chosen.shares) == 2
    assert chosen.overlaps
    assert chosen.fragments >= 4
    assert link.round_s(chosen.wire, chosen.fragments) < training_s
    assert link.work_s(chosen.fragments) < 0.04 * training_s
