"""The Trainer under "exact" and "auto", against the same script alone."""

import signal

import pytest
import torch

from flodl_py import Nesterov
from flodl_py._base.deadlines import Deadlines
from tests.training.kit import counted_once
from tests.training.plans import every_strategy

slow = pytest.mark.slow


def call(model, batch, accumulation, **options):
    options |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    return f"fit({model!r}, **{options})"


def exact(*shares, **options):
    return {"flodl": {"policy": "exact"} | options, "plan": [("exact", list(shares))]}


def results_of(ranks):
    first, second = results = [rank.result() for rank in ranks]
    assert torch.equal(first["move"], second["move"])
    return results


def assert_exact(results, alone):
    for result in results:
        assert (result["move"] - alone["move"]).abs().max() < 1e-3 * alone["move"].abs().max()
        assert result["global_step"] == alone["global_step"]
        assert len(result["syncs"]) == alone["global_step"]


@pytest.mark.parametrize(
    ("model", "batch", "accumulation", "shares"),
    [
        ("gpt", 4, 3, (7, 5)),
        ("gpt", 1, 8, (3, 5)),
        ("bert", 8, 1, (5, 3)),
        ("bert", 4, 3, (7, 5)),
        ("regressor", 4, 4, (9, 7)),
        pytest.param("gpt", 8, 1, (7, 1), marks=slow),
        pytest.param("bert", 1, 8, (6, 2), marks=slow),
        pytest.param("regressor", 2, 37, (50, 24), marks=slow),  # the last step is one sample
    ],
)
def test_exact_gives_one_process_s_weights_and_logs(
    pair, start, model, batch, accumulation, shares
):
    code = call(model, batch, accumulation, **exact(*shares))
    results, alone = results_of(pair(code)), start(code).result()
    assert_exact(results, alone)
    assert max(size for result in results for size in result["sizes"]) <= batch
    for result in results:
        for ours, theirs in zip(result["logs"], alone["logs"], strict=True):
            assert ours | {"epoch": 0} == pytest.approx(theirs | {"epoch": 0}, rel=1e-3)
        assert result["train_loss"] == pytest.approx(alone["train_loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("model", "batch", "accumulation"),
    [("gpt", 4, 2), *(pytest.param("bert", *cut, marks=slow) for cut in ((8, 1), (4, 2)))],
)
def test_exact_bears_shares_and_steps_with_no_label(pair, start, model, batch, accumulation):
    unlabelled = [*range(24, 32), *range(44, 48), *range(53, 56)]
    code = call(model, batch, accumulation, unlabelled=unlabelled, **exact(5, 3))
    assert_exact(results_of(pair(code)), start(code).result())


@slow
def test_exact_lets_ranks_cut_the_same_step_into_other_micro_batches(pair, start):
    small, large = (call("gpt", *cut, **exact(4, 8)) for cut in ((2, 6), (12, 1)))
    assert_exact(results_of(pair(small, large)), start(large).result())


@slow
def test_ranks_that_cannot_all_weigh_by_tokens_weigh_by_samples(pair, start):
    options = exact(4, 4) | {"size": 16, "num_train_epochs": 12}
    small, large = (call("bert", *cut, **options) for cut in ((4, 2), (8, 1)))
    assert [result["syncs"][-1] for result in results_of(pair(small, large))] == [4, 4]


@slow
def test_exact_waits_for_the_leader_s_evaluation(pair, start, tmp_path):
    code = call("gpt", 4, 2, gated=True, eval_strategy="steps", eval_steps=12, **exact(5, 3))
    ranks = pair(code)
    ranks[0].wait_for("evaluating")
    with pytest.raises(AssertionError, match="no ended"):  # as it would soon after its grace
        ranks[1].wait_for("ended", seconds=Deadlines().grace_s + 2)
    (tmp_path / "gate").touch()
    assert_exact(results_of(ranks), start(code).result())


@pytest.mark.parametrize(
    ("model", "options", "least"),
    [("regressor", {"min_batch": 4}, 4), pytest.param("normalising", {}, 2, marks=slow)],
)
def test_no_forward_pass_is_smaller_than_the_model_needs(pair, model, options, least):
    code = call(model, least, 6, size=18 * least, **exact(3 * least + 1, 3 * least - 1, **options))
    assert min(size for result in results_of(pair(code)) for size in result["sizes"]) == least


def test_a_training_step_that_cannot_be_weighed_is_refused(pair):
    for rank in pair(call("regressor", 4, 3, kind="OwnBackward", **exact(7, 5))):
        assert "training_step that does not call self.accelerator.backward" in rank.error()


@slow
@pytest.mark.parametrize("policy", ["exact", "auto"])
def test_each_sample_counts_once_through_a_kill_and_a_join(_daemons, start, tmp_path, policy):
    options = f"policy={policy!r}, plan=[('exact', [7, 5])], gradient_accumulation_steps=3"
    code = f"train(2405, rows=2, gate=True, {options})"
    killed, steady = (start(code, _daemons, rank) for rank in range(2))
    killed.wait_for("window", 4, workers=[0, 1])
    killed.signal(signal.SIGKILL)
    steady.wait_for_next("window", workers=[1])
    late = start(code, _daemons, 0)
    late.wait_for("window", workers=[0, 1])
    (tmp_path / "gate").touch()
    for result in (late.result(), steady.result()):
        assert counted_once(result["sums"]) == (list(range(2 * 2405)), [])
        assert result["global_step"] == 2 * 201
    _daemons.controller.wait_for("run ended", len(_daemons.controller.events("run formed")))


@pytest.mark.parametrize(
    ("flodl", "outer"), [({}, "automatic"), ({"outer": "nesterov"}, str(Nesterov()))]
)
def test_the_outer_step_is_automatic_unless_it_is_named(pair, flodl, outer):
    assert results_of(pair(call("regressor", 8, 1, flodl=flodl)))[0]["outer"] == outer


def test_auto_reaches_one_process_s_loss_through_every_strategy(pair, start):
    options = {"flodl": {"policy": "auto"}, "plan": every_strategy(12), "num_train_epochs": 8}
    code = call("gpt", 4, 3, size=251, **options)
    results, alone = results_of(pair(code)), start(code).result()
    rate_at = {log["step"]: log["learning_rate"] for log in alone["logs"]}
    for result in results:
        assert set(result["strategies"]) == {"exact", "divided", "whole", "alone"}
        assert result["global_step"] == alone["global_step"]
        assert result["loss"] < alone["loss"] + 0.01 * (alone["logs"][0]["loss"] - alone["loss"])
        rates = {x["step"]: x["learning_rate"] for x in result["logs"] if x["step"] in rate_at}
        assert rates == pytest.approx({step: rate_at[step] for step in rates})
        assert len(rates) > len(rate_at) / 2


@slow
def test_auto_counts_each_sample_once_through_every_strategy(pair):
    options = f"policy='auto', plan={every_strategy(12)}, gradient_accumulation_steps=3"
    for rank in pair(f"train(403, rows=4, {options})"):
        assert counted_once(rank.result()["sums"]) == (list(range(4 * 403)), [])


def test_a_rank_that_rests_does_not_train_on_when_the_others_stop(pair):
    options = {"flodl": {"policy": "auto"}, "plan": [("divided", [0, 8])], "num_train_epochs": 5}
    resting, training = results_of(pair(call("regressor", 8, 1, stop_at=25, **options)))
    assert len(resting["sizes"]) < len(training["sizes"]) == 25
    assert "alone" not in resting["strategies"]
    assert resting["global_step"] == training["global_step"]
