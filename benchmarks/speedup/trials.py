"""Single runs of a workload, and the useful speed-up that follows from them."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from benchmarks.speedup.script import BACKWARD, FIXED, Machine, Script
from benchmarks.speedup.virtual import LATENCY, VirtualCluster
from benchmarks.speedup.workloads import WORKLOADS
from flodl_py._localsgd.link import relative_bytes
from flodl_py._localsgd.verdicts import REJECTED

FRACTIONS = (1, 0.7, 0.5, 0.35, 0.25, 0.12)  # of the steps, for the runs alone


class Result(NamedTuple):
    loss: float
    time: float  # in steps of the fastest machine alone
    strategies: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cluster:
    speeds: tuple[float, ...]
    sync: float  # steps, for the model as int8
    fixed: float = FIXED


def alone(workload: str, seed: int, fraction: float = 1, rate_factor: float = 1) -> Result:
    torch.set_num_threads(1)
    load = replace(WORKLOADS[workload], rate=WORKLOADS[workload].rate * rate_factor)
    script = Script(load, seed, round(load.steps * fraction))
    script.train_on(batches := script.batches())
    time = sum(FIXED + (1 - FIXED) * len(batch) / load.batch for batch in batches)
    return Result(script.validation_loss(), time)


def together(workload: str, seed: int, cluster: Cluster, **options: Any) -> Result:
    torch.set_num_threads(1)
    scripts = [Script(WORKLOADS[workload], seed) for _ in cluster.speeds]
    virtual = VirtualCluster(len(scripts), cluster.sync, shared_values(scripts[0]))
    for script, speed in zip(scripts, cluster.speeds, strict=True):
        Machine(virtual.spend, speed, cluster.fixed).pace(script.model, script.load.batch)
    time = virtual.run([functools.partial(_train, script, options) for script in scripts])
    chosen = [str(log.fields["strategy"]) for log in virtual.logs if "strategy" in log.fields]
    if rejections := rejections_in(virtual):
        raise AssertionError(f"{workload}, seed {seed}, {cluster}: {rejections[0]}")
    return Result(scripts[0].validation_loss(), time, tuple(chosen))


def rejections_in(virtual: VirtualCluster) -> list[str]:
    """Each that a rank has logged. A healthy run must have none."""
    return [f"{log.event}: {dict(log.fields)}" for log in virtual.logs if is_rejection(log.event)]


def is_rejection(event: str) -> bool:
    return REJECTED in event or "gave NaN" in event


def _train(script: Script, options: dict[str, Any]) -> None:
    script.train_in(script.join(**options))


def shared_values(script: Script) -> int:
    return sum(weight.numel() for weight in script.weights)


def ddp_speedup(cluster: Cluster) -> float:
    """At best: on equal slices, so with one machine's loss, and with all of backward overlapped."""
    by_sample = (1 - cluster.fixed) / len(cluster.speeds) / min(cluster.speeds)
    transfer = (cluster.sync - LATENCY) * relative_bytes("f32")
    exposed = LATENCY + max(transfer - BACKWARD * by_sample, 0.0)
    return 1 / (cluster.fixed / min(cluster.speeds) + by_sample + exposed)


def useful_speedup(result: Result, curve: Iterable[Result]) -> float:
    """`curve` is the runs alone, from the full one down. Past its end, a run is worth nothing."""
    longer = None
    for run in curve:
        if run.loss >= result.loss:
            if longer is None:
                return run.time / result.time
            part = (result.loss - longer.loss) / (run.loss - longer.loss)
            return float(longer.time ** (1 - part) * run.time**part / result.time)
        longer = run
    return 0.0
