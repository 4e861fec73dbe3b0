"""Early stopping, the best model and plateau schedulers. The third evaluation is the best."""

import signal

import pytest
import safetensors.torch
import torch

from tests.harness.processes import flodl
from tests.training.plans import every_strategy

slow = pytest.mark.slow
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}
ONE_RESTS = [("divided", [8, 0], True)]


def call(*arguments, **options):
    return f"monitored.fit(*{arguments}, **{options})"


def assert_steered(results, folder, *, best=3, last=6):
    assert {path.name for path in folder.glob("rank-*")} == {f"rank-{n + 1}" for n in range(last)}
    for result in results:
        assert torch.equal(result["weights"], torch.load(folder / f"rank-{best}"))
        assert result["best_metric"] == 0
        assert result["last_rate"] == pytest.approx(0.01 * 0.5 ** (last - best))
        assert result["global_step"] // 12 in (last - 1, last)
        for step, rate in result["rates"]:
            if 3 < step % 12 < 9:  # with whole batches, a rank's count is an estimate
                assert rate == pytest.approx(0.01 * 0.5 ** max(step // 12 - best, 0))


GREEDY = {"lr_scheduler_type": "greedy", "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5}}
COSINE = {"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {}}


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(BY_EPOCH | GREEDY, marks=slow),
        pytest.param(COSINE | {"save_steps": 24, "patience": 0, "max_steps": 60}, marks=slow),
        pytest.param({"load_best_model_at_end": False, "save_strategy": "no"}, marks=slow),
    ],
)
def test_exact_stops_where_one_process_does_with_its_weights(pair, start, options):
    code = call("exact", [("exact", [5, 3])], **options)
    results, alone = [rank.result() for rank in pair(code)], start(code).result()
    for result in results:
        torch.testing.assert_close(result["weights"], alone["weights"], rtol=1e-3, atol=1e-5)
        assert result["rates"] == alone["rates"]
        assert result["global_step"] == alone["global_step"] < 120


@pytest.mark.parametrize(
    ("policy", "plan", "options"),
    [
        ("cadence", (), {}),
        pytest.param("async", (), {}, marks=slow),
        pytest.param("cadence", (), BY_EPOCH, marks=slow),
        pytest.param("auto", every_strategy(8), {}, marks=slow),
        pytest.param("auto", ONE_RESTS, BY_EPOCH, marks=slow),
    ],
)
def test_all_ranks_stop_with_the_best_weights(pair, tmp_path, policy, plan, options):
    results = [rank.result() for rank in pair(call(policy, plan, **options))]
    assert_steered(results, tmp_path)
    (checkpoint,) = filter(None, {result["checkpoint"] for result in results})
    saved = safetensors.torch.load_file(tmp_path / checkpoint / "model.safetensors")
    assert torch.equal(saved["net.0.weight"].flatten(), results[0]["weights"][:32])


def test_an_evaluation_waits_for_its_step_though_the_ranks_overestimate_their_count(pair):
    results = [rank.result() for rank in pair(call(overestimates=True, max_steps=599))]
    committed = sorted(steps for result in results for steps in result["evaluated"])
    assert len(committed) == 6
    assert all(steps >= 12 * (number + 1) - 1 for number, steps in enumerate(committed))


@pytest.mark.parametrize("best", [pytest.param(3, marks=slow), 4])
def test_the_final_weights_may_be_the_best_on_a_rank_that_rests_too(pair, tmp_path, best):
    ranks = pair(call("auto", ONE_RESTS, best=best, patience=0, num_train_epochs=4))
    assert_steered([rank.result() for rank in ranks], tmp_path, best=best, last=4)


def test_a_rank_that_rested_carries_on_from_all_that_a_dead_one_evaluated(pair, tmp_path):
    killed, rested = pair(
        call("auto", ONE_RESTS, signal_at=(53, "SIGKILL")), call("auto", ONE_RESTS)
    )
    assert killed.wait() == -signal.SIGKILL
    assert_steered([rested.result()], tmp_path)


@slow
def test_a_resume_keeps_the_best_weights_and_the_export_holds_them(cluster, start, tmp_path):
    hosts = cluster([1], flags=["--state", tmp_path / "state"])
    assert start(call(signal_at=(53, "SIGTERM")), hosts).error() == "SystemExit: 0"
    hosts.controller.wait_for("run ended")
    result = start(call(output_dir="elsewhere"), hosts).result()
    assert_steered([result], tmp_path)
    assert flodl("export", tmp_path / "state", tmp_path / "model").returncode == 0
    exported = safetensors.torch.load_file(tmp_path / "model")["net.0.weight"]
    torch.testing.assert_close(exported.flatten(), result["weights"][:32], rtol=0, atol=1e-3)
