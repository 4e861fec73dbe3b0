"""Verdicts on made-up windows. The simulator has what follows from one."""

import math

import msgspec
import pytest
from msgspec.structs import replace

from flodl_py._localsgd.guard import Guard
from flodl_py._localsgd.move import Effort, GradientSizes, Move
from flodl_py._localsgd.rotation import Turn
from flodl_py._reduce.sparse import ONE_IN

USUAL = Move(1.0, steps=20, reach=0.1, erased=0.002, gradients=GradientSizes(1.0, 1.0, 1.0))


def like_usual(times=1.0, **changes):
    return replace(USUAL, **{"length": times, "reach": 0.1 * times} | changes)


def seasoned(*moves, guard=None):
    guard = guard or Guard()
    for _ in range(5):
        guard = guard.after_window(dict(enumerate(moves or [USUAL, USUAL])))
    return guard


def wrong(guard, *moves, members=3, leader=0):
    return sorted(guard.judge_window(dict(enumerate(moves)), range(members), leader)[0])


@pytest.mark.parametrize("guard", [Guard(), seasoned()], ids=["first", "later"])
@pytest.mark.parametrize("sound", [1, 2, 7])
@pytest.mark.parametrize(
    "move",
    [
        like_usual(100.0),
        like_usual(math.inf),
        like_usual(100.0, rate=1000.0),  # which no schedule gives
        like_usual(gradients=GradientSizes(0.0, 1000.0, 1.0)),
        like_usual(gradients=GradientSizes(0.0, 1.0, math.inf)),
    ],
)
def test_one_that_is_far_from_the_others_is_wrong(guard, sound, move):
    assert wrong(guard, *[USUAL] * sound, move, members=sound + 1) == [sound]


def test_two_of_four_can_be_wrong_at_once():
    assert wrong(Guard(), USUAL, like_usual(100.0), USUAL, like_usual(90.0), members=4) == [1, 3]


@pytest.mark.parametrize(
    "moves",
    [
        [like_usual(1000.0), like_usual(700.0)],  # a spike on all
        [USUAL, like_usual(1e-6)],  # the other has all but stopped
        [like_usual(20.0, steps=400), USUAL],  # a faster machine
        [like_usual(50.0), like_usual(1e-7, steps=1, rate=1e-9)],  # the rate starts again
        [like_usual(0.3, rate=0.001, retained=0.5), like_usual(0.001, rate=0.001)],  # or is cut
        [like_usual(100.0, trained=2), USUAL],  # it is the first to thaw
        [like_usual(14.0, erased=1.0), like_usual(14.0, erased=1.0, steps=1)],  # all write
        [like_usual(gradients=GradientSizes(1e4, 1e4, 1e4))] * 2,
        [like_usual(20.0), Move(steps=0)],  # alone
        [like_usual(2.0, erased=0.15, values=9), USUAL],  # a tiny model's happens to point at zero
        [like_usual(5.0, reach=4.5), like_usual(reach=0.9)],  # the weights are still all but 0
    ],
)
def test_what_a_sound_run_does_is_no_fault(moves):
    assert wrong(seasoned(), *moves) == []


def test_a_rank_that_stays_all_but_stopped_never_becomes_the_measure():
    guard, pair = seasoned(), [USUAL, like_usual(1e-3)]
    for _ in range(2000):
        guard = seasoned(*pair, guard=guard)
    assert wrong(guard, *pair) == []


def test_a_spike_on_all_does_not_blind_it():
    guard = seasoned().after_window({0: like_usual(1e6), 1: like_usual(1e6)})
    assert wrong(guard, USUAL, like_usual(20.0)) == [1]


def test_a_fault_still_shows_when_the_rate_has_fallen():
    low = like_usual(0.01, rate=0.01)
    assert wrong(seasoned(), low, like_usual(0.2, rate=0.01)) == [1]


@pytest.mark.parametrize("others", [[], [USUAL]])
def test_overwritten_weights_show_though_the_change_is_not_long(others):
    assert wrong(seasoned(), like_usual(3.0, erased=0.9), *others, leader=1) == [0]


