"""Trainers in real processes, with the variables that `flodl run` sets."""

import signal
import statistics
from collections import Counter

import pytest
import safetensors.torch
import torch

from tests.training.kit import counted_once

BY_LENGTH = "dataset=by_length(103), train_sampling_strategy='group_by_length'"


def results_of(ranks):
    first, *others = results = [rank.result() for rank in ranks]
    assert all(torch.equal(other["sums"], first["sums"]) for other in others)
    return results


def samples_of(*results):
    return [index for result in results for batch in result["batches"] for index in batch]


def test_each_sample_counts_once_through_a_kill_a_join_a_drain_and_a_resume(
    cluster, start, tmp_path
):
    size, hosts = 4205, cluster([2], flags=["--state", tmp_path / "state"])
    code = f"train({size}, rows=2, gate=True, gradient_accumulation_steps=3, save_strategy='epoch')"
    killed, drained = (start(code, hosts, rank) for rank in range(2))
    killed.wait_for("window", workers=[0, 1])
    killed.signal(signal.SIGKILL)
    assert drained.wait_for_next("window", workers=[1])["leader"]
    late = start(code, hosts, 0)
    assert not late.wait_for("window", workers=[0, 1])["leader"]
    for rank in (drained, late):
        rank.signal(signal.SIGTERM)
        assert rank.error() == "SystemExit: 0"
    hosts.controller.wait_for("run ended")

    (tmp_path / "gate").touch()
    results = results_of([start(code, hosts, rank) for rank in range(2)])
    assert counted_once(results[0]["sums"]) == (list(range(2 * size)), [])
    steps = 2 * -(-size // 12)
    assert [result["global_step"] for result in results] == [steps, steps]
    first_step, rate = min(result["steps"][0] for result in results)
    assert first_step > 0
    assert rate == pytest.approx(1 - first_step / steps)


def test_the_rate_and_the_logs_follow_the_steps_of_all_ranks(pair, start):
    options = "rows=2, gradient_accumulation_steps=2, warmup_steps=10, logging_steps=7"
    code = f"train(203, policy='sync', {options})"
    alone = start(f"train(203, flodl=False, {options})").result()
    results = results_of(pair(code))
    assert Counter(samples_of(*results)) == Counter(samples_of(alone))
    rates = dict(alone["steps"])
    for result in results:
        steps = [step for step, _ in result["steps"]]
        assert steps == sorted(steps)
        assert len(steps) < 0.7 * len(rates) < len(rates) - 5 < steps[-1]
        assert dict(result["steps"]) == pytest.approx({step: rates[step] for step in steps})
        assert result["global_step"] == alone["global_step"]
        assert result["events"] == alone["events"]
        assert result["train_loss"] == pytest.approx(3)
        assert [values["loss"] for values in result["logged"]] == pytest.approx([3] * (52 // 7))
        assert set(result["logged"][0]) == {"loss", "grad_norm", "learning_rate"}


def test_steps_that_fp16_skips_leave_the_rate_on_course(pair):
    for result in results_of(pair("train(160, policy='sync', kind=Overflowing)")):
        assert result["global_step"] == 40
        steps, rates = zip(*result["steps"], strict=True)
        assert rates == pytest.approx([1 - step / 40 for step in steps], abs=0.05)
        assert len(set(steps[:4])) == 4


def test_ranks_may_differ_in_batch_size_and_accumulation(pair):
    one = "train(501, policy='async', gradient_accumulation_steps=3, dataloader_num_workers=1)"
    results = results_of(pair(one, "train(501, policy='async', per_device_train_batch_size=7)"))
    assert counted_once(results[0]["sums"]) == (list(range(501)), [])
    assert [max(map(len, result["batches"])) for result in results] == [4, 7]


@pytest.mark.parametrize(
    ("options", "steps", "passes"),
    [
        ("max_steps=9", 9, {1: 72}),
        ("max_steps=30, train_sampling_strategy='sequential'", 30, {2: 69, 3: 34}),
        ("num_train_epochs=1.5", 20, {1: 46, 2: 57}),
        ("dataloader_drop_last=True", 13, {1: 100}),
        pytest.param(f"max_steps=20, {BY_LENGTH}", 20, {1: 46, 2: 57}, marks=pytest.mark.slow),
    ],
)
def test_a_training_that_stops_within_a_pass_has_its_steps_in_all(pair, options, steps, passes):
    results = results_of(pair(f"train(103, gradient_accumulation_steps=2, {options})"))
    assert Counter(Counter(samples_of(*results)).values()) == passes
    assert [result["global_step"] for result in results] == [steps, steps]


def test_samples_are_grouped_by_length_and_count_once_in_each_epoch(pair):
    results = results_of(pair(f"train(103, rows=2, {BY_LENGTH})"))
    assert counted_once(results[0]["sums"]) == (list(range(206)), [])
    lengths = [[index * 7 % 50 for index in batch] for x in results for batch in x["batches"]]
    assert statistics.mean(max(each) - min(each) for each in lengths) < 12  # 30 at random


@pytest.mark.parametrize(
    "stream", ["Stream(20000)", pytest.param("sharded_stream(20000)", marks=pytest.mark.slow)]
)
def test_a_stream_is_shared_out_for_the_steps_of_all_ranks(pair, stream):
    options = f"dataset={stream}, max_steps=120, gradient_accumulation_steps=3"
    results = results_of(pair(f"train(20000, {options})"))
    once, more = counted_once(results[0]["sums"])
    assert (len(once), more) == (120 * 12, [])
    assert [result["global_step"] for result in results] == [120, 120]
    rates = [rate for result in results for _, rate in result["steps"]]
    assert max(rates) == 1
    assert 0 < min(rates) < 0.1


def test_the_leader_alone_evaluates_and_saves_and_is_not_waited_for(pair, tmp_path):
    options = "eval_strategy='steps', eval_steps=30, save_strategy='steps', save_steps=300"
    leader, other = pair(f"train(1600, gate=True, {options})")
    leader.wait_for("evaluating")
    other.wait_for("window", workers=[1])
    (tmp_path / "gate").touch()
    results = results_of([leader, other])
    assert counted_once(results[0]["sums"]) == (list(range(1600)), [])
    evaluated = [[x["step"] for x in result["history"] if "eval_loss" in x] for result in results]
    assert (evaluated[0][-1], evaluated[1]) == (400, [])
    assert {"eval_loss": 3} in results[0]["logged"]
    for folder in ("output-0/checkpoint-400", "final-0"):
        saved = safetensors.torch.load_file(tmp_path / folder / "model.safetensors")
        assert torch.equal(saved["tally.sums"], results[0]["sums"])
    assert not [*tmp_path.glob("output-1/*"), *tmp_path.glob("final-1")]


def test_a_rank_that_a_callback_stops_finishes_its_step_and_ends_with_the_others(pair):
    options = "rows=2, gradient_accumulation_steps=3"
    results = results_of(pair(f"train(200, stop_at=2, {options})", f"train(200, {options})"))
    assert len(results[0]["batches"]) == 6
    assert counted_once(results[0]["sums"]) == (list(range(400)), [])


def test_the_example_in_the_manual_runs_on_two_ranks(pair, script):
    results_of(pair(f"run_script({str(script)!r})"))
    assert (script.parent / "output" / "model.safetensors").exists()


def test_alone_it_changes_nothing(start):
    options = "rows=2, gradient_accumulation_steps=3, policy='sync'"
    plain, ours = (start(f"train(50, flodl={on}, {options})").result() for on in (False, True))
    assert len(samples_of(ours)) == 100
    assert (ours["batches"], ours["steps"]) == (plain["batches"], plain["steps"])


def test_a_rank_takes_the_gpu_of_its_local_rank_and_no_other(_daemons, start):
    chosen = start("device_among(4)", _daemons, LOCAL_RANK="6").result()
    assert chosen == (("cuda:2", "cuda:2"), ["cuda:2"], 1, 1, "6")
    assert start("device_among(4)").result()[2] == 4


def test_a_launchers_only_process_is_a_rank_if_it_is_given_a_controller(_daemons, start):
    given = {"FLODL_CONTROLLER": _daemons.address}
    step = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "1", "SLURM_LOCALID": "0"}
    assert start("device_among(4)", **step, **given).result()[2] == 1
    assert start("device_among(4)", **given).result()[2] == 4  # with no launcher it trains alone


REFUSED = {
    "deepspeed": "deepspeed={'zero_optimization': {}}",
    "fsdp": "fsdp=True",
    "auto_find_batch_size": "auto_find_batch_size=True",
    "enable_jit_checkpoint": "enable_jit_checkpoint=True",
    "save_on_each_node": "save_on_each_node=True",
    "schedule_free_adamw": "optim='schedule_free_adamw'",
    "batch_rebalance": "train_sampling_strategy='batch_rebalance'",
    "its generations": "kind=type('Online', (Trainer,), {'num_generations': 2})",
    "DistributedSampler": "kind=sampled_by(lambda all: data.DistributedSampler(all, 2, 0))",
    "resume_from_checkpoint": "resume='output-None/checkpoint-8'",
}


def test_what_ranks_cannot_honour_is_refused_by_name(_daemons, start):
    start("train(32, save_strategy='epoch')").result()
    calls = ", ".join(f"refusal({options})" for options in REFUSED.values())
    for name, message in zip(REFUSED, start(f"[{calls}]", _daemons).result(), strict=True):
        assert name in message


def test_a_rank_names_an_untested_release_once_and_trains(pair):
    untested = "(vars(sys.modules['transformers']).update(__version__='5.99.0'), train(32))[1]"
    results_of(ranks := pair(untested, "train(32)"))
    named = [[x["installed"] for x in rank.records if "framework" in x] for rank in ranks]
    assert named == [["5.99.0"], []]


def test_several_processes_with_no_relay_are_refused(start):
    assert "WORLD_SIZE is 2" in start("refusal()", WORLD_SIZE="2").result()


def test_a_rank_whose_trainer_lacks_the_callback_is_refused(_daemons, start):
    error = start("train(32, flodl=False)", _daemons).error()
    assert error.startswith("ConfigError: This Trainer has no FlodlCallback")


def test_arguments_that_were_built_to_use_every_gpu_are_refused(_daemons, start):
    message = start("refusal(kind=on_two_gpus)", _daemons).result()
    assert "Import flodl_py.huggingface before building TrainingArguments" in message
