"""The two byte-level language models of the training benchmarks, and the text they learn."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from examples.train_lm import LanguageModel, load_windows

SPEEDS = (1.0, 0.5, 0.5)
WARM_UP_STEPS = 50
_LOOK_BACK = 8


class Perceptron(nn.Module):
    """Predicts each byte from the eight before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 16)
        self.layers = nn.Sequential(
            nn.Linear(16 * _LOOK_BACK, 256),
            nn.GELU(),
            nn.Linear(256, 256),
            nn.GELU(),
            nn.Linear(256, 256),
        )

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        spans = windows.long().unfold(1, _LOOK_BACK + 1, 1).flatten(0, 1)
        logits = self.layers(self.embed(spans[:, :-1]).flatten(1))
        return functional.cross_entropy(logits, spans[:, -1])


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    batch: int  # of each rank
    step_s: float  # on the fastest machine; long enough for all three to fit on two cores
    steps: int  # after which the fastest alone is at about `target`
    target: float  # validation loss
    rates: dict[str, float]  # each engine's best in `python -m benchmarks.tuning`

    def start(self, seed: int, rate: float) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(seed)
        model = self.build()
        return model, torch.optim.AdamW(model.parameters(), rate, fused=True)


WORKLOADS = {
    "MLP": Workload(Perceptron, 8, 0.012, 800, 1.53, {"alone": 5e-3, "DDP": 1e-2, "flodl": 1e-2}),
    "transformer": Workload(
        LanguageModel, 8, 0.030, 1000, 1.65, {"alone": 2.5e-3, "DDP": 1e-2, "flodl": 5e-3}
    ),
}


@functools.cache
def text() -> tuple[torch.Tensor, torch.Tensor]:
    return load_windows(None)


@torch.no_grad()
def validation_loss(model: nn.Module) -> float:
    return float(model(text()[1]))


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor, number: float
) -> None:
    """The rate warms up and then stays, so that a run can be stopped at any loss."""
    optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * min(1, number / WARM_UP_STEPS)
    optimizer.zero_grad()
    model(batch).backward()
    optimizer.step()


def crossing(curve: list[tuple[float, float]], target: float) -> float:
    """When a curve of (time, loss) first reaches the target, between its points."""
    for (before, above), (after, below) in itertools.pairwise(curve):
        if below <= target < above:
            return before + (after - before) * (above - target) / (above - below)
    return float("inf")
