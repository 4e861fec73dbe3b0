"""`python -m benchmarks.large [TABLE ...]`, of those in `TABLES`. All take about ten minutes."""

import json
import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.memory import status_mib
from benchmarks.report import Table, ms
from benchmarks.stage import LONGEST_S, MIB, Stage, staged
from tests.harness.namespaces import Network, delay_works
from tests.harness.processes import FLODL, Process

_RANK = [sys.executable, "-m", "benchmarks.large.rank"]
_BYTES_A_VALUE, _ALLOWANCE_MIB = 14, 256
_LONGEST_PAUSE_S = 2.0


class _Link(NamedTuple):
    millions: int
    rates: list[int]  # of each host, in Mbit/s or 0 for no limit; a third one joins late
    round_trip_ms: int
    step_s: float
    steps: int
    target: float | None  # for the share of time that ranks train


_LINKS = (
    _Link(124, [100, 100], 40, 1.0, 320, 0.95),
    _Link(4, [20, 20, 20], 0, 0.06, 3600, 0.85),
    _Link(10, [0, 0, 20], 0, 0.06, 5000, None),
)


def _training(millions: int, step_s: float, steps: int, **further: Any) -> dict[str, Any]:
    return {"kind": "together", "millions": millions, "step_s": step_s, "steps": steps} | further


def _finish(stage: Stage) -> None:
    sums = {report["sum"] for report in stage.reports()}
    assert len(sums) == 1, "the ranks ended with different weights"


def _share(rank: Process) -> float:
    """Of the time from its first step's end to its last one's."""
    first, *rest = rank.events("step")
    return float(sum(step["seconds"] for step in rest) / (rest[-1]["at"] - first["at"]))


def _longest_pause_s(rank: Process) -> float:
    steps = pairwise(rank.events("step"))
    return float(max(b["at"] - b["seconds"] - a["at"] for a, b in steps))


def _strategy(stage: Stage) -> str:
    chosen = [each for rank in stage.ranks for each in rank.events("strategy chosen")]
    return f"{chosen[-1]['strategy']}, {chosen[-1]['wire']}"


def _join_late(stage: Stage, host: int) -> float:
    """Returns the time from its admission until it holds the run's state."""
    stage.ranks[0].wait_for("step", count=10, seconds=LONGEST_S)
    admitted = len(stage.controller.events("rank admitted"))
    late = stage.start_rank(host)
    stage.controller.wait_for("rank admitted", count=admitted + 1, seconds=LONGEST_S)
    began = time.monotonic()
    joined_at = late.wait_for("joined", seconds=LONGEST_S)["at"]
    steps = len(stage.ranks[0].events("step"))
    _finish(stage)
    assert len(stage.ranks[0].events("step")) > steps, "it got in only once the training was over"
    return float(joined_at - began)


def links(cases: Iterable[_Link] = _LINKS) -> bool:
    columns = ("Ranks train", "Longest pause", "Catching up", "The end", "Last strategy")
    table = Table("Model", "Links", "A step", *columns)
    for millions, rates, round_trip_ms, step_s, steps, target in cases:
        options, is_joined = _training(millions, step_s, steps), len(rates) > 2
        with (
            Network(len(rates), rates, round_trip_ms) as network,
            staged([1, 1, 0][: len(rates)], options, program=_RANK, network=network) as stage,
        ):
            joining = f"{_join_late(stage, 2):.0f} s" if is_joined else ""
            _finish(stage)
            share = min(map(_share, stage.ranks[:2]))
            pause_s = max(map(_longest_pause_s, stage.ranks[:2]))
            end_s = stage.reports()[0]["at"] - stage.ranks[0].events("step")[-1]["at"]
            table.row(
                f"{millions}M",
                f"{rates[-1]} Mbit/s" + f", {round_trip_ms} ms" * bool(round_trip_ms),
                ms(step_s),
                f"{share:.1%}" + (f" ({target:.0%})" if target else ""),
                f"{pause_s:.2f} s" + f" ({_LONGEST_PAUSE_S:.0f})" * is_joined,
                joining,
                f"{end_s:.1f} s",
                _strategy(stage),
                met=share >= (target or 0) and (pause_s <= _LONGEST_PAUSE_S or not is_joined),
            )
    return table.missed


