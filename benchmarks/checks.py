"""What it costs to watch a script for writes and new tensors, against its step."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

from benchmarks.report import Table
from benchmarks.speedup.script import Script
from benchmarks.speedup.workloads import WORKLOADS
from flodl_py._localsgd.interval import SHORTEST_STEPS
from flodl_py._training.inner_optimizer import InnerOptimizer
from flodl_py._training.tensor_index import TensorIndex

_STEPS, _TURNS, _TARGET = 256, 5, 0.01


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def _share(workload: str) -> tuple[float, float]:
    """Between real steps, which leave the caches as cold as they would be."""
    script = Script(WORKLOADS[workload], 0)
    tensors = TensorIndex(script.model, script.weights)
    inner = InnerOptimizer([script.optimizer], tensors, None)

    def before(step: int) -> None:
        if not step % SHORTEST_STEPS:
            tensors.look_again()
        inner.survey(script.optimizer, step)
        tensors.writes.before_step()

    steps_s = checks_s = 0.0
    for step, batch in enumerate(script.batches()[:_STEPS]):
        checks_s += _seconds(before, step)
        steps_s += _seconds(script.train_on, [batch])
        checks_s += _seconds(tensors.writes.after_step)
    return steps_s / _STEPS, checks_s / steps_s


if __name__ == "__main__":
    torch.set_num_threads(1)
    table = Table("Workload", "A step", "The checks", "Target")
    for name in ("transformer", "MLP", "convolutional"):
        step_s, share = map(
            statistics.median, zip(*(_share(name) for _ in range(_TURNS)), strict=True)
        )
        table.row(name, f"{step_s * 1e3:.2f} ms", f"{share:.2%}", "1%", met=share < _TARGET)
    sys.exit(table.missed)
