"""The scripts that wrote the sample checkpoints."""

import contextlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import flodl_py

STOP = 30


def regression():
    x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sum(1, keepdim=True).sin(), torch.arange(96))


class Learner:
    """Has one of everything that a checkpoint holds, and trains the same way each time."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        middle = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)
        self.model = nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))
        self.model[3].weight = self.model[1].weight
        self.model[0].bias.requires_grad_(False)
        self.model.narrow = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 48)
        self.loader = DataLoader(regression(), 8, shuffle=True)
        self.outer = flodl_py.Nesterov(1.0, 0.5)
        self.extra = {"steps": 0, "best": (float("inf"), None)}
        self.seen = []

    def train(self, stop_after=None, after_step=lambda run: None):
        model = self.model
        options = {"policy": "sync", "outer": self.outer, "extra_state": self.extra}
        run = flodl_py.join(model, self.optimizer, self.loader, self.scheduler, **options)
        with contextlib.closing(run.epochs(4)) as epochs:
            for _ in epochs:
                for batch in run.loader:
                    if self.extra["steps"] == stop_after:
                        return self
                    self.optimizer.zero_grad()
                    ((model(batch[0]) - batch[1]).square().mean() + model.narrow.sum()).backward()
                    self.optimizer.step()
                    self.scheduler.step()
                    self.extra["steps"] += 1
                    self.seen.append(batch[2].tolist())
                    after_step(run)
        return self


class WeightedLearner(Learner):
    """Adds a weighted sampler, and a tensor and an object with a `state_dict` in `extra_state`."""

    def __init__(self, seed=0):
        super().__init__(seed)
        sampler = WeightedRandomSampler(range(1, 97), 96)
        self.loader = DataLoader(regression(), 8, sampler=sampler)
        self.outer = flodl_py.SlowMo(1.0, 0.5)
        self.extra |= {"noise": torch.randn(2), "head": nn.Linear(1, 1)}
