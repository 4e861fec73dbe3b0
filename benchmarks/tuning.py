"""Finds each engine's learning rate, and compares outer steps and windows, in virtual time.

    python -m benchmarks.tuning [MODEL...]

Communication is free here, so a figure is the steps of the fastest rank until the target loss.
"""

import copy
import sys
from collections.abc import Iterator

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.workloads import (
    SPEEDS,
    WORKLOADS,
    Workload,
    crossing,
    text,
    train_step,
    validation_loss,
)
from flodl_py import Nesterov
from flodl_py._localsgd.outer_step import Outer, step

RATES = (2.5e-3, 5e-3, 1e-2, 2e-2)
WINDOWS = (10, 20, 60)
OUTERS = (None, Nesterov(0.7, 0.5), Nesterov(1.0, 0.3), Nesterov(1.0, 0.5))
GRIDS = {"MLP": (30, RATES[1:3]), "transformer": (20, RATES[:2])}  # a window, and the rates
SEED = 100  # none of those that the result is measured on

Curve = Iterator[tuple[float, float]]


def batches(size: int) -> Iterator[torch.Tensor]:
    train = text()[0]
    while True:
        yield from (train[part] for part in torch.randperm(len(train)).split(size))


def lockstep(load: Workload, rate: float, speeds: tuple[float, ...]) -> Curve:
    model, optimizer = load.start(SEED, rate)
    for number, batch in enumerate(batches(load.batch * len(speeds)), 1):
        train_step(model, optimizer, batch, number)
        if number % 20 == 0:
            yield number / min(speeds), validation_loss(model)


def windowed(load: Workload, rate: float, window: int, outer: Outer) -> Curve:
    replicas = [load.start(SEED, rate) for _ in SPEEDS]
    agreed = copy.deepcopy(replicas[0][0])
    anchor = parameters_to_vector(agreed.parameters()).detach()
    velocity, source, now = torch.zeros_like(anchor), batches(load.batch), 0
    while True:
        change = torch.zeros_like(anchor)
        for (model, optimizer), speed in zip(replicas, SPEEDS, strict=True):
            vector_to_parameters(anchor.clone(), model.parameters())
            for count in range(1, round(window * speed) + 1):
                train_step(model, optimizer, next(source), (now + count / speed) * sum(SPEEDS))
            moved = parameters_to_vector(model.parameters()).detach() - anchor
            change += moved * speed / sum(SPEEDS)
        if outer:
            step(outer, anchor.numpy(), velocity.numpy(), change.numpy())
        else:
            anchor += change
        now += window
        vector_to_parameters(anchor.clone(), agreed.parameters())
        yield now, validation_loss(agreed)


def show(load: Workload, name: str, curve: Curve) -> None:
    points = []
    for now, loss in curve:
        points.append((now, loss))
        if loss <= load.target or now > 1.5 * load.steps:
            break
    steps = crossing(points, load.target)
    print(f"  {name}: {steps:.0f}", flush=True)


def tune(load: Workload, usual_window: int, rates: tuple[float, ...]) -> None:
    for engine, speeds in (("alone", SPEEDS[:1]), ("DDP", SPEEDS)):
        for rate in RATES:
            show(load, f"{engine}, rate {rate}", lockstep(load, rate, speeds))
    trials = [(rate, usual_window, outer) for outer in OUTERS for rate in rates]
    for rate, window, outer in trials + [(RATES[1], window, None) for window in WINDOWS]:
        name = f"rate {rate}, window {window}, {outer or 'average'}"
        show(load, name, windowed(load, rate, window, outer))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model_name in sys.argv[1:] or WORKLOADS:
        print(model_name)
        tune(WORKLOADS[model_name], *GRIDS[model_name])
