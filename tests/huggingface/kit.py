"""Trainers for the tests' ranks. Only they import this, which keeps pytest's own start quick."""

import contextlib
import importlib
import io
import os
import runpy
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.utils import data
from transformers import Trainer, TrainerCallback, TrainingArguments

from flodl_py.huggingface import FlodlCallback
from tests.huggingface import accelerated, monitored
from tests.huggingface.models import fit
from tests.training import kit
from tests.training.kit import say
from tests.training.plans import follow


def evaluate(code, result):
    error = None
    try:
        names = {"transformers": transformers, "data": data, "fit": fit}
        names |= {"accelerated": accelerated, "monitored": monitored, "sys": sys}
        torch.save(eval(code, globals() | names), result)
    except BaseException as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {raised}"
    say("ended", error=error)
    os._exit(0)  # tearing down these many modules takes a second


def adapted():
    """Not at the top, since few tests need TRL, which takes seconds to import."""
    return importlib.import_module("tests.huggingface.adapted")


class Counting(torch.nn.Module):
    """A `Tally` with a row for each sample of each epoch. Every batch reports a loss of 3."""

    def __init__(self, size, epochs):
        super().__init__()
        self.tally, self.size, self.epoch = kit.Tally(size * epochs), size, 0
        self.batches = []

    def forward(self, index, labels=None):
        if self.training:
            self.batches.append(index.tolist())
        loss = self.tally(index + self.epoch * self.size)
        return {"loss": (loss - loss.detach() + 3).float()}


class Watcher(TrainerCallback):
    def __init__(self, flodl, gate, stop_at):
        self.steps, self.events, self.logged = [], [], []
        self._flodl, self._gate, self._stop_at = flodl, gate, stop_at
        self._known = None

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        model.epoch = min(int(state.epoch), len(model.tally.sums) // model.size - 1)
        self.steps.append((state.global_step, optimizer.param_groups[0]["lr"]))
        if len(self.steps) == self._stop_at:
            control.should_training_stop = True

    def on_step_end(self, args, state, control, **_):
        if run := self._flodl._run:
            if len(self.steps) == 1:
                run.log = mock.Mock(side_effect=lambda **values: self.logged.append(values))
            ledger = run._driver.local.replicated.ledger
            if self._known not in (None, ledger.batches):
                say("window", workers=list(ledger.workers), leader=run.is_leader)
            self._known = ledger.batches
        if self._gate and not Path("gate").exists():
            time.sleep(0.02)  # so that the run outlasts what the test does to it

    def on_epoch_begin(self, args, state, control, **_):
        self.events.append("begin")

    def on_epoch_end(self, args, state, control, **_):
        self.events.append("end")

    def on_evaluate(self, args, state, control, **_):
        while self._gate and not Path("gate").exists():
            say("evaluating")
            time.sleep(0.1)


def counting(size=32, *, rows=1, kind=Trainer, callbacks=(), dataset=None, **arguments):
    defaults = {
        "output_dir": f"output-{os.environ.get('RANK')}",
        "use_cpu": True,
        "disable_tqdm": True,
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "per_device_train_batch_size": 4,
        "num_train_epochs": rows,
        "save_strategy": "no",
    }
    samples = [{"index": index, "labels": 0} for index in range(size)]
    trainer = kind(
        Counting(size, rows),
        TrainingArguments(**defaults | arguments),
        train_dataset=dataset or samples,
        eval_dataset=samples[:4],
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)  # its dicts would be read as JSON
    return trainer


def train(size, *, flodl=True, policy="cadence", gate=False, stop_at=None, plan=(), **arguments):
    follow(*plan)
    callback = FlodlCallback(policy=policy, outer="average")
    watcher = Watcher(callback, gate, stop_at)
    trainer = counting(size, callbacks=[watcher, callback][: 1 + flodl], **arguments)
    output = trainer.train()
    trainer.save_model(f"final-{os.environ.get('RANK')}")
    return {
        "sums": trainer.model.tally.sums.detach(),
        "batches": trainer.model.batches,
        "global_step": output.global_step,
        "train_loss": output.training_loss,
        "history": trainer.state.log_history,
        "steps": watcher.steps,
        "events": watcher.events,
        "logged": watcher.logged,
    }


def refusal(size=32, *, callbacks=(), resume=None, **arguments):
    try:
        counting(size, callbacks=[FlodlCallback(), *callbacks], **arguments).train(resume)
    except kit.flodl_py.ConfigError as error:
        return str(error)
    return "it trained"


class Overflowing(Trainer):
    """Its first steps are skipped, as they are while fp16 finds its scale."""

    def training_step(self, model, *arguments):
        if not model.batches:
            self.optimizer.step = self._step_unless_early
        return super().training_step(model, *arguments)

    def _step_unless_early(self):
        self.optimizer._is_overflow = len(self.model.batches) <= 3
        if not self.optimizer._is_overflow:
            self.optimizer.optimizer.step()


def sampled_by(make):
    return type("Sampled", (Trainer,), {"_get_train_sampler": lambda self, dataset: make(dataset)})


class Stream(data.IterableDataset):
    def __init__(self, size):
        self._size = size

    def __iter__(self):
        return ({"index": index} for index in range(self._size))


def sharded_stream(size):
    from datasets import Dataset

    return Dataset.from_dict({"index": range(size)}).to_iterable_dataset(num_shards=20)


def by_length(size):
    return [{"index": index, "input_ids": [0] * (1 + index * 7 % 50)} for index in range(size)]


def device_among(gpus):
    """What a machine with that many would choose."""
    cuda = {"is_available": lambda: True, "device_count": lambda: gpus, "set_device": mock.Mock()}
    with mock.patch.multiple(torch.cuda, **cuda):
        args = TrainingArguments("output")
    selected = [str(call.args[0]) for call in cuda["set_device"].call_args_list]
    devices = str(args.device), str(args.distributed_state.device)
    return devices, selected, args.n_gpu, args.world_size, os.environ.get("LOCAL_RANK")


def run_script(path):
    """Quietly, since its dicts and progress bars would garble what ranks say."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model = runpy.run_path(path)["trainer"].model
    return {"sums": torch.nn.utils.parameters_to_vector(model.parameters()).detach()}


def warm_up():
    """A first training imports more, which each fork would otherwise do again."""
    with tempfile.TemporaryDirectory() as folder:
        counting(output_dir=folder, save_strategy="epoch", eval_strategy="epoch").train()


def on_two_gpus(model, args, **options):
    args._n_gpu = 2
    return Trainer(model, args, **options)
