"""A Trainer under "exact" and "auto", against the same script alone."""

import signal

import pytest
import torch

from flodl_py import Nesterov
from flodl_py._base.deadlines import Deadlines
from tests.training.kit import counted_once
from tests.training.plans import every_strategy

slow = pytest.mark.slow

EXACT = {"flodl": {"policy": "exact"}, "plan": [("exact", [8, 4])]}
AUTO = {"flodl": {"policy": "auto"}}


def results_of(ranks):
    first, second = results = [rank.result() for rank in ranks]
    assert first["move"] == second["move"]
    return results


def both(start, pair, **options):
    return results_of([start("divide", pair, rank, **options) for rank in range(2)])


def assert_exact(results, alone, within=1e-3):
    theirs = torch.tensor(alone["move"])
    for result in results:
        assert (torch.tensor(result["move"]) - theirs).abs().max() < within * theirs.abs().max()
        for name in ("rates", "ended_at", "best_name"):
            assert result[name] == alone[name]
        assert result["syncs"] == alone["ended_at"][1]
        assert [at for at, _ in result["validations"]] == [at for at, _ in alone["validations"]]


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 3},
        {"accumulate_grad_batches": 25, "size": 1201},  # more than a first window is dealt unasked
        *(
            pytest.param(options, marks=slow)
            for options in (
                {"size": 193, "schedule": "epoch"},
                {"schedule": "plateau"},
                {"accumulate_grad_batches": 2, "max_steps": 22, "val_check_interval": 6},
                {"limit_train_batches": 7, "accumulate_grad_batches": 2},
            )
        ),
    ],
    ids=str,
)
def test_exact_gives_one_process_s_weights_rates_and_steps(start, pair, options):
    options |= EXACT
    assert_exact(both(start, pair, **options), start("divide", **options).result())


@slow
@pytest.mark.parametrize("scales", [False, True])
def test_a_rank_whose_training_step_gives_no_loss_steps_with_the_others(start, pair, scales):
    options = EXACT | {"accumulate_grad_batches": 2, "scales": scales, "gradient_clip_val": 0.01}
    skipping = both(start, pair, skips=True, **options)
    pair.controller.wait_for("run ended", len(pair.controller.events("run formed")))
    adding_zero = both(start, pair, skips=False, **options)
    assert skipping[0]["move"] == pytest.approx(adding_zero[0]["move"], abs=1e-3)


@slow
def test_exact_waits_for_a_rank_that_validates_for_long(start, pair, tmp_path):
    quick, stalled = (start("divide", pair, rank, stalls=rank == 1, **EXACT) for rank in range(2))
    with pytest.raises(AssertionError, match="no never"):  # the others would go on after a grace
        quick.wait_for("never", seconds=Deadlines().grace_s + 3)
    (tmp_path / "gate").touch()
    results = results_of([quick, stalled])
    assert_exact(results, start("divide", **EXACT).result())


@slow
def test_ranks_that_would_not_step_together_are_refused(start, pair):
    ranks = [start("divide", pair, r, accumulate_grad_batches=2 + r, **AUTO) for r in range(2)]
    (refused,) = (rank for rank in ranks if rank.status())
    assert "This rank's accumulation is" in "".join(refused.lines)


@pytest.mark.parametrize(
    ("flodl", "outer"), [({}, "automatic"), ({"outer": "nesterov"}, str(Nesterov()))]
)
def test_the_outer_step_is_automatic_unless_it_is_named(start, pair, flodl, outer):
    assert both(start, pair, flodl=flodl, size=48, max_epochs=1)[0]["outer"] == outer


@slow
def test_auto_reaches_one_process_s_loss_through_every_strategy(start, pair):
    options = AUTO | {"plan": every_strategy(12), "accumulate_grad_batches": 2}
    options |= {"size": 605, "max_epochs": 6}
    results, alone = both(start, pair, **options), start("divide", **options).result()
    (_, untrained), *_, (_, trained) = alone["validations"]
    rate_at = dict(alone["rates"])
    for result in results:
        assert set(result["strategies"]) == {"exact", "divided", "whole", "alone"}
        assert result["validations"][-1][1] < trained + 0.03 * (untrained - trained)
        assert all(rate == rate_at[step] for step, rate in result["rates"])
        assert result["ended_at"] == alone["ended_at"]


def test_auto_counts_each_sample_once_through_every_strategy(start, pair):
    options = {"policy": "auto", "plan": every_strategy(4), "accumulate_grad_batches": 3}
    for rank in [start("tally", pair, r, size=406, epochs=4, **options) for r in range(2)]:
        assert counted_once(rank.result()["sums"]) == (list(range(4 * 406)), [])


@slow
@pytest.mark.parametrize("policy", ["exact", "auto"])
def test_each_sample_counts_once_through_a_kill_and_a_join(start, pair, tmp_path, policy):
    options = {"size": 1202, "epochs": 2, "accumulate_grad_batches": 2, "gated": True}
    options |= {"policy": policy, "plan": [("exact", [3, 1])]}
    survivor, victim = (start("tally", pair, rank, **options) for rank in range(2))
    victim.wait_for("window", 4)
    victim.signal(signal.SIGKILL)
    victim.status()
    newcomer = start("tally", pair, 1, restarts=1, **options)
    newcomer.wait_for("window")
    (tmp_path / "gate").touch()
    for rank in (survivor, newcomer):
        assert counted_once(rank.result()["sums"]) == (list(range(2 * 1202)), [])


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 30, "patience": 3, "schedule": "epoch"},
        *(pytest.param(x, marks=slow) for x in ({}, {"max_steps": 40}, {"max_steps": 14})),
    ],
    ids=str,
)
def test_a_rank_that_rests_ends_with_the_others_and_saves_their_weights(start, pair, options):
    options |= AUTO | {"plan": [("divided", [0, 12])]}
    resting, training = both(start, pair, **options)
    assert "alone" in set(training["strategies"]) - set(resting["strategies"])
    assert resting["best"] == resting["move"]
    assert resting["best_name"] == training["best_name"]
    assert resting["ended_at"] == training["ended_at"]
    assert training["ended_at"] == start("divide", **options).result()["ended_at"]
