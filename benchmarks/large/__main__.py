"""`python -m benchmarks.large [TABLE ...]`, of those in `TABLES`. All take about twenty minutes."""

import contextlib
import json
import signal
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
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
_LONGEST_PAUSE_S, _MOST_STALL = 2.0, 1.5
_MEMORY_CASES = ((12, "auto"), (50, "auto"), (124, "auto"), (124, "cadence"), (250, "auto"))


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


@contextlib.contextmanager
def _checkpointed(ranks_on: list[int], options: object, every_s: float) -> Iterator[Stage]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state:
        flags = ["--state", state, "--checkpoint-every", every_s]
        with staged(ranks_on, options, program=_RANK, flags=flags) as stage:
            yield stage


def _stall_s(stage: Stage) -> float:
    return float(median(each["seconds"] for rank in stage.ranks for each in rank.events("saved")))


def _stall(seconds: float, torch_save_s: float) -> tuple[str, bool]:
    """Of a checkpoint, and whether it meets its target."""
    ratio = seconds / torch_save_s
    return f"{ms(seconds)}, {ratio:.2f}x torch.save ({_MOST_STALL})", ratio <= _MOST_STALL


def memory(cases: Iterable[tuple[int, str]] = _MEMORY_CASES) -> bool:
    """Pages that a rank shares with its relay count twice."""
    columns = ("Rank and relay above it", "Bytes a parameter", "Controller", "A checkpoint")
    table = Table("Model", "Policy", "The script alone", *columns, "Longest pause")
    for millions, policy in cases:
        alone, alone_mib = _alone(millions)
        options = _training(millions, max(millions / 124, 0.4), 80, policy=policy)
        with _checkpointed([1, 0], options, max(millions // 12, 3)) as stage:
            _join_late(stage, 1)
            hosts = zip(stage.ranks, stage.relays, strict=True)
            peak_mib = max(sum(status_mib(x.pid, "VmHWM") for x in each) for each in hosts)
            controller_mib = status_mib(stage.controller.pid, "VmHWM")
        above_mib = peak_mib - alone_mib
        limit_mib = _BYTES_A_VALUE * alone["values"] / MIB + _ALLOWANCE_MIB
        stall_s = _stall_s(stage)
        stall, is_short = _stall(stall_s, alone["torch_save_s"])
        table.row(
            f"{millions}M",
            policy,
            f"{alone_mib:.0f} MiB",
            f"{above_mib:.0f} MiB ({limit_mib:.0f})",
            f"{above_mib * MIB / alone['values']:.1f}",
            f"{controller_mib:.0f} MiB ({_ALLOWANCE_MIB})",
            f"{stall}, {stall_s / alone['spaced_save_s']:.2f}x spaced ones",
            f"{_longest_pause_s(stage.ranks[0]):.2f} s",
            met=above_mib <= limit_mib and controller_mib <= _ALLOWANCE_MIB and is_short,
        )
    return table.missed


def sigterm() -> bool:
    table = Table("Model", "Stopped after", "Samples trained", "In the checkpoint")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state:
        options = json.dumps(_training(124, 1.0, 1000))
        command = [*FLODL, "run", "-n", 2, "--state", state, Path(__file__).with_name("rank.py")]
        with Process([*command, options], {"PYTHONPATH": "."}) as launcher:
            launcher.wait_for_text('"step"', count=60)
            began = time.monotonic()
            launcher.signal(signal.SIGTERM)
            launcher.wait(LONGEST_S)
            seconds = time.monotonic() - began
        manifests = Path(state).glob("runs/*/checkpoint-*/manifest.json")
        states = [json.loads(each.read_text())["state"] for each in manifests]
    stored = max((state["samples"] for state in states), default=0)
    steps = (json.loads(line[line.index("{") :]) for line in launcher.lines if '"step"' in line)
    trained = sum(step["samples"] for step in steps)
    table.row("124M", f"{seconds:.1f} s", str(trained), str(stored), met=stored == trained)
    return table.missed


def tensors() -> bool:
    table = Table("Values", "A sync of one tensor", "Of 20,000", "A checkpoint of 20,000")
    for values in (20_000 * 64, 20_000 * 1024):
        options, seconds = {"kind": "syncing", "values": values, "steps": 30}, []
        for count in (1, 20_000):
            with staged([1, 1], options | {"tensors": count}, program=_RANK) as stage:
                seconds.append(max(median(report["seconds"]) for report in stage.reports()))
        with _checkpointed([1], options | {"tensors": 20_000, "steps": 10}, 1) as stage:
            stall, is_short = _stall(_stall_s(stage), stage.reports()[0]["torch_save_s"])
        one_s, many_s = seconds
        limit_s = 2 * one_s + 0.05
        many = f"{ms(many_s)} ({ms(limit_s)})"
        table.row(f"{values:,}", ms(one_s), many, stall, met=many_s <= limit_s and is_short)
    return table.missed


TABLES = {each.__name__: each for each in (links, memory, sigterm, tensors)}

if __name__ == "__main__":
    if not delay_works():
        sys.exit("This benchmark needs root, iproute2 and /dev/net/tun.")
    sys.exit(any([TABLES[name]() for name in sys.argv[1:] or TABLES]))  # noqa: C419
