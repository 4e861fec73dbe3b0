"""The in-process group's own promises. test_on_a_cluster.py compares it with a real one."""

import threading

import numpy as np
import pytest

from flodl_py import ConfigError, DeadlineError, PeerFailedError
from flodl_py.testing import LocalWorld
from tests.client.exchange.kit import assert_agreed, swap


def test_run_raises_the_cause_and_not_its_consequences():
    world = LocalWorld(3)
    world.inject(2, "reserve")
    with pytest.raises(RuntimeError, match="injected at 'reserve' on rank 2"):
        world.run(swap)


def test_waiting_for_a_rank_that_has_returned_fails_at_once():
    with pytest.raises(DeadlineError, match="for rank 0, whose function has ended"):
        LocalWorld(3, timeout_s=1e6).run(lambda group: group.rank and group.barrier())


def test_a_rank_that_never_returns_meets_the_timeout():
    release = threading.Event()
    with pytest.raises(DeadlineError, match=r"Ranks \[0, 1\] were still running"):
        LocalWorld(2, timeout_s=0.05).run(lambda g: release.wait() if g.rank else g.barrier())
    release.set()


def test_a_cut_rank_shrinks_a_sum_and_fails_a_broadcast():
    world = LocalWorld(3)
    world.cut(1)
    errors = world.errors(lambda group: group.broadcast([np.ones(1)]))
    assert isinstance(errors[0], PeerFailedError) and errors[2].rank == 1
    done = world.run(lambda group: None if group.rank == 1 else group.all_reduce([np.ones(1)]))
    assert done[0].ranks == done[2].ranks == (0, 2)


def test_faults_reach_subgroups_and_spare_the_others():
    world = LocalWorld(4)
    world.inject(3, "chunk", skip=1)

    def in_pairs(group):
        pair = group.subgroup([group.rank & 2, group.rank | 1])
        swap(pair, cap=24, count=4)

    errors = world.errors(in_pairs)
    assert errors[:2] == [None, None]
    assert errors[2].rank == 3 and isinstance(errors[3], RuntimeError)


def test_a_fault_waits_for_its_turn_and_fires_once():
    world = LocalWorld(2)
    world.inject(0, "start", skip=1)
    world.run(swap)
    assert_agreed(world.errors(swap), 0, RuntimeError)
    world.run(swap)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: LocalWorld(0), "size must be"),
        (lambda: LocalWorld(1, timeout_s=0), "timeout_s must be"),
        (lambda: LocalWorld(2).cut(2), "rank must be"),
        (lambda: LocalWorld(2).inject(0, "vote"), "at must be"),
        (lambda: LocalWorld(2).inject(0, "start", MemoryError), "error must be"),
        (lambda: LocalWorld(2).inject(0, "start", skip=-1), "skip must be"),
    ],
)
def test_bad_arguments_are_named(call, text):
    with pytest.raises(ConfigError, match=text):
        call()
