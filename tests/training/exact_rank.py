"""A script under `policy="exact"`, for a process that a test kills, stops or starts late."""

import os
import signal

import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader

import flodl_py
from tests.training.kit import Tally, say

BATCH = 12


class ExactRank:
    """Momentum scales a row's three sums alike, so a `Tally` still shows what was counted twice."""

    def __init__(self, batches, epochs=2, *, scale=None):
        self.size, self.epochs = batches * BATCH, epochs
        self.model = Tally(self.size * epochs)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0, momentum=0.9)
        self.scheduler = OneCycleLR(self.optimizer, 1.0, total_steps=batches * epochs)
        self.scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
        self.rows = []  # of each batch

    def train(self, before_backward=lambda rank: None):
        """The hook may return a factor for the loss."""
        loader = DataLoader(range(self.size), BATCH, shuffle=True)
        self.run = flodl_py.join(self.model, self.optimizer, loader, self.scheduler, policy="exact")
        for epoch in self.run.epochs(self.epochs):
            for indices in self.run.loader:
                rows = indices + epoch * self.size
                is_a_stand_in = not self.run._driver.machine.gradients.factor
                self.rows.append([] if is_a_stand_in else rows.tolist())
                rate = self.optimizer.param_groups[0]["lr"]
                say("batch", rows=self.rows[-1], rate=rate, workers=self.workers)
                loss = self.model(rows) / len(rows) * (before_backward(self) or 1.0)
                self.optimizer.zero_grad()
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.scheduler.step()
        return {
            "sums": self.model.sums.detach(),
            "momentum": self.optimizer.state[self.model.sums]["momentum_buffer"],
            "scheduler's steps": self.scheduler.last_epoch,
        }

    @property
    def workers(self):
        return list(self.run._driver.local.replicated.ledger.workers)


def at_batch(number, call):
    return lambda rank: call(rank) if len(rank.rows) == number else None


def signalled_at(number, name):
    return at_batch(number, lambda _: os.kill(os.getpid(), signal.Signals[name]))
