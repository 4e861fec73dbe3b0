"""A Trainer that evaluations steer, by a score whose course is known."""

import os
import signal
from pathlib import Path

import torch
import transformers
from torch.nn.utils import parameters_to_vector

from flodl_py._localsgd.machine import TrainingMachine
from flodl_py.huggingface import FlodlCallback
from tests.huggingface.models import regressor
from tests.training.plans import follow

INTERVAL = 12  # steps between evaluations, and in an epoch


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach()


class Scored(transformers.Trainer):
    """Each evaluation leaves the weights that it saw in a file, and fails if it is made twice."""

    best = 3

    def evaluation_loop(self, *arguments, **options):
        output = super().evaluation_loop(*arguments, **options)
        number = self.state.global_step // INTERVAL
        with Path(f"{'rank' if 'RANK' in os.environ else 'alone'}-{number}").open("xb") as file:
            torch.save(weights_of(self.model), file)
        output.metrics["eval_score"] = abs(number - self.best)
        return output


class Witness(transformers.TrainerCallback):
    def __init__(self, flodl, signal_at):
        self.rates, self.evaluated, self._signal_at = [], [], signal_at
        self._flodl = flodl

    def on_evaluate(self, args, state, control, **_):
        if run := self._flodl._run:
            self.evaluated.append(run._driver.local.replicated.ledger.batches)

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.rates.append((state.global_step, optimizer.param_groups[0]["lr"]))
        if self._signal_at and state.global_step >= self._signal_at[0]:
            os.kill(os.getpid(), signal.Signals[self._signal_at[1]])
            self._signal_at = None


def fit(
    policy="cadence",
    plan=(),
    *,
    best=3,
    patience=3,
    signal_at=None,
    overestimates=False,
    **arguments,
):
    follow(*plan)
    if overestimates:
        TrainingMachine.samples_ahead = property(lambda machine: 6 * machine.local.counter.samples)
    torch.manual_seed(0)
    model, samples, _ = regressor(8 * INTERVAL)
    defaults = {
        "output_dir": f"output-{os.environ.get('RANK')}",  # as on machines that share no disk
        "use_cpu": True,
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 10,
        "learning_rate": 0.01,
        "eval_strategy": "steps",
        "eval_steps": INTERVAL,
        "save_steps": INTERVAL,
        "save_total_limit": 1,
        "load_best_model_at_end": True,
        "metric_for_best_model": "score",
        "greater_is_better": False,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5},
    }
    witness = Witness(flodl := FlodlCallback(policy=policy), signal_at)
    callbacks = [flodl, witness]
    trainer = Scored(
        model,
        transformers.TrainingArguments(**defaults | arguments),
        train_dataset=samples,
        eval_dataset=samples[:16],
        callbacks=callbacks + [transformers.EarlyStoppingCallback(patience)] * bool(patience),
    )
    trainer.best = best
    trainer.remove_callback(transformers.PrinterCallback)  # its dicts would be read as JSON
    return {
        "global_step": trainer.train().global_step,
        "weights": weights_of(model),
        "rates": witness.rates,
        "evaluated": witness.evaluated,
        "last_rate": trainer.optimizer.param_groups[0]["lr"],
        "best_metric": trainer.state.best_metric,
        "checkpoint": trainer.state.best_model_checkpoint,
    }
