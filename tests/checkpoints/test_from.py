"""`--from`: what a new run takes from another's checkpoint, and what from its script."""

import copy
import shutil
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import StepLR

import flodl_py
from tests.checkpoints.kit import Script, assert_same, copy_of
from tests.harness.cluster import each
from tests.harness.processes import ROOT, flodl
from tests.release.learners import Learner
from tests.release.processes import SAMPLES
from tests.training.kit import mlp

LACKS = "the other run lacks some tensors, which keep this script's values"
NO_OPTIMIZER = "the optimizer starts without the other run's state"


def moments(script):
    return {name: script.optimizer.state[p] for name, p in script.model.named_parameters()}


@pytest.mark.parametrize("stop_at", [None, 1], ids=["finished", "unfinished"])
def test_the_state_is_the_old_runs_and_the_settings_are_the_scripts(runs, stop_at):
    torch.manual_seed(0)
    first = Script(scheduler=partial(StepLR, step_size=1, gamma=0.9)).train(stop_at=stop_at)
    stored = {path: path.read_bytes() for path in runs.folder().glob("*/*")}
    runs.next("second", origin="first")
    torch.manual_seed(0)
    faster, halving = partial(Adam, lr=0.5), partial(StepLR, step_size=4, gamma=0.5)
    second = Script(optimizer=faster, scheduler=halving).join()
    assert_same(second.model, first.model)
    assert_same(moments(second), moments(first))
    second.train()
    assert (second.epochs, second.rates) == ([0, 1], [0.5] * 4 + [0.25] * 4)
    assert sorted(second.seen[:32]) == list(range(32))
    assert second.seen[:32] != first.seen[:32]
    assert runs.warnings() == {}
    assert_same(runs.export(), second.model)
    assert {path: path.read_bytes() for path in runs.folder().glob("*/*")} == stored


def test_the_same_command_resumes_the_new_run_and_another_origin_is_refused(runs):
    Script().train()
    runs.next("second", origin="first")
    begun = Script(size=48).train(3, stop_at=1)
    shutil.rmtree(runs.folder("first"))
    runs.next("second", origin="other")
    with pytest.raises(flodl_py.ConfigError, match=r"already started from 'first'.*'other'"):
        Script(size=48).join()
    runs.next("second", origin="first")
    resumed = Script(size=48).join()
    assert_same(resumed.model, begun.model)
    assert resumed.train(3).epochs == [1, 2]
    assert runs.warnings() == {}
    runs.next("second", origin="first")
    with pytest.raises(flodl_py.ConfigError, match=r"has finished.*--from second --run NEW"):
        Script(size=48).join()
    runs.next("third", origin="first")
    with pytest.raises(
        flodl_py.ConfigError, match=r"no checkpoint of a run 'first'.*holds 'second'"
    ):
        Script().join()


def test_a_seeded_loop_of_steps_counts_from_0_and_draws_other_batches(runs):
    def script():
        torch.manual_seed(0)
        return Script(scheduler=partial(StepLR, step_size=1, gamma=0.9))

    first = script().count(6)
    runs.next("second", origin="first")
    second = script().count(4)
    assert second.rates == first.rates[:4]
    assert moments(second)["0.weight"]["step"] == 10
    assert runs.warnings() == {}
    assert not [batch for batch in second.seen if batch in first.seen]


def test_a_model_that_grew_is_taken_in_its_last_form_and_under_any_wrapper(runs):
    first = Script()
    first.train(each_epoch=lambda epoch: epoch and first.model.append(nn.Linear(1, 1)))
    runs.next("second", origin="first")
    grown = mlp().append(nn.Linear(1, 1))
    grown[0] = checkpoint_wrapper(grown[0])
    second = Script(grown).join()
    assert_same(grown, first.model)
    second.train()
    assert runs.warnings().keys() == {NO_OPTIMIZER}
    runs.next("third", origin="first")
    Script().train()
    unused = runs.warnings()["this model lacks some of the other run's tensors"]
    assert unused["first"] == ["3.weight", "3.bias"]


def test_tensors_in_extra_state_go_on_and_counters_start_anew(runs):
    def extra(lr):
        own = SGD([torch.zeros(1)], lr=torch.tensor(lr))
        return {"ema": mlp(), "noise": torch.randn(2), "steps": 0, "own": own}

    old, new = extra(1.0) | {"steps": 7}, extra(2.0)
    Script(extra_state=old).train()
    runs.next("second", origin="first")
    Script(extra_state=new).train()
    assert_same(new["ema"], old["ema"])
    assert torch.equal(new["noise"], old["noise"])
    assert (new["steps"], new["own"].param_groups[0]["lr"]) == (0, 2.0)


