"""What `flodl export` chooses, and the manual's ways to load it."""

import copy
import re
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import flodl_py
from tests.checkpoints.kit import Script, assert_same, based, copy_of
from tests.harness.processes import ROOT, flodl
from tests.training.kit import fit, mlp, regression


@pytest.fixture
def manual(runs, tmp_path, monkeypatch):
    """Runs the commands and the code under a heading, and gives the code's variables."""
    monkeypatch.chdir(tmp_path)
    Path("state").symlink_to(runs.state)

    def follow(heading, **variables):
        section = (ROOT / "docs/checkpoints.md").read_text().split(f"### {heading}\n")[1]
        commands, code = re.findall(r"^```\w+\n(.*?)^```", section, re.S | re.M)[:2]
        for program, *arguments in map(shlex.split, commands.splitlines()):
            if program == "mkdir":
                Path(*arguments).mkdir()
            else:
                assert (program, flodl(*arguments, cwd=str(tmp_path)).returncode) == ("flodl", 0)
        exec(code, variables)
        return variables

    return follow


def test_an_export_has_the_keys_of_the_models_state_dict(runs):
    model = based()
    model[0], model[2] = checkpoint_wrapper(model[0]), checkpoint_wrapper(model[2])
    Script(model).train()
    assert_same(runs.export(), model)
    assert runs.export("--trainable").keys() == {"2.weight", "2.bias"}


def test_what_was_trained_includes_a_layer_that_was_frozen_again_and_every_tied_name(runs):
    model = mlp(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[3].weight = model[1].weight
    model[0].requires_grad_(False)
    Script(model).train(3, each_epoch=lambda epoch: model[1].requires_grad_(epoch == 0))
    trained = {key: value for key, value in copy_of(model).items() if not key.startswith("0.")}
    assert_same(runs.export("--trainable"), trained)


def test_an_export_has_the_tensors_that_the_model_ended_with_and_none_from_outside(runs):
    model, outside = based(), nn.Parameter(torch.ones(1))
    model.register_buffer("mask", torch.ones(3, dtype=torch.bool))
    script = Script(model, optimizer=lambda own: torch.optim.Adam([*own, outside]))

    def grow(epoch):
        if epoch == 1:
            model.append(nn.Linear(1, 1))
            script.optimizer.add_param_group({"params": model[3].parameters()})

    script.train(3, each_epoch=grow)
    assert_same(runs.export(), model)
    assert runs.export("--trainable").keys() == {"2.weight", "2.bias", "3.weight", "3.bias"}


def test_one_of_several_models_is_a_part(runs):
    models = {"generator": mlp(), "critic": mlp()}
    optimizers = [torch.optim.Adam(model.parameters()) for model in models.values()]
    run = flodl_py.join(models, optimizers)
    for _ in run.steps(3):
        for model, optimizer in zip(models.values(), optimizers, strict=True):
            fit(model, optimizer, regression(4).tensors)
    assert_same(runs.export(), nn.ModuleDict(models))
    assert_same(runs.export("--part", "critic"), models["critic"])


def test_a_moving_average_loads_as_the_manual_says(runs, manual):
    model = based()
    ema = AveragedModel(model)
    extra = {"ema": ema, "steps": 0}
    Script(model, extra_state=extra).train(3, each_epoch=lambda _: ema.update_parameters(model))
    assert_same(manual("A moving average", ema=AveragedModel(based(1)))["ema"], ema)
    assert runs.export("--part", "ema", "--trainable").keys() == {
        "module.2.weight",
        "module.2.bias",
    }


def test_a_part_is_found_by_its_path_or_the_choices_are_named(runs):
    one, two, shadow, model = mlp(), mlp(), copy_of(mlp()), based()
    extra = {"a": {"ema": one, "shadow": shadow}, "b": [{"ema": two}]}
    Script(model, extra_state=extra).train()
    for part, expected in [("a.ema", one), ("b.0.ema", two), ("shadow", shadow), ("2", model[2])]:
        assert_same(runs.export("--part", part), expected)
    assert "any of 'extra_state.a.ema', 'extra_state.b.0.ema'" in runs.refusal("--part", "ema")
    assert "'a.ema', 'a.shadow', 'b.0.ema', and its model has '0', '2'" in runs.refusal("--part=x")
    assert "trained no tensor of '0'" in runs.refusal("--part", "0", "--trainable")
    runs.next("second")
    Script(extra_state=one).train()
    assert_same(runs.export("--part", "extra_state"), one)


TOKENS = torch.arange(64).reshape(8, 8) % 16


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=32, n_layer=1, n_head=2))


def tuned_logits(model):
    before = logits(model)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    run = flodl_py.join(model.train(), optimizer, DataLoader(TOKENS, 4))
    for _ in run.epochs(2):
        for tokens in run.loader:
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
    assert not torch.allclose(logits(model), before, atol=1e-3)
    return logits(model)


def logits(model):
    return model.eval()(TOKENS).logits


def test_a_transformers_model_loads_as_the_manual_says(manual):
    expected = tuned_logits(trained := language_model())
    loaded = manual("A transformers model", config=trained.config)["model"]
    torch.testing.assert_close(logits(loaded), expected)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_a_peft_adapter_loads_as_the_manual_says(runs, manual):
    from peft import LoraConfig, PeftModel, get_peft_model

    base = language_model()
    config = LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_f"]
    )
    expected = tuned_logits(get_peft_model(copy.deepcopy(base), config))
    loaded = manual("A PEFT adapter", base=copy.deepcopy(base), lora_config=config)["model"]
    torch.testing.assert_close(logits(loaded), expected)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base, "adapter")), expected)
    assert Path("adapter.safetensors").stat().st_size < 3000
    misled = flodl("export", runs.state, Path("adapter_model.safetensors").absolute())
    assert "PeftModel.from_pretrained does not take" in misled.stdout
