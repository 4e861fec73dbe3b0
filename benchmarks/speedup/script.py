"""The user's script, which is the same alone and on a cluster, and the pace of its machine."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

import flodl_py
from benchmarks.speedup.workloads import Workload
from flodl_py._training.order import order_of

FIXED = 0.05  # of a step, that dividing its batch cannot save
BACKWARD = 2 / 3  # of the rest
_WARM_UP = 0.05


@dataclass
class Machine:
    """It spends a step's time as a device would: some in forward, and some on each gradient."""

    spend: Callable[[float], None]  # in steps of the fastest machine alone
    speed: float = 1.0
    fixed: float = FIXED
    _backward: float = 0.0

    def pace(self, model: torch.nn.Module, batch: int) -> None:
        model.register_forward_pre_hook(partial(self._on_forward, batch))
        matrices = [w for w in model.parameters() if w.requires_grad and w.ndim > 1]
        for matrix in matrices:
            part = matrix.numel() / sum(each.numel() for each in matrices)
            matrix.register_hook(lambda _, part=part: self.spend(part * self._backward))

    def _on_forward(self, batch: int, model: torch.nn.Module, inputs: Any) -> None:
        if model.training:
            by_sample = (1 - self.fixed) * len(inputs[0]) / batch / self.speed
            self._backward = BACKWARD * by_sample
            self.spend(self.fixed / self.speed + by_sample - self._backward)


class Script:
    def __init__(self, load: Workload, seed: int, steps: int | None = None) -> None:
        """With fewer `steps`, the schedule is shortened to fit."""
        self.load, self.seed, self.steps = load, seed, steps or load.steps
        torch.manual_seed(seed)
        self.model = load.model().train()
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = load.optimizer(self.weights, load.rate)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self._schedule)
        generator = torch.Generator().manual_seed(seed)
        self.loader = DataLoader(range(load.samples), load.batch, True, generator=generator)

    def join(self, **options: Any) -> flodl_py.Run:
        return flodl_py.join(self.model, self.optimizer, self.loader, self.scheduler, **options)

    def train_in(self, run: flodl_py.Run) -> None:
        for _ in run.epochs(self.load.epochs):
            self.train_on(run.loader)

    def batches(self) -> list[torch.Tensor]:
        """In the cluster's order, so that its luck with the samples is the same."""
        order, epochs = order_of(self.loader.sampler), range(self.load.epochs)
        places = list(range(self.load.samples))
        orders = (torch.tensor(order.of_epoch(self.seed, epoch).at(places)) for epoch in epochs)
        return [batch for each in orders for batch in each.split(self.load.batch)][: self.steps]

    def train_on(self, batches: Iterable[torch.Tensor]) -> None:
        data = self.load.data()[0]
        for indices in batches:
            self.optimizer.zero_grad()
            self.model(*(column[indices] for column in data)).backward()
            if self.load.clips:
                torch.nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
            self.optimizer.step()
            self.scheduler.step()

    @torch.no_grad()
    def validation_loss(self) -> float:
        return float(self.model.eval()(*self.load.data()[1]))

    def _schedule(self, step: int) -> float:
        progress = (step + 0.5) / self.steps
        return min(progress / _WARM_UP, 0.5 + 0.5 * math.cos(math.pi * min(progress, 1)))
