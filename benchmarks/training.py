"""Three unequal ranks on 200 Mbit/s links: their throughput, and their time to a validation loss.

`python -m benchmarks.training [throughput] [loss]` runs one part, or by default both. The second
redraws the plot in the docs.
"""

import sys
from collections import defaultdict
from statistics import mean
from typing import Any

from benchmarks.report import Table
from benchmarks.stage import LONGEST_S, staged
from benchmarks.workloads import SPEEDS, WORKLOADS, crossing
from flodl_py._training.run import DEFAULT_WIRE
from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import ROOT

TRAINEE = [sys.executable, "-m", "benchmarks.trainee"]
SEEDS = (0, 1, 2)
WIRES = ("f32", "int8", "ternary")
PLOT = ROOT / "docs" / "time-to-loss.svg"

Curves = dict[str, dict[str, list[list[tuple[float, float]]]]]  # by model, contender and seed


def run_trials(trials: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """For each trial, every rank's report."""
    with (
        Network(3, 200) as network,
        staged([1] * 3, trials, program=TRAINEE, network=network) as stage,
    ):
        return [
            [rank.wait_for("trial", count, LONGEST_S) for rank in stage.ranks]
            for count in range(1, len(trials) + 1)
        ]


def throughput() -> bool:
    shared = {"model": "MLP", "seed": 0, "speeds": [1, 0.5, 0.25]}
    alone, together = run_trials(
        [
            shared | {"engine": "alone", "batches": 150, "everyone": True},
            shared | {"engine": "flodl", "batches": 3000},
        ]
    )
    summed = sum(rank["steps"] / rank["seconds"] for rank in alone)
    ours = sum(rank["steps"] for rank in together) / max(rank["seconds"] for rank in together)
    table = Table("Speeds", "Together", "Each alone, summed", "Ratio", "Target")
    cells = (f"{ours:.1f} batches/s", f"{summed:.1f} batches/s", f"{ours / summed:.1%}", "90%")
    table.row("4:2:1", *cells, met=ours / summed >= 0.9)
    return table.missed


def measure_curves() -> Curves:
    names, trials = [], []
    for model, load in WORKLOADS.items():
        lengths = {"alone": 1.3, "DDP": 1.8, "flodl": 2.0}  # enough for each to pass the target
        for seed in SEEDS:
            for engine, wire in (("alone", None), ("DDP", None), *(("flodl", w) for w in WIRES)):
                names.append((model, wire or engine))
                batches = round(load.steps * lengths[engine])
                trial = {"model": model, "engine": engine, "seed": seed, "wire": wire}
                trials.append(trial | {"speeds": SPEEDS, "batches": batches})
    curves: Curves = defaultdict(lambda: defaultdict(list))
    for (model, contender), reports in zip(names, run_trials(trials), strict=True):
        curves[model][contender].append(reports[0]["curve"])
    return curves


def time_to_loss() -> bool:
    curves = measure_curves()
    draw(curves)
    table = Table("Model", "Contender", "Seconds by seed", "Mean", "Last loss", "Ratios", "Target")
    gains = []
    for model, contenders in curves.items():
        target = WORKLOADS[model].target
        times = {name: [crossing(c, target) for c in each] for name, each in contenders.items()}
        lasts = {name: mean(c[-1][1] for c in each) for name, each in contenders.items()}
        for name, each in times.items():
            cells = [f"{model}, to {target}", name, ", ".join(f"{t:.1f}" for t in each)]
            cells += [f"{mean(each):.1f} s", f"{lasts[name]:.3f}" if name in WIRES else ""]
            if name not in WIRES:
                table.row(*cells, "", "")
                continue
            ddp, alone = (mean(times[other]) / mean(each) for other in ("DDP", "alone"))
            excess = lasts[name] / lasts["f32"] - 1
            checks = {"2% of f32's loss": excess <= 0.02} if name != "f32" else {}
            if name == DEFAULT_WIRE:
                gains.append(alone)
                is_sooner = all(map(float.__le__, each, times["alone"]))
                checks |= {"1.5x DDP": ddp >= 1.5, "never later than alone": is_sooner}
            ratios = f"{ddp:.2f}x DDP, {alone:.2f}x alone, loss {excess:+.1%}"
            table.row(
                *cells, ratios, ", ".join(checks), met=all(checks.values()) if checks else None
            )
    best = f"{max(gains):.2f}x alone"
    table.row("the better model", DEFAULT_WIRE, "", "", "", best, "1.4x", met=max(gains) >= 1.4)
    return table.missed


def draw(curves: Curves) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    styles = {
        "alone": ("the fastest alone", "#777777"),
        "DDP": ("gloo DDP", "#d95f02"),
        DEFAULT_WIRE: ("flodl-py", "#1b6ca8"),
    }
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (model, contenders) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        target = WORKLOADS[model].target
        for name, (label, colour) in styles.items():
            for seed, curve in enumerate(contenders[name]):
                points = zip(*curve, strict=True)
                axes.plot(*points, color=colour, linewidth=1, label=None if seed else label)
        axes.axhline(target, color="black", linewidth=0.6, linestyle=":")
        axes.set(title=model, xlabel="seconds", ylabel="validation loss", xlim=(0, None))
        axes.set_ylim(target - 0.12, target + 0.6)
        axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PLOT, metadata={"Date": None})


PARTS = {"throughput": throughput, "loss": time_to_loss}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"The parts are {', '.join(PARTS)}, not {', '.join(unknown)}.")
    if not namespaces_work():
        sys.exit("The training benchmark needs root and iproute2.")
    sys.exit(max(PARTS[part]() for part in sys.argv[1:] or PARTS))
