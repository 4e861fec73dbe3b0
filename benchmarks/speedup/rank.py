"""One rank of the real processes. It times the script alone, under DDP and under `join`."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import flodl_py
from benchmarks.speedup.script import Machine, Script
from benchmarks.speedup.trials import shared_values
from benchmarks.speedup.workloads import WORKLOADS

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
_TIMED_STEPS = 12  # that stand for a run whose steps are all alike


def _timed(work: Callable[[], object]) -> float:
    """Until the last rank is done."""
    dist.barrier()
    began = time.monotonic()
    work()
    dist.barrier()
    return time.monotonic() - began


def _sync_s(values: int) -> float:
    with flodl_py.connect() as group:
        change, seconds = torch.randn(values), []
        for _ in range(14):  # the first few wait while the links are measured
            began = time.monotonic()
            group.average([change], wire="int8")
            seconds.append(time.monotonic() - began)
        group.average([agreed := torch.tensor(statistics.median(seconds[-5:]))])
    return float(agreed)


def measure(
    workload: str, seed: int, speeds: list[float], sync: float | None, policy: str
) -> dict[str, Any]:
    """With a `sync`, sleeping makes a step so long that a measured sync takes so many of them."""
    load = WORKLOADS[workload]
    sync_s = _sync_s(shared_values(Script(load, seed)))
    if not sync:
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[RANK]})

    def warmed_up() -> Script:
        spare, script = Script(load, seed, 2), Script(load, seed)
        spare.train_on(spare.batches())
        if sync:
            machine = Machine(lambda steps: time.sleep(steps * sync_s / sync), speeds[RANK])
            machine.pace(script.model, load.batch)
        return script

    script = warmed_up()
    batches = script.batches()[: _TIMED_STEPS if sync else None]
    step_s = _timed(lambda: RANK or script.train_on(batches)) / len(batches)
    script = warmed_up()
    script.model = DistributedDataParallel(script.model)
    slices = [batch[RANK::RANKS] for batch in batches[:_TIMED_STEPS]]
    script.train_on(slices[:2])
    ddp_step_s = _timed(lambda: script.train_on(slices)) / len(slices)
    script = warmed_up()
    seconds = _timed(lambda: script.train_in(script.join(policy=policy)))
    return {
        "sync_s": sync_s,
        "step_s": step_s,
        "ddp_step_s": ddp_step_s,
        "seconds": seconds,
        "loss": script.validation_loss(),
    }


if __name__ == "__main__":
    dist.init_process_group("gloo", os.environ["GLOO_STORE"], rank=RANK, world_size=RANKS)
    print(json.dumps({"event": "timed"} | measure(**json.loads(sys.argv[1]))), flush=True)
