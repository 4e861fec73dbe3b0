"""Trainings of real processes, which are killed, stopped, drained and cut off."""

import signal

import pytest
import torch

from tests.harness.forkserver import TORCH
from tests.harness.remote import Remote, RemoteError, everywhere
from tests.training.kit import Tally, counted_once

SIZE = 12000
PREPARE = "from tests.training.kit import *"
RESULT = "r.model.sums.detach()"


def prepared(cluster, hosts):
    """A process on each of `hosts`, with its rank's number."""
    ranks = []
    for rank, host in enumerate(hosts):
        env = cluster.env | {"FLODL_RELAY": cluster.relay_addresses[host], "RANK": str(rank)}
        ranks.append(cluster.own(Remote(env, server=TORCH)))
    everywhere(ranks, PREPARE)
    return ranks


def begin(rank, gate, options="", size=SIZE):
    hook = f"report_windows(Gate({str(gate.path)!r}))"
    rank.begin(f"r = Tallying({size}, {options}); r.train({hook}); {RESULT}")


def next_window(rank, workers):
    seen = len(rank.events("window", workers=workers))
    return rank.wait_for("window", seen + 1, workers=workers)


def assert_whole(ranks, size=SIZE):
    first, *others = (rank.finish() for rank in ranks)
    assert all(other == first for other in others)
    assert counted_once(first) == (list(range(size)), [])


def test_the_tally_shows_a_sample_that_was_counted_twice_or_never():
    model = Tally(4)
    model(torch.tensor([0, 1])).backward()
    (model(torch.tensor([1, 2])) / 7).backward()
    assert counted_once(-model.sums.grad) == ([0, 2], [1])


@pytest.mark.parametrize("policy", ["cadence", pytest.param("async", marks=pytest.mark.slow)])
def test_a_kill_a_join_a_drain_and_a_controller_restart_in_one_epoch(
    cluster, gate, tmp_path, policy
):
    hosts = cluster([2, 1], flags=["--state", tmp_path / "state"])
    killed, drained, steady, late = prepared(hosts, [0, 0, 1, 1])
    options = f"policy={policy!r}, loader={{'num_workers': 1}}"  # so that batches are prefetched
    for rank in (killed, drained, steady):
        begin(rank, gate, options)
    next_window(killed, [0, 1, 2])
    killed.kill()
    assert next_window(drained, [1, 2])["leader"]
    begin(late, gate, options)
    next_window(late, [1, 2, 3])
    hosts.controller.kill()
    hosts.start_controller()
    next_window(late, [1, 2, 3])
    drained.signal(signal.SIGTERM)
    with pytest.raises(RemoteError, match="SystemExit: 0"):
        drained.finish()
    assert next_window(steady, [2, 3])["leader"]
    gate.open()
    assert_whole([steady, late])
    # What the drained rank was yielded was all committed, and so given to nobody else.
    gone, *others = (set(rank.do("sum(r.batches, [])")) for rank in (drained, steady, late))
    assert gone.isdisjoint(set.union(*others))


@pytest.mark.slow
def test_a_training_goes_on_without_a_frozen_rank_which_keeps_its_place(cluster, gate):
    hosts = cluster([1, 1], scale=2)
    steady, frozen = ranks = prepared(hosts, [0, 1])
    for rank in ranks:
        begin(rank, gate)
    next_window(frozen, [0, 1])
    frozen.signal(signal.SIGSTOP)
    hosts.controller.wait_for("rank is stopped", rank=1)
    next_window(steady, [0])
    frozen.signal(signal.SIGCONT)
    next_window(frozen, [0, 1])
    gate.open()
    assert_whole(ranks)
    assert not hosts.controller.events("rank lost")


def test_ranks_that_were_evicted_or_lost_their_relay_catch_up_by_themselves(cluster, gate):
    hosts = cluster([1, 1], scale=0.3)
    ranks = prepared(hosts, [0, 1])
    for rank in ranks:
        begin(rank, gate)
    next_window(ranks[1], [0, 1])
    ranks[1].signal(signal.SIGSTOP)
    hosts.relays[1].wait_for("rank evicted")
    next_window(ranks[0], [0])
    ranks[1].signal(signal.SIGCONT)
    next_window(ranks[1], [0, 1])

    hosts.relays[0].kill()
    next_window(ranks[1], [1])
    hosts.start_relay(0)
    next_window(ranks[0], [0, 1])

    ranks[1].kill()  # the last rank then carries the run on, though two are needed to form one
    next_window(ranks[0], [0])
    hosts.relays[0].kill()
    hosts.start_relay(0)
    hosts.controller.wait_for("run formed", 2)
    gate.open()
    assert_whole(ranks[:1])
    assert (
        ranks[0].do("sum(r.batches, []).count(r.batches[0][0])") == 1
    )  # so it did not start again


DIE_IN_A_TRANSFER = """
from flodl_py._localsgd import transfer
from flodl_py._training.reconnecting_group import ReconnectingGroup
transfer.PIECE_BYTES = 4096
def run(self, action, real=ReconnectingGroup._run, sent=[]):
    if DIES and action.op == "broadcast" and r.run and action.root == r.run.rank:
        sent.append(action)
        if len(sent) == 20:
            os.kill(os.getpid(), signal.SIGKILL)
    return real(self, action)
ReconnectingGroup._run = run
r = Tallying(2000)
r.optimizer = torch.optim.AdamW(r.model.parameters())
"""


def test_a_joiner_whose_donor_dies_halfway_is_served_by_another(cluster, gate):
    hosts = cluster([2])
    ranks = donor, other, late = prepared(hosts, [0, 0, 0])
    for rank in ranks:
        rank.do(f"DIES = {rank is donor}\n{DIE_IN_A_TRANSFER}")
    train = f"r.train(report_windows(Gate({str(gate.path)!r}))); {RESULT}"
    donor.begin(train)
    other.begin(train)
    next_window(other, [0, 1])
    late.begin(train)
    assert donor.wait() == -signal.SIGKILL
    assert late.wait_for("caught up")["donor"] == 1
    next_window(late, [1, 2])
    gate.open()
    assert late.finish() == other.finish()
    assert len(late.events("caught up")) == 1
    assert late.do("r.optimizer.state[r.model.sums]['step'].item() > len(r.batches)")


def test_a_rank_that_wakes_after_the_end_is_told_so(cluster, gate):
    hosts = cluster([2], scale=0.3)
    steady, frozen = prepared(hosts, [0, 0])
    for rank in (steady, frozen):
        begin(rank, gate, size=4000)
    next_window(frozen, [0, 1])
    frozen.signal(signal.SIGSTOP)
    gate.open()
    assert_whole([steady], 4000)
    frozen.signal(signal.SIGCONT)
    with pytest.raises(RemoteError, match="The run finished while this rank was out of it"):
        frozen.finish()
