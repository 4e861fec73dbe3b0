"""The ledger and the cadence, without any rank."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_py._localsgd.interval import SHORTEST_STEPS, SyncInterval
from flodl_py._localsgd.ledger import Assignment, Ledger
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.ranges import length, part, positions
from flodl_py._localsgd.replicated import ReplicatedState, WindowReport

profiles = st.builds(
    RankProfile,
    batch=st.integers(1, 9),
    drops_last=st.booleans(),
    prefetch=st.sampled_from([0, 40]),
    accumulation=st.integers(1, 3),
    pace=st.sampled_from([0.0, 1e-4, 3e-3, 0.5]),
)


@settings(max_examples=150)
@given(
    st.integers(0, 900),
    st.lists(profiles, min_size=1, max_size=4),
    st.sampled_from(["cadence", "sync"]),
    st.randoms(use_true_random=False),
)
def test_every_position_is_committed_once_whatever_the_ranks_do(size, ranks, policy, rng):
    ledger = Ledger(size)
    ledger.begin_epoch(0)
    progress, everyone, committed = ReplicatedState("x", 0, ledger, ()), dict(enumerate(ranks)), []
    progress.enrol(policy, everyone, everyone, everyone)
    for window in range(size + 30):
        faulty, reports, taken = window < 20, {}, {}
        for rank, worker in progress.ledger.workers.items():
            if faulty and reports and rng.random() < 0.2:
                continue  # it is absent
            batches = rng.randint(0, 30) if faulty else 30
            taken[rank] = positions(part(worker.queue, 0, batches * worker.profile.batch))
            assert worker.profile.usable(len(taken[rank])) == len(taken[rank])
            starved = faulty and rng.random() < 0.1
            reports[rank] = WindowReport(
                worker.profile, 0, len(taken[rank]), starved=starved, run=""
            )
        rejected = [rank for rank in reports if faulty and rng.random() < 0.1]
        if progress.settle(policy, reports, rejected, everyone).kind == "apply":
            committed += [p for rank in taken if rank not in rejected for p in taken[rank]]
        if progress.ledger.epoch:
            break
        if rng.random() < 0.1:  # everything is killed, and resumes from a checkpoint
            progress = msgspec.json.decode(
                msgspec.json.encode(progress.at_rest()), type=ReplicatedState
            )
        progress.enrol(policy, everyone, everyone.keys() - progress.ledger.workers, everyone)
        waiting = [p for w in progress.ledger.workers.values() for p in positions(w.queue)]
        assert sorted(committed + waiting + positions(progress.ledger.pool)) == list(range(size))
    assert progress.ledger.epoch == 1
    assert len(set(committed)) == len(committed)
    assert size - len(committed) < max(p.batch if p.drops_last else 1 for p in ranks)


def test_the_end_of_an_epoch_is_shared_by_speed():
    ledger = Ledger(280)
    ledger.begin_epoch(0)
    progress = ReplicatedState("x", 0, ledger, ())
    ranks = {rank: RankProfile(10, pace=pace) for rank, pace in enumerate([0.001, 0.002, 0.004])}
    progress.enrol("cadence", ranks, ranks, ranks)
    assert [length(worker.queue) for worker in ledger.workers.values()] == [160, 80, 40]


RANKS = {0: RankProfile(10, pace=0.001), 1: RankProfile(10, pace=0.004)}  # steps of 10 and 40 ms


@pytest.mark.parametrize(("divergence", "share"), [(0.01, 0.025), (0.1, 0.04)])
def test_the_window_grows_until_syncing_is_cheap_and_shrinks_again(divergence, share):
    cadence, lengths = SyncInterval(), []
    for cost_s in [0.2] * 8 + [0.001] * 20:
        cadence.adapt(cost_s, divergence, RANKS)
        lengths.append(cadence.window("cadence", RANKS, None).seconds)
    assert lengths[0] == pytest.approx(2 * SHORTEST_STEPS * 0.01, abs=0.02)
    assert 0.2 / (0.2 + lengths[7]) == pytest.approx(share, abs=0.001)
    assert cadence.steps == SHORTEST_STEPS
    fast, slow = cadence.window("cadence", RANKS, None).quotas.values()
    assert fast == 4 * slow


@pytest.mark.parametrize(("first", "grows"), [(0.1, False), (0.001, True)])
def test_growth_stops_while_the_ranks_diverge_more_and_more(first, grows):
    cadence = SyncInterval()
    for window in range(3):
        cadence.adapt(10.0, first * 1.1**window, RANKS)
    before = cadence.steps
    cadence.adapt(10.0, first * 2, RANKS)
    assert (cadence.steps > before) == grows
    cadence.adapt(10.0, first, RANKS)
    assert cadence.steps > before


def test_slices_that_go_back_before_any_commit_make_the_epoch_uneven():
    ledger = Ledger(80, workers={rank: Assignment(RankProfile(4, least=1)) for rank in (0, 1)})
    ledger.begin_epoch(0)
    ledger.deal_slices({0: 2, 1: 2}, 5, in_step=False)
    assert ledger.is_even(4)
    ledger.workers[0].pinned = 10
    ledger.keep_only([0])
    ledger.deal_slices({0: 4}, 5, in_step=False)
    assert not ledger.is_even(4)
