"""Runs with a wrong rank, which must be kept out, and eventful ones, in which none may be."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from msgspec.structs import replace

from benchmarks.speedup.script import Machine, Script
from benchmarks.speedup.trials import Cluster, rejections_in, shared_values
from benchmarks.speedup.virtual import VirtualCluster
from benchmarks.speedup.workloads import WORKLOADS, Workload
from flodl_py._localsgd.guard import Guard
from flodl_py._localsgd.move import GradientSizes, Move
from flodl_py.errors import FlodlError

WRONG_RANK = 1
_ONSET = 0.6  # of the run, at which a fault strikes that is not there from the start
_WIDEST_MARGIN = 100.0


class Guarded(NamedTuple):
    loss: float  # infinite if the run diverged
    rejections: list[str]
    margin: float  # how many times as far some rank could have moved, at its nearest


class Eventful(Script):
    """It calls `before_batch`, with the part of the run that is done."""

    @property
    def progress(self) -> float:
        return self.scheduler.last_epoch / self.steps

    def before_join(self) -> None:
        pass

    def before_batch(self) -> None:
        pass

    def train_on(self, batches: Iterable[torch.Tensor]) -> None:
        for batch in batches:
            self.before_batch()
            super().train_on([batch])

    def alter_gradients(self, alter: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """In backward, so before any clipping."""
        for weight in self.weights:
            weight.register_hook(alter)


class RateMistyped(Eventful):
    """A repair mends it."""

    def __init__(self, load: Workload, seed: int) -> None:
        super().__init__(Workload(**vars(load) | {"rate": 1000 * load.rate}), seed)


class RateForced(Eventful):
    """The script sets it for each step, so no repair mends it."""

    def before_batch(self) -> None:
        if self.progress >= _ONSET:
            rate = self.load.rate * self._schedule(self.scheduler.last_epoch)
            self.optimizer.param_groups[0]["lr"] = 1000 * rate


class Overwritten(Eventful):
    """With a new model's weights, in a way that no version counter shows."""

    _is_done = False

    def before_batch(self) -> None:
        if self.progress >= _ONSET and not self._is_done:
            self._is_done = True
            for weight, new in zip(self.weights, self.load.model().parameters(), strict=True):
                weight.data.copy_(new)


class FaultyArithmetic(Eventful):
    """From then on, one in a thousand of a gradient's values has a wrong exponent."""

    def before_join(self) -> None:
        self._random = torch.Generator().manual_seed(self.seed)
        self.alter_gradients(self._spoil)

    def _spoil(self, gradient: torch.Tensor) -> torch.Tensor:
        is_hit = torch.rand(gradient.shape, generator=self._random) < 1e-3 * (self.progress > 0.2)
        return torch.where(is_hit, gradient * 2**16, gradient)


class FaultyMemory(Eventful):
    """Every 50 steps, a weight gets a wrong exponent."""

    _batches = 0

    def before_batch(self) -> None:
        self._batches += 1
        if not self._batches % 50:
            values = max(self.weights, key=torch.numel).data.view(-1)
            values[self._batches % len(values)] *= 2**16


class Healthy(Eventful):
    """A warm-up from all but 0, a thaw, a rate that restarts and is cut, and a spike of 10x."""

    _late_batches = 0

    def before_join(self) -> None:
        self.alter_gradients(lambda x: x * 10 if self._late_batches == 1 else x)
        self.optimizer.param_groups[0]["fused"] = None  # torch's fused SGD fails on a thaw
        for weight in self.weights[:-2]:
            weight.requires_grad_(False)

    def before_batch(self) -> None:
        self._late_batches += self.progress >= 0.75
        if self.progress >= 0.2:
            self.model.requires_grad_()

    def _schedule(self, step: int) -> float:
        progress = step / self.steps
        cosine = 0.5 + 0.5 * math.cos(math.pi * (3 * progress % 1))
        return min(progress / 0.1 + 1e-8, cosine) * (0.01 if progress > 0.85 else 1)


FAULTS = {
    "a rate 1000x too high from the start": RateMistyped,
    "the same from 60% on, which no repair mends": RateForced,
    "weights overwritten at 60%": Overwritten,
    "wrong exponents in gradients, from 20%": FaultyArithmetic,
    "a wrong exponent in a weight, every 50 steps": FaultyMemory,
}


def guarded(
    workload: str,
    seed: int,
    cluster: Cluster,
    usual: type[Eventful] = Eventful,
    wrong: type[Eventful] | None = None,
    guard: str = "on",
    **options: Any,
) -> Guarded:
    torch.set_num_threads(1)
    kinds = [wrong if wrong and r == WRONG_RANK else usual for r in range(len(cluster.speeds))]
    scripts = [kind(WORKLOADS[workload], seed) for kind in kinds]
    virtual = VirtualCluster(len(scripts), cluster.sync, shared_values(scripts[0]))
    for script, speed in zip(scripts, cluster.speeds, strict=True):
        Machine(virtual.spend, speed, cluster.fixed).pace(script.model, script.load.batch)
        script.before_join()
    with mock.patch.dict(os.environ, FLODL_GUARD=guard), _nearest_miss() as margin:
        try:
            virtual.run([partial(_train, script, options) for script in scripts])
            loss = scripts[0].validation_loss()
        except FlodlError as error:
            if "NaN" not in str(error):
                raise
            loss = math.inf
    return Guarded(loss, rejections_in(virtual), margin[0])


def _train(script: Script, options: dict[str, Any]) -> None:
    script.train_in(script.join(**options))


def _times(move: Move, factor: float) -> Move:
    sizes = GradientSizes(*(size * factor for size in move.gradients))
    lengths = {name: getattr(move, name) * factor for name in ("length", "reach", "erased")}
    return replace(move, gradients=sizes, **lengths)


@contextlib.contextmanager
def _nearest_miss() -> Iterator[list[float]]:
    """Asks for each verdict again, with one rank's move made longer."""
    margin = [_WIDEST_MARGIN]

    def probing(judge: Callable[..., Any], faults_in: Callable[[Any], Any]) -> Callable[..., Any]:
        def probe(guard: Guard, moves: Mapping[int, Move], *rest: Any) -> Any:
            for rank, move in moves.items():
                while margin[0] > 1:
                    if not faults_in(judge(guard, {**moves, rank: _times(move, margin[0])}, *rest)):
                        break
                    margin[0] /= 1.05
            return judge(guard, moves, *rest)

        return probe

    window, step = probing(Guard.judge_window, any), probing(Guard.judge_step, bool)
    with mock.patch.multiple(Guard, judge_window=window, judge_step=step):
        yield margin
