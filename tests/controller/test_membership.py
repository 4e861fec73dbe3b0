import numpy as np
import pytest

from flodl_py import ConnectionLostError, PeerFailedError
from flodl_py._protocol.records import MissedRoundsError
from tests.harness.cluster import each, errors_of, in_background


def mean_of_ranks(groups):
    values = {group.rank: np.array([float(group.rank)]) for group in groups}
    done = each(groups, lambda g: g.average([values[g.rank]]))
    assert len(set(done)) == 1
    assert all(mine[0] == np.mean(done[0].ranks) for mine in values.values())
    return done[0]


def crash(started, group):
    with pytest.raises(ZeroDivisionError), group:
        raise ZeroDivisionError
    started.controller.wait_for("rank lost", rank=group.rank)


def test_ranks_without_a_number_take_the_lowest_that_nobody_asked_for(cluster):
    started = cluster([2, 1])
    groups = each([(None, 0), (None, 1), (0, 0)], lambda request: started.connect(*request))
    assert sorted(group.rank for group in groups) == [0, 1, 2]
    assert (groups[2].rank, groups[2].members) == (0, (0, 1, 2))


def test_a_late_rank_waits_for_admit_and_then_counts(cluster):
    started = cluster([1, 1])
    groups = started.connect_all()
    late = in_background(started.connect, host=1)
    started.controller.wait_for("rank waits for admit()")
    assert mean_of_ranks(groups).ranks == (0, 1)
    assert not late.done()
    assert each(groups, lambda g: g.admit().ranks) == [(0, 1, 2)] * 2
    groups.append(late.result(60))
    assert [group.members for group in groups] == [(0, 1, 2)] * 3
    assert mean_of_ranks(groups).number == 3


def test_a_rank_that_leaves_shrinks_the_waiting_round_and_all_later_ones(cluster):
    *staying, leaving = cluster([2, 1]).connect_all()
    waiting = in_background(mean_of_ranks, staying)
    leaving.close()
    assert waiting.result(60).ranks == (0, 1)
    assert each(staying, lambda g: g.broadcast([np.ones(1)]).ranks) == [(0, 1)] * 2
    assert each(staying, lambda g: list(g.all_gather(np.ones(1)))) == [[0, 1]] * 2


def test_closing_from_another_thread_ends_a_waiting_call(cluster):
    started = cluster([2], scale=0.2)
    first, second = started.connect_all()
    waiting = in_background(first.barrier)
    started.controller.wait_for("waiting for late ranks", ranks=[1])
    first.close()
    assert isinstance(waiting.exception(60), ConnectionLostError)
    started.controller.wait_for("rank lost", rank=0)
    assert mean_of_ranks([second]).ranks == (1,)


def test_a_loss_fails_one_broadcast_on_all_alike_and_a_lost_root_every_one(cluster):
    started = cluster([2, 1])
    *groups, lost = started.connect_all()
    crash(started, lost)
    for root in (0, 2, 2):
        errors = errors_of(groups, lambda g, root=root: g.broadcast([np.ones(1)], root))
        assert [(type(error), error.rank) for error in errors] == [(PeerFailedError, 2)] * 2
    assert each(groups, lambda g: g.broadcast([np.ones(1)]).ranks) == [(0, 1)] * 2


def test_a_strict_group_fails_every_collective_until_it_is_whole_again(cluster):
    started = cluster([2, 1])
    *groups, lost = each(range(3), lambda rank: started.connect(rank, strict=rank == 0))
    crash(started, lost)
    values = np.ones(1)
    for call in (lambda g: g.average([values]), lambda g: g.barrier(), lambda g: g.admit()):
        errors = errors_of(groups, call)
        assert [(type(error), error.rank) for error in errors] == [(PeerFailedError, 2)] * 2
    back = in_background(started.connect, 2)
    started.controller.wait_for("rank waits for admit()")
    each(groups, lambda g: g.admit())
    assert mean_of_ranks([*groups, back.result(60)]).ranks == (0, 1, 2)


def test_the_daemons_serve_one_run_after_another(cluster):
    started = cluster([1, 1])

    def run_twice(rank):
        for _ in range(2):
            with started.connect(rank) as group:
                done = group.average([np.ones(1)])
        return done.number, done.ranks

    assert each(range(2), run_twice) == [(1, (0, 1))] * 2


def test_notes_ride_with_the_commit(cluster):
    groups = cluster([1, 1]).connect_all()
    done = each(groups, lambda g: g._average([np.ones(1)], g.rank, "f32", note=b"from %d" % g.rank))
    assert [each_one._notes for each_one in done] == [{0: b"from 0", 1: b"from 1"}] * 2


@pytest.mark.parametrize("by_own_word", [True, False])
def test_a_rank_that_sits_out_is_not_waited_for_and_is_told_what_it_missed(cluster, by_own_word):
    worker, absentee = groups = cluster([1, 1]).connect_all()
    if by_own_word:
        absentee._sit_out()
    assert worker._average([np.ones(1)], 1, "f32", grace_s=None if by_own_word else 0.05).ranks == (
        0,
    )
    assert mean_of_ranks([worker]).number == 2
    assert worker.members == (0, 1)
    with pytest.raises(MissedRoundsError, match="Rounds 1 to 2"):
        absentee.barrier()
    assert mean_of_ranks(groups).ranks == (0, 1)
