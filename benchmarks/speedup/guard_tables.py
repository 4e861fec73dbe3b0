"""The guard's tables, in virtual time and on one seed."""

from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from benchmarks.report import Table
from benchmarks.speedup.tables import HELD_OUT, SEEDS, UNEQUAL
from benchmarks.speedup.trials import Cluster
from benchmarks.speedup.wrong_ranks import FAULTS, Guarded, Healthy, guarded

_MOST_LOSS = 1.05  # times a healthy run's
_WRONG = {
    "cadence, 3 ranks": (Cluster((1, 1, 1), 1), {"policy": "cadence"}),
    "auto, 3 ranks": (Cluster(UNEQUAL, 1), {"policy": "auto"}),
    "auto, a sync of 100 steps": (Cluster(UNEQUAL, 100), {"policy": "auto"}),
    "exact, 2 ranks": (Cluster((1, 1), 0.05), {"policy": "exact"}),
}
_POLICIES = ("cadence", "async", "sync", "auto", "exact")
_HEALTHY = {
    **{f"{each}, 3 ranks": (Cluster((1, 1, 1), 1), {"policy": each}) for each in _POLICIES},
    **{f"{each}, 20 to 1": (Cluster((1, 0.05), 1), {"policy": each}) for each in _POLICIES[:2]},
    "exact, 20 to 1": (Cluster((1, 0.05), 0.05), {"policy": "exact"}),
    "auto, a sync of 100 steps": (Cluster(UNEQUAL, 100), {"policy": "auto"}),
}


def wrong_ranks(workloads: Iterable[str]) -> bool:
    table = Table("Workload", "Rank 1 has", *_WRONG, "cadence, unguarded")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for workload in (each for each in workloads if each != HELD_OUT):
            start = partial(pool.submit, guarded, workload, SEEDS[0])
            runs = {
                name: [start(cluster, wrong=fault, **each) for cluster, each in _WRONG.values()]
                for name, fault in {"no fault": None, **FAULTS}.items()
            }
            cluster, options = next(iter(_WRONG.values()))
            bare = {n: start(cluster, wrong=f, guard="off", **options) for n, f in FAULTS.items()}
            healthy = [each.result() for each in runs.pop("no fault")]
            cells = (f"{each.loss:.3f}" for each in healthy)
            table.row(workload, "no fault", *cells, "", met=not any(x.rejections for x in healthy))
            for name, started in runs.items():
                pairs = list(zip((each.result() for each in started), healthy, strict=True))
                met = all(x.rejections and x.loss <= _MOST_LOSS * y.loss for x, y in pairs)
                pairs.append((bare[name].result(), healthy[0]))
                table.row(workload, name, *(_change(*pair) for pair in pairs), met=met)
    return table.missed


def _change(run: Guarded, healthy: Guarded) -> str:
    return f"{run.loss / healthy.loss - 1:+.1%}"


def healthy_ranks(workloads: Iterable[str]) -> bool:
    table = Table("Workload", "Run", "Windows rejected", "Margin")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        runs = {
            (workload, name): pool.submit(guarded, workload, SEEDS[0], cluster, Healthy, **options)
            for workload in workloads
            if workload != HELD_OUT
            for name, (cluster, options) in _HEALTHY.items()
        }
        for names, started in runs.items():
            run = started.result()
            rejections = "; ".join(run.rejections) or "none"
            table.row(*names, rejections, f"{run.margin:.1f}x", met=not run.rejections)
    return table.missed