def _alone(millions: int) -> tuple[dict[str, Any], float]:
    options = json.dumps({"kind": "alone", "millions": millions})
    with Process([*_RANK, options], {"OMP_NUM_THREADS": "1"}) as script:
        return script.wait_for("timed", seconds=LONGEST_S), status_mib(script.pid, "VmHWM")


def memory(sizes: tuple[int, ...] = (12, 50, 124, 250), policy: str = "auto") -> bool:
    """Pages that a rank shares with its relay count twice."""
    columns = ("Rank and relay above it", "Bytes a parameter", "Controller", "A checkpoint")
    table = Table("Model", "The script alone", *columns, "torch.save")
    for millions in sizes:
        alone, alone_mib = _alone(millions)
        options = _training(millions, max(millions / 124, 0.4), 80, policy=policy)
        with tempfile.TemporaryDirectory(dir="/var/tmp") as state:
            flags = ["--state", state, "--checkpoint-every", max(millions // 12, 3)]
            with staged([1, 0], options, program=_RANK, flags=flags) as stage:
                _join_late(stage, 1)
                hosts = zip(stage.ranks, stage.relays, strict=True)
                peak_mib = max(sum(status_mib(x.pid, "VmHWM") for x in each) for each in hosts)
                controller_mib = status_mib(stage.controller.pid, "VmHWM")
                saves_s = [each["seconds"] for rank in stage.ranks for each in rank.events("saved")]
        above_mib, limit_mib = peak_mib - alone_mib, _BYTES_A_VALUE * alone["values"] / MIB
        ours_s, theirs_s = median(saves_s), median(alone["saves_s"])
        table.row(
            f"{millions}M",
            f"{alone_mib:.0f} MiB",
            f"{above_mib:.0f} MiB ({limit_mib + _ALLOWANCE_MIB:.0f})",
            f"{above_mib * MIB / alone['values']:.1f}",
            f"{controller_mib:.0f} MiB ({_ALLOWANCE_MIB})",
            f"{ms(ours_s)}, {ours_s / theirs_s:.2f}x (1.5)",
            ms(theirs_s),
            met=above_mib <= limit_mib + _ALLOWANCE_MIB
            and controller_mib <= _ALLOWANCE_MIB
            and ours_s <= 1.5 * theirs_s,
        )
    return table.missed


def sigterm() -> bool:
    table = Table("Model", "Stopped after", "Checkpoints")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state:
        options = json.dumps(_training(124, 1.0, 1000))
        command = [*FLODL, "run", "-n", 2, "--state", state, Path(__file__).with_name("rank.py")]
        with Process([*command, options], {"PYTHONPATH": "."}) as launcher:
            launcher.wait_for_text('"step"', count=24)
            began = time.monotonic()
            launcher.signal(signal.SIGTERM)
            launcher.popen.wait(LONGEST_S)
            seconds = time.monotonic() - began
        stored = len(list(Path(state).glob("runs/*/checkpoint-*/manifest.json")))
    table.row("124M", f"{seconds:.1f} s", str(stored), met=stored > 0)
    return table.missed


def tensors() -> bool:
    table = Table("Values", "One tensor", "20,000 tensors", "Target")
    for values in (20_000 * 64, 20_000 * 1024):
        seconds = []
        for count in (1, 20_000):
            options = {"kind": "syncing", "tensors": count, "values": values}
            with staged([1, 1], options, program=_RANK) as stage:
                seconds.append(_median_cpu_s(stage))
        limit_s = 2 * seconds[0] + 0.05
        table.row(f"{values:,}", *map(ms, (*seconds, limit_s)), met=seconds[1] <= limit_s)
    return table.missed


def _median_cpu_s(stage: Stage) -> float:
    return float(max(median(report["seconds"]) for report in stage.reports()))


TABLES = {each.__name__: each for each in (links, memory, sigterm, tensors)}

if __name__ == "__main__":
    if not delay_works():
        sys.exit("This benchmark needs root, iproute2 and /dev/net/tun.")
    sys.exit(any([TABLES[name]() for name in sys.argv[1:] or TABLES]))  # noqa: C419
