"""Cells of the table on real processes, with a host in a network namespace for each rank."""

import sys
from collections.abc import Collection
from typing import Any

from benchmarks.report import Table, ms
from benchmarks.speedup.script import Script
from benchmarks.speedup.tables import (
    FOUR,
    HELD_OUT,
    SYNCS,
    TARGETS,
    UNEQUAL,
    curve,
    has_the_same_loss,
)
from benchmarks.speedup.trials import Result, is_rejection, useful_speedup
from benchmarks.speedup.workloads import WORKLOADS
from benchmarks.stage import staged
from tests.harness.namespaces import Network, namespaces_work

_RANK = ["env", "HF_HUB_OFFLINE=1", sys.executable, "-m", "benchmarks.speedup.rank"]
_SEED = 0
# With links, in Mbit/s, that make a step long against the real work that the ranks' cores share.
_CELLS = (
    ("transformer", UNEQUAL, 0.05, 200),
    ("transformer", UNEQUAL, 1, 4),
    ("transformer", FOUR, 10, 4),
)
_BURST_KIB = 4  # the usual one would pass all of so small a model at once


def _run(workload: str, speeds: tuple[float, ...], sync: float | None, mbit: float) -> Any:
    if not namespaces_work():
        sys.exit("The benchmark on real processes needs root and iproute2.")
    Script(WORKLOADS[workload], _SEED).batches()  # downloads what a namespace cannot reach
    options = {"workload": workload, "seed": _SEED, "speeds": speeds, "sync": sync}
    options["policy"] = "auto" if sync else "exact"
    with (
        Network(len(speeds), mbit, burst_kib=max(_BURST_KIB, mbit / 4)) as network,
        staged([1] * len(speeds), options, program=_RANK, network=network) as stage,
    ):
        report = stage.reports()[0]
        chosen = [each for rank in stage.ranks for each in rank.events("strategy chosen")]
        for line in filter(is_rejection, (line for rank in stage.ranks for line in rank.lines)):
            raise AssertionError(f"A healthy run had a window rejected: {line}")
    return report | {"strategy": chosen[-1]["strategy"]}


def on_processes(workloads: Collection[str]) -> bool:
    columns = ("Link", "Step", "Sync", "Loss", "Useful speed-up", "Target", "DDP on gloo")
    table = Table("Workload", "Speeds", *columns, "Last strategy")
    for workload, speeds, sync, mbit in (*_CELLS, (HELD_OUT, (1, 1), None, 200)):
        if workload not in workloads:
            continue
        is_same_needed = sync in (None, SYNCS[0])
        report = _run(workload, speeds, sync, mbit)
        result = Result(report["loss"], report["seconds"] / report["step_s"])
        gain, ddp = (
            useful_speedup(result, curve(workload, _SEED)),
            report["step_s"] / report["ddp_step_s"],
        )
        target = TARGETS[speeds][SYNCS.index(sync)] * sum(speeds) if sync else 1.7
        gains = [f"{each:.2f}x, {each / sum(speeds):.0%}" for each in (gain, target, ddp)]
        gains[1] += ", with the same loss" * is_same_needed
        table.row(
            workload,
            ", ".join(map(str, speeds)),
            f"{mbit} Mbit/s",
            ms(report["step_s"]),
            ms(report["sync_s"]),
            f"{result.loss:.3f} ({next(curve(workload, _SEED)).loss:.3f} alone)",
            *gains,
            report["strategy"],
            met=gain >= target and (not is_same_needed or has_the_same_loss(workload, [result])),
        )
    return table.missed
