"""Each sample counts once, as read from the final weights."""

import signal

import pytest

from tests.training.kit import counted_once

slow = pytest.mark.slow


def assert_each_counted_once(results, samples):
    assert counted_once(results[0]["sums"]) == (list(range(samples)), [])
    assert all(result["sums"] == results[0]["sums"] for result in results)


@pytest.mark.parametrize(
    "policy", ["cadence", *(pytest.param(p, marks=slow) for p in ("sync", "async"))]
)
def test_unequal_ranks_count_each_sample_once_with_a_last_partial_step(start, pair, policy):
    options = {"size": 206, "epochs": 2, "accumulate_grad_batches": 3, "policy": policy}
    ranks = [start("tally", pair, rank, pause_s=0.006 * rank, **options) for rank in range(2)]
    results = [rank.result() for rank in ranks]
    assert_each_counted_once(results, 2 * 206)
    assert all(result["batches"] for result in results)


@pytest.mark.parametrize(
    ("number", "status", "workers"),
    [
        (signal.SIGKILL, -signal.SIGKILL, 0),
        (signal.SIGTERM, 0, 0),
        pytest.param(signal.SIGTERM, 0, 1, marks=slow),
    ],
)
def test_each_sample_counts_once_when_a_rank_is_stopped_and_started_again(
    start, pair, tmp_path, number, status, workers
):
    options = {"size": 802, "epochs": 2, "accumulate_grad_batches": 2, "gated": True}
    survivor, victim = (start("tally", pair, rank, workers=workers, **options) for rank in range(2))
    victim.wait_for("window")
    victim.signal(number)
    assert victim.status() == status
    newcomer = start("tally", pair, 1, restarts=1, **options)
    newcomer.wait_for("window")
    (tmp_path / "gate").touch()
    assert_each_counted_once([survivor.result(), newcomer.result()], 2 * 802)


@slow
def test_a_drained_run_resumes_in_its_epoch_with_no_batch_lost(start, cluster, tmp_path):
    daemons = cluster([1], flags=["--state", tmp_path / "state"])
    options = {"size": 80, "epochs": 3, "accumulate_grad_batches": 2}
    first = start("tally", daemons, gated=True, **options)
    first.wait_for("epoch 1")
    first.signal(signal.SIGTERM)
    assert first.status() == 0
    daemons.controller.wait_for("run ended")
    second = start("tally", daemons, **options).result()
    assert second["epochs"][0] > 0
    assert_each_counted_once([second], 3 * 80)


@slow
def test_limit_train_batches_bounds_the_work_of_all_ranks_together(start, pair):
    ranks = [start("tally", pair, r, size=200, epochs=2, limit_train_batches=15) for r in range(2)]
    once, more = counted_once(ranks[0].result()["sums"])
    assert (len(once), sum(sample < 200 for sample in once), more) == (120, 60, [])
    assert [sample + 200 for sample in once[:60]] != once[60:]  # drawn anew, as Lightning does
    assert ranks[0].result()["sums"] == ranks[1].result()["sums"]


@slow
@pytest.mark.parametrize(("sampled", "first"), [("sampler", 140), ("batch_sampler", 0)])
def test_a_sampler_of_the_script_s_own_is_shared_out_up_to_the_limit(start, pair, sampled, first):
    options = {"size": 200, "epochs": 2, "limit_train_batches": 15, "sampled": sampled}
    results = [rank.result() for rank in [start("tally", pair, r, **options) for r in range(2)]]
    expected = [200 * epoch + first + index for epoch in range(2) for index in range(60)]
    assert counted_once(results[0]["sums"]) == (expected, [])
