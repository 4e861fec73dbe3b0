"""The tables that are filled in virtual time. They need no quiet machine, and repeat exactly."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from statistics import fmean
from typing import Any

import flodl_py
from benchmarks.report import Table
from benchmarks.speedup import trials
from benchmarks.speedup.script import Script
from benchmarks.speedup.trials import FRACTIONS, Cluster, Result, alone, together, useful_speedup
from benchmarks.speedup.workloads import WORKLOADS
from flodl_py._reduce.wires import LOSSY

SEEDS = (0, 1, 2)
SEARCH_SEEDS = (100, 101)  # on which the rates and the library's constants are chosen
HELD_OUT = "LoRA"  # of the search for those constants
SYNCS = (0.05, 1, 10, 100)
UNEQUAL, FOUR, EIGHT = (1, 0.5, 0.5), (1,) * 4, (1,) * 8
TARGETS = {
    UNEQUAL: (0.8, 0.75, 0.75, 0.65),
    FOUR: (0.7, 0.6, 0.6, 0.45),
    EIGHT: (0.55, 0.45, 0.45, 0.3),
}
SAME_LOSS = ((UNEQUAL, 0.05), (FOUR, 0.05))
_QUICK_STEP_S = 0.002  # less than any workload takes on a core, so a slow link weighs more


@functools.cache
def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(mp_context=get_context("spawn"))


@functools.cache
def _start(trial: Callable[..., Any], *arguments: Any, **options: Any) -> Future[Any]:
    return _pool().submit(trial, *arguments, **options)


def _seeds(
    trial: Callable[..., Result], workload: str, *arguments: Any, **options: Any
) -> Callable[[], list[Result]]:
    """Starts a trial on each seed. A table starts all of its own first, to keep the cores busy."""
    started = [_start(trial, workload, seed, *arguments, **options) for seed in SEEDS]
    return lambda: [each.result() for each in started]


def curve(workload: str, seed: int) -> Iterator[Result]:
    return (_start(alone, workload, seed, fraction).result() for fraction in FRACTIONS)


def _speedups(workload: str, results: Iterable[Result]) -> list[float]:
    pairs = zip(results, SEEDS, strict=True)
    return [useful_speedup(result, curve(workload, seed)) for result, seed in pairs]


def _spread(values: Iterable[float], form: str) -> str:
    values = list(values)
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _losses(results: Iterable[Result]) -> str:
    return _spread((result.loss for result in results), ".3f")


def has_the_same_loss(workload: str, results: Sequence[Result]) -> bool:
    """Their mean is no worse than the worst seed alone."""
    worst = max(result.loss for result in _seeds(alone, workload, 1)())
    return fmean(result.loss for result in results) <= worst


def _name(speeds: tuple[float, ...]) -> str:
    return ", ".join(map(str, speeds)) if len(speeds) < 8 else f"{len(speeds)} x 1"


def _rows(workload: str) -> Iterable[tuple[float, ...]]:
    return [UNEQUAL] if workload == HELD_OUT else TARGETS


def speedups(workloads: Iterable[str]) -> bool:
    columns = ("Speeds", "Sync", "Loss", "Useful speed-up", "Target", "DDP", "Last strategy")
    table = Table("Workload", *columns)
    for workload in workloads:
        losses_alone = _seeds(alone, workload, 1)
        cells = [
            (cluster, target, _seeds(together, workload, cluster, policy="auto"))
            for speeds in _rows(workload)
            for sync, target in zip(SYNCS, TARGETS[speeds], strict=True)
            for cluster in [Cluster(speeds, sync)]
        ]
        table.row(workload, "1", "", _losses(losses_alone()), "", "", "", "")
        for cluster, target, results in cells:
            speeds, sync = cluster.speeds, cluster.sync
            shares = [each / sum(speeds) for each in _speedups(workload, results())]
            goal, met = f"{target:.0%}", fmean(shares) >= target
            if (speeds, sync) in SAME_LOSS:
                goal += ", with the same loss"
                met &= has_the_same_loss(workload, results())
            ddp = f"{trials.ddp_speedup(cluster) / sum(speeds):.0%}"
            figures = (_losses(results()), _spread(shares, ".0%"), goal, ddp)
            strategy = results()[0].strategies[-1]
            table.row(workload, _name(speeds), str(sync), *figures, strategy, met=met)
    return table.missed


def _hard_clusters(workload: str) -> dict[str, Cluster]:
    bits = 8 * LOSSY["int8"].nbytes(trials.shared_values(Script(WORKLOADS[workload], 0)))
    return {
        "a machine at a twentieth of the speed": Cluster((1, 0.05), 1),
        "a 5 Mbit/s link": Cluster((1, 0.5), bits / 5e6 / _QUICK_STEP_S),
        "a step whose time does not fall with the batch": Cluster((1, 0.5), 1, fixed=1),
    }


def hard_cases(workloads: Iterable[str]) -> bool:
    table = Table("Workload", "Case", "Useful speed-up", "Target", "Last strategy")
    cases = [
        (workload, name, _seeds(together, workload, cluster, policy="auto"))
        for workload in workloads
        if workload != HELD_OUT
        for name, cluster in _hard_clusters(workload).items()
    ]
    for workload, name, results in cases:
        gains = _speedups(workload, results())
        cells = (name, _spread(gains, ".2f"), "0.95", results()[0].strategies[-1])
        table.row(workload, *cells, met=fmean(gains) >= 0.95)
    return table.missed


def default_policy(workloads: Iterable[str]) -> bool:
    """`outer="nesterov"` is the default of the first release."""
    table = Table("Workload", "Speeds", "Loss", 'With outer="nesterov"', "Useful speed-ups")
    cases = [
        (workload, speeds, _seeds(*trial), _seeds(*trial, outer="nesterov"))
        for workload in workloads
        for speeds in [*_rows(workload), *[(1, 0.2)] * (workload != HELD_OUT)]
        for trial in [(together, workload, Cluster(speeds, 1))]
    ]
    for workload, speeds, now, named in cases:
        gains = [fmean(_speedups(workload, each())) / sum(speeds) for each in (now, named)]
        shares = " and ".join(f"{gain:.0%}" for gain in gains)
        ours, theirs = (round(fmean(r.loss for r in each()), 3) for each in (now, named))
        cells = (_name(speeds), _losses(now()), _losses(named()), shares)
        table.row(workload, *cells, met=ours <= theirs)
    return table.missed


def outer_momentum(workloads: Iterable[str]) -> bool:
    """What one machine gains from it is not the cluster's doing."""
    table = Table("Workload", "Loss alone", "With Nesterov(0.7, 0.5)", "Useful speed-up")
    one, outer = Cluster((1,), 0.05), flodl_py.Nesterov()
    cases = {workload: _seeds(together, workload, one, outer=outer) for workload in workloads}
    for workload, results in cases.items():
        gains = _spread(_speedups(workload, results()), ".2f")
        table.row(workload, _losses(_seeds(alone, workload, 1)()), _losses(results()), gains)
    return table.missed


def rates(workloads: Iterable[str]) -> bool:
    table = Table("Workload", "Rate", "Loss alone at half of it", "At it", "At twice")
    for workload in workloads:
        started = [[_start(alone, workload, s, 1, f) for s in SEARCH_SEEDS] for f in (0.5, 1, 2)]
        losses = [fmean(each.result().loss for each in seeds) for seeds in started]
        cells = (str(WORKLOADS[workload].rate), *(f"{loss:.3f}" for loss in losses))
        table.row(workload, *cells, met=losses[1] == min(losses))
    return table.missed
