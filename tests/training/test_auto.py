"""`policy="auto"` and the automatic outer step, with real scripts on a cluster in virtual time."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flodl_py
from benchmarks.speedup.script import FIXED, Machine
from benchmarks.speedup.virtual import VirtualCluster
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.strategy import Strategy
from tests.training.kit import assert_identical, fit, mlp, regression

BATCH, STEPS = 16, 200


class Script:
    def __init__(self, steps=STEPS):
        torch.manual_seed(0)
        self.model = self.make_model()
        self.optimizer = self.make_optimizer()
        self.loader = DataLoader(regression(steps * BATCH), BATCH)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1.0, 0.0, steps)
        self.sizes, self.settings = [], []

    def make_model(self):
        return mlp(nn.Tanh(), nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 0.01)

    def train_on(self, batches, after_step=lambda script: None):
        for batch in batches:
            fit(self.model, self.optimizer, batch)
            self.settings.append(dict(self.optimizer.param_groups[0], params=None))
            self.scheduler.step()
            self.sizes.append(len(batch[0]))
            after_step(self)
        return self

    def loss(self):
        x, y, _ = regression(1000, seed=1).tensors
        return (self.model.eval()(x) - y).square().mean().item()


class Trial:
    def __init__(self, speeds, sync, *, fixed=FIXED, kind=Script, after_step=None, **options):
        self.scripts = [kind() for _ in speeds]
        values = sum(weight.numel() for weight in self.scripts[0].model.parameters())
        self.cluster = VirtualCluster(len(speeds), sync, values)
        self.machines = [Machine(self.cluster.spend, speed, fixed) for speed in speeds]
        self._options, self._after_step = {"policy": "auto"} | options, after_step
        for machine, script in zip(self.machines, self.scripts, strict=True):
            machine.pace(script.model, BATCH)
        self.time = self.cluster.run([lambda s=script: self._train(s) for script in self.scripts])
        assert_identical([script.model for script in self.scripts])
        assert sum(sum(script.sizes) for script in self.scripts) == STEPS * BATCH

    def _train(self, script):
        given = (script.model, script.optimizer, script.loader, script.scheduler)
        run = flodl_py.join(*given, **self._options)
        for _ in run.epochs(1):
            script.train_on(run.loader, lambda _: self._after_step and self._after_step(self))

    def logged(self, event):
        return [log.fields for log in self.cluster.logs if log.event == event]

    @property
    def choices(self):
        return [fields["strategy"] for fields in self.logged("strategy chosen")]


def alone(kind=Script, steps=STEPS):
    script = kind(round(steps))
    return script.train_on(script.loader)


def test_a_fast_link_gets_exact_steps_on_shares_by_speed():
    trial = Trial((1, 0.5, 0.5), 0.03)
    assert trial.choices == ["exact, on 3 ranks"]
    assert [script.sizes[-1] for script in trial.scripts] == [8, 4, 4]
    assert trial.scripts[0].loss() < alone(steps=1.25 * trial.time).loss()
    assert trial.time < STEPS / 1.5


def test_a_slower_link_gets_windows_that_overlap_their_rounds_and_the_script_sees_no_scaling():
    trial, one = Trial((1, 0.5, 0.5), 2), alone()
    ((choice, why),) = ((each["strategy"], each["why"]) for each in trial.logged("strategy chosen"))
    assert choice.startswith("divided batches on 3 ranks, in overlapped windows")
    assert why.startswith("a step takes 100 ms on the fastest rank")
    assert all(script.settings == one.settings for script in trial.scripts)
    assert trial.scripts[0].loss() < alone(steps=1.25 * trial.time).loss()
    assert trial.time < STEPS / 1.5


def test_a_machine_that_would_slow_the_run_rests():
    trial = Trial((0.05, 1), 0.1)
    assert trial.choices == ["rank 1 alone"]
    assert len(trial.scripts[0].sizes) <= 3
    assert trial.time < STEPS + 20


def test_a_step_that_takes_as_long_on_less_is_not_divided():
    trial = Trial((1, 1, 1), 0.1, fixed=1)
    assert trial.choices[-1].startswith(("whole batches", "rank 0 alone"))
    assert trial.scripts[0].sizes[-1] == BATCH


def test_it_chooses_again_when_a_machine_slows_down():
    def slow_down(trial):
        if len(trial.scripts[1].sizes) == 40:
            trial.machines[1].speed = 0.02

    trial = Trial((1, 1), 0.03, after_step=slow_down)
    assert trial.choices == ["exact, on 2 ranks", "rank 0 alone"]
    assert len(trial.scripts[1].sizes) < 70


class QuickToConverge(Script):
    """Each rank reaches the optimum within a window, so all of them agree on the way there."""

    def make_model(self):
        return nn.Linear(4, 1)

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.2)


def test_the_outer_step_does_not_overshoot_where_the_ranks_agree():
    sizes = []

    def watch(trial):
        sizes.append(trial.scripts[0].model.weight.abs().max().item())

    plan = Strategy("divided", dict.fromkeys(range(4), 4), 20, "f32")
    with mock.patch.object(Planner, "_choice", lambda *_: plan):
        trial = Trial((1,) * 4, 0.03, kind=QuickToConverge, after_step=watch)
    assert max(sizes) < 1
    assert trial.scripts[0].loss() == pytest.approx(alone(QuickToConverge).loss(), rel=0.02)
