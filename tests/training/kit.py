"""Models, data and loops that the training tests share, in threads and in processes."""

import itertools
import json
import random
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import flodl_py


def regression(size=96, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 4, generator=generator)
    return TensorDataset(x, x.sum(1, keepdim=True).sin(), torch.arange(size))


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))


def fit(model, optimizer, batch):
    x, y, _ = batch
    loss = (model(x.to(next(model.parameters()).dtype)) - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def assert_identical(models):
    first, *others = (model.state_dict() for model in models)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


class Tally(nn.Module):
    """Weights from which one can read how often each sample was counted.

    Each time a sample is trained on, a number t is drawn, and its three weights grow by 1, t and
    t squared. Averaging scales all three alike, so a x c equals b x b only if one t went in.
    """

    def __init__(self, size):
        super().__init__()
        self.sums = nn.Parameter(torch.zeros(size, 3, dtype=torch.float64))
        # Never the same twice, and of one size on all ranks, or some would seem wrong.
        self._draws = itertools.count(random.SystemRandom().uniform(1000, 1400), 1.0)

    def forward(self, indices):
        t = next(self._draws)
        return -(self.sums[indices] * torch.tensor([1, t, t * t], dtype=torch.float64)).sum()


def counted_once(sums):
    """The samples that were, and those that were counted more often."""
    a, b, c = torch.as_tensor(sums, dtype=torch.float64).unbind(1)
    single = (a * c - b * b).abs() <= 1e-12 * b * b
    return tuple(torch.nonzero((a > 0) & mask).flatten().tolist() for mask in (single, ~single))


class Tallying:
    """A rank that trains a `Tally`, with a row for each sample of each epoch."""

    def __init__(self, size, epochs=1, *, batch=4, pause_s=0.0, loader=None, **options):
        self.size, self.epochs, self.pause_s, self.options = size, epochs, pause_s, options
        self.model = Tally(size * epochs)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)
        self.loader = DataLoader(range(size), batch, **{"shuffle": True} | (loader or {}))
        self.batches = []
        self.run = None

    def train(self, after_batch=lambda rank: None):
        options = {"outer": "average"} | self.options
        self.run = flodl_py.join(self.model, self.optimizer, self.loader, **options)
        for epoch in self.run.epochs(self.epochs):
            for indices in self.run.loader:
                self.optimizer.zero_grad()
                self.model(indices + epoch * self.size).backward()
                self.optimizer.step()
                self.batches.append(indices.tolist())
                time.sleep(self.pause_s)  # a slower machine
                after_batch(self)
        return self

    @property
    def progress(self):
        return self.run._driver.local.replicated

    def assert_each_counted_once(self):
        assert counted_once(self.model.sums.detach()) == (list(range(self.size * self.epochs)), [])


class Gate:
    """Keeps a training slow, and so alive, until a test has done all that it needs to."""

    def __init__(self, path):
        self.path = Path(path)

    def __call__(self, rank=None):
        if not self.path.exists():
            time.sleep(0.03)

    def open(self):
        self.path.touch()


def say(event, **fields):
    """For `Process.wait_for`."""
    sys.stdout.write(json.dumps({"event": event, **fields}) + "\n")
    sys.stdout.flush()


def report_windows(gate):
    """An `after_batch` that says each time when work of this rank has been committed."""
    known = [0, 0]

    def after_batch(rank):
        now = [rank.progress.windows, rank.progress.ledger.done]
        if rank.batches[1:] and now[0] > known[0] and now[1] != known[1]:
            say("window", workers=list(rank.progress.ledger.workers), leader=rank.run.is_leader)
        known[:] = now
        gate()

    return after_batch


def warm_up():
    """A first training takes seconds to import its parts, which no test should wait on."""
    Tallying(1).train()