@pytest.mark.parametrize(
    ("optimizer", "why"), [(SGD, "it is SGD"), (partial(Adam, amsgrad=True), "no amsgrad")]
)
def test_an_optimizer_that_cannot_use_the_state_starts_without_it(runs, optimizer, why):
    first = Script().train()
    runs.next("second", origin="first")
    second = Script(optimizer=optimizer).join()
    assert_same(second.model, first.model)
    assert not second.optimizer.state
    second.train()
    assert why in runs.warnings()[NO_OPTIMIZER]["why"]


def test_a_model_may_gain_a_tensor_or_change_its_dtype_but_not_a_shape(runs):
    first = Script().train()
    runs.next("second", origin="first")
    grown = mlp().bfloat16()
    grown.head = nn.Parameter(head := torch.ones(2).bfloat16())
    second = Script(grown).join()
    narrowed = copy_of(copy.deepcopy(first.model).bfloat16())
    assert_same(grown, narrowed | {"head": head})
    second.train()
    assert runs.warnings() == {LACKS: {"count": 1, "first": ["head"]}}
    for model, words in [
        (nn.Sequential(nn.Linear(4, 9)), r"'0.weight' is \[9, 4\].*\[8, 4\]"),
        (nn.Linear(4, 1), "None of this model's tensors"),
    ]:
        runs.next("third", origin="first")
        with pytest.raises(flodl_py.SchemaMismatchError, match=words):
            Script(model).join()


def test_the_script_says_what_is_frozen_and_an_export_holds_what_either_run_trained(runs):
    def frozen(*names):
        model = mlp()
        for name in names:
            model.get_parameter(name).requires_grad_(False)
        return model

    first = Script(frozen("0.weight", "0.bias")).train()
    runs.next("second", origin="first")
    second = Script(frozen("0.weight", "2.weight")).train()
    same = {key for key, x in copy_of(second.model).items() if x.equal(copy_of(first.model)[key])}
    assert same == {"0.weight", "2.weight"}
    assert runs.export("--trainable").keys() == {"0.bias", "2.weight", "2.bias"}


@pytest.mark.parametrize("policy", ["cadence", "exact"])
def test_every_rank_gets_the_state_of_a_run_of_version_1(host, tmp_path, monkeypatch, policy):
    shutil.copytree(SAMPLES / "checkpoint_version_1", tmp_path / "runs/default/checkpoint-000001")
    host(2, flags=["--state", tmp_path])
    monkeypatch.setenv("FLODL_RUN", "next")
    monkeypatch.setenv("FLODL_FROM", "default")
    models = [Learner(seed).model.float() for seed in (1, 2)]
    ranks = [Script(model, optimizer=torch.optim.AdamW, policy=policy) for model in models]
    one, other = each(ranks, Script.join)
    assert_same(one.model, other.model)
    for rank in ranks:
        assert moments(rank)["0.weight"]["step"] == 30
    each(ranks, Script.train)
    assert sorted(one.seen + other.seen) == sorted(2 * list(range(32)))


def test_flodl_run_hands_the_origin_to_its_ranks_or_says_what_is_wrong(tmp_path):
    state, script = tmp_path / "state", tmp_path / "train.py"
    shutil.copytree(SAMPLES / "checkpoint_version_1", state / "runs/default/checkpoint-000001")
    script.write_text("import os; print(os.environ['FLODL_FROM'], os.environ['FLODL_RUN'])")
    done = flodl("run", "-n", 1, "--state", state, "--from", "default", "--run", "new", script)
    assert (done.returncode, done.stdout) == (0, "[rank 0] default new\n")
    for flags, words in [
        (["--state", state, "--from", "default"], "cannot start from itself"),
        (["--from", "old"], "give --state"),
        (["--state", state, "--from", "old", "--run", "new"], "holds 'default'"),
        (["--state", state, "--from", "../default", "--run", "new"], "Check --from"),
    ]:
        refused = flodl("run", *flags, script)
        assert refused.returncode == 2
        assert words in refused.stderr


@pytest.mark.slow
def test_a_finished_run_is_extended_by_the_command_that_its_refusal_gives(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from tests.checkpoints.kit import *\n"
        "rank = Script().join()\n"
        "print('began', rank.model[0].bias.tolist())\n"
        "print('ended', rank.train().model[0].bias.tolist())\n"
    )

    def run(*flags):
        flags = "-n", 2, "--state", tmp_path / "state", *flags, script
        return flodl("run", *flags, env={"PYTHONPATH": str(ROOT)})

    def biases(result, word):
        return [line.split(word)[1] for line in result.stdout.splitlines() if word in line]

    first = run()
    second = run(*run().stderr.split("`")[3].split())
    assert (first.returncode, second.returncode) == (0, 0)
    assert biases(first, "ended") == biases(second, "began") != biases(second, "ended")
