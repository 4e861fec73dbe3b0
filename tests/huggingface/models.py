"""Small models whose losses are each a different kind of mean, and a Trainer for them."""

import os
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from transformers import BertForTokenClassification, GPT2LMHeadModel, Trainer

from flodl_py._localsgd.gradient_sync import GradientSync
from flodl_py.huggingface import FlodlCallback
from tests.harness.processes import wait_until
from tests.training.kit import mlp, regression, say
from tests.training.plans import follow, strategy_of


def sequences(size):
    """Of 2 to 12 tokens that count upward."""
    samples = []
    for index in range(size):
        tokens = (torch.arange(2 + index * 7 % 11) + index * 5) % 16
        samples.append({"input_ids": tokens, "labels": tokens})
    return samples


def padded(samples):
    tokens = [sample["input_ids"] for sample in samples]
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), batch_first=True),
        "labels": pad_sequence([sample["labels"] for sample in samples], True, -100),
    }


def gpt(size):
    """It divides by `num_items_in_batch`."""
    still = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=12, n_embd=16, n_layer=1, n_head=2, **still
    )
    return GPT2LMHeadModel(config), sequences(size), padded


def bert(size):
    """It takes `num_items_in_batch`, and gives the mean over its own tokens all the same."""
    config = transformers.BertConfig(
        vocab_size=16,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        num_labels=16,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return BertForTokenClassification(config), sequences(size), padded


class Regressor(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.net = mlp(*middle)

    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).square().mean()}


def regressor(size, *middle):
    """A mean over samples, which the Trainer divides by the number of micro-batches."""
    return Regressor(*middle), [{"x": x, "labels": y} for x, y, _ in regression(size)], None


def normalising(size):
    return regressor(size, nn.BatchNorm1d(8))


class OwnBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch):
        (loss := self.compute_loss(model, inputs)).backward()
        return loss.detach()


class Witness(transformers.TrainerCallback):
    def __init__(self, flodl, stop_at, gated):
        self.strategies, self.sizes, self.syncs, self.outer = [], [], [], None
        self._flodl, self._stop_at, self._gated = flodl, stop_at, gated

    def on_train_begin(self, args, state, control, model, **_):
        finish = GradientSync.finish

        def counted(sync, *arguments, **options):
            self.syncs.append(sync._weight)
            return finish(sync, *arguments, **options)

        def note_size(module, _, inputs):
            if module.training:
                self.sizes.append(len(next(iter(inputs.values()))))

        GradientSync.finish = counted
        model.register_forward_pre_hook(note_size, with_kwargs=True)

    def on_step_end(self, args, state, control, **_):
        if run := self._flodl._run:
            self.strategies.append(strategy_of(run))
            self.outer = str(run._driver.local.options.outer)
        control.should_training_stop |= state.global_step == self._stop_at

    def on_evaluate(self, args, state, control, **_):
        if self._gated:
            say("evaluating")
            wait_until(Path("gate").exists, "the test lets this evaluation end")


def fit(
    model,
    size=75,
    *,
    flodl=None,
    plan=(),
    stop_at=None,
    gated=False,
    kind="Trainer",
    unlabelled=(),
    **arguments,
):
    follow(*plan)
    torch.manual_seed(0)
    model, samples, collate = globals()[model](size)
    for index in unlabelled:
        samples[index]["labels"] = torch.full_like(samples[index]["labels"], -100)
    start = parameters_to_vector(model.parameters()).detach()
    defaults = {
        "output_dir": f"output-{os.environ.get('RANK')}",
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 3,
        "learning_rate": 0.01,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 3,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-4,  # or a gradient that is only rounding would move its weight in full
        "max_grad_norm": 0.5,
        "logging_steps": 4,
    }
    callback = FlodlCallback(**flodl or {})
    witness = Witness(callback, stop_at, gated)
    trainer = globals()[kind](
        model,
        transformers.TrainingArguments(**defaults | arguments),
        collate,
        samples,
        samples[:16],
        callbacks=[callback, witness],
    )
    trainer.remove_callback(transformers.PrinterCallback)  # its dicts would be read as JSON
    output = trainer.train()
    with torch.no_grad():
        loss = model.eval()(**trainer.data_collator(samples))["loss"]
    return {
        "move": parameters_to_vector(model.parameters()).detach() - start,
        "loss": float(loss),
        "global_step": output.global_step,
        "train_loss": output.training_loss,
        "logs": [each for each in trainer.state.log_history if "loss" in each],
        "strategies": witness.strategies,
        "sizes": witness.sizes,
        "outer": witness.outer,
        "syncs": witness.syncs,
    }