def test_a_rank_alone_is_judged_only_if_another_could_take_over():
    assert wrong(seasoned(), like_usual(100.0), members=2) == [0]
    assert wrong(seasoned(), like_usual(100.0), members=1) == []
    assert wrong(seasoned(), like_usual(100.0, is_written=True), members=2) == []


def test_so_they_do_in_a_window_that_is_far_longer_than_the_last_ones():
    guard = seasoned(*[like_usual(steps=4, erased=0.02)] * 2).after_window({0: USUAL, 1: USUAL})
    assert wrong(guard, USUAL, like_usual(3.0, steps=80, erased=0.99)) == [1]


BUSY = 3  # a leader that is not in the window


@pytest.mark.parametrize(
    ("loader", "leader", "expected"), [(1, 1, []), (0, 1, []), (1, 0, [1]), (1, BUSY, [1])]
)
def test_only_the_first_rank_may_load_weights_by_itself(loader, leader, expected):
    moves = [USUAL] * 3
    moves[loader] = like_usual(100.0, is_written=True, is_loaded=True)
    assert wrong(seasoned(), *moves, leader=leader) == expected


@pytest.mark.parametrize(("ranks", "tries"), [(2, 2), (3, 3), (8, 3)])
def test_samples_that_make_any_rank_look_wrong_are_trained_on_at_last(ranks, tries):
    guard, verdicts = seasoned(), []
    for rank in range(tries):
        moves = dict.fromkeys(range(ranks), USUAL) | {rank: like_usual(100.0)}
        faults, doubts = guard.judge_window(moves, range(ranks), 0)
        verdicts.append((list(faults), list(doubts)))
        guard = guard.after_rejecting(rank)
    assert verdicts == [*(([rank], []) for rank in range(tries - 1)), ([], [tries - 1])]


def test_a_rank_rests_from_its_second_fault_and_longer_each_time():
    guard, rests = seasoned(), []
    for _ in range(3):
        guard, windows = guard.after_rejecting(1), 0
        while guard.rests(1):
            guard, windows = guard.after_window({0: USUAL}), windows + 1
        rests.append(windows)
    assert rests == [0, 16, 64]
    assert not seasoned(guard=seasoned(guard=guard)).suspects
    assert not guard.after_rejecting(1).after_restarting([1]).rests(1)


@pytest.mark.parametrize(
    ("move", "expected"),
    [
        (Move(10.0), [1]),
        (Move(1.0, gradients=GradientSizes(1000.0)), [1]),
        (Move(1.0, gradients=GradientSizes(10.0)), []),
    ],
)
def test_an_exact_step_is_judged_by_its_length_and_its_gradient(move, expected):
    moves = {0: Move(1.0, gradients=GradientSizes(0.01)), 1: move}  # the first had easy samples
    assert list(seasoned().judge_step(moves, (0, 1), {})) == expected


@pytest.mark.parametrize(("before", "expected"), [(1.0, []), (0.001, [0])])
def test_of_two_exact_steps_the_longer_is_wrong_only_if_it_has_grown(before, expected):
    moves, pasts = {0: Move(1.0), 1: Move(0.001)}, dict.fromkeys((0, 1), Move(before))
    assert list(seasoned().judge_step(moves, (0, 1), pasts)) == expected


def test_its_past_can_be_stored_whatever_it_has_let_through():
    odd = like_usual(1e300, reach=math.inf, erased=math.nan, gradients=GradientSizes(math.inf))
    guard = seasoned(odd, odd, like_usual(math.inf), guard=seasoned())
    assert msgspec.json.decode(msgspec.json.encode(guard), type=Guard) == guard


def test_a_fragment_holds_the_steps_since_its_last_turn():
    effort, first, second = Effort(), Turn(2, 0), Turn(2, 1)
    effort.step(1.0)
    effort.commit(first, effort.total)
    effort.step(0.5)
    assert [effort.of(turn) for turn in (first, second, Turn())] == [(1, 0.5), (2, 0.75), (2, 0.75)]


def test_a_sparse_window_holds_the_steps_of_as_many_as_a_value_waits_for():
    effort, sparse = Effort(), Turn(1, 0, is_sparse=True)
    for _ in range(1000):
        effort.commit(sparse, effort.total)
        effort.step(0.5)
    assert effort.of(sparse) == pytest.approx((ONE_IN, 0.5))
