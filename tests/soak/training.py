"""Whole trainings under the soak's faults: each sample counts once, and all ranks end alike."""

import contextlib
import itertools
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.harness.forkserver import TORCH
from tests.soak.run import Soak, cluster_in, was_killed
from tests.soak.trainee import EPOCHS, LAST_EPOCHS

# "random" is "auto" with the simulator's planner, which tries every strategy and switch.
KINDS = ("exact", "auto", "random")
_FINISH_S = 300


class TrainingSoak(Soak):
    server, on_a_signal = TORCH, "a rank is busy"

    def __init__(self, cluster, kind, seed, gate):
        self.program = ["tests.soak.trainee", kind, str(seed), str(gate)]
        self.epoch, self.modes = 0, Counter()
        self._gate, self._joined, self._run = gate, set(), None
        super().__init__(cluster, seed)
        self.slowest_recovery_s = 0.0  # the start is none

    def _check_reports(self, since):
        """A rank that rests reports nothing, so any rank's window of all ranks speaks for all."""
        for process in self._all_ranks:
            was_killed(process)
            while process.records:
                report = process.records.pop(0)
                if report["event"] == "joined":
                    self._joined.add(process)
                elif report["event"] == "window":
                    self.epoch = max(self.epoch, report["epoch"])
                    self.modes[report["mode"]] += 1
                    is_whole = report["ranks"] == len(self.ranks) and self._joined >= {*self.ranks}
                    if is_whole and report["at"] > since:
                        yield from self.ranks

    def finish(self):
        self._gate.touch()
        first, *others = (rank.wait_for("finished", 1, _FINISH_S) for rank in self.ranks)
        assert all(other == first for other in others), f"the ranks differ: {[first, *others]}"
        assert not (first["miscounted"] or first["steps_left"]), first
        assert [rank.wait() for rank in self.ranks] == [0] * len(self.ranks)


def train_under_faults(kind, seed, most_faults=float("inf"), *, standbys=False):
    with tempfile.TemporaryDirectory() as folder:
        cluster = cluster_in(folder, standbys=standbys)
        with contextlib.closing(cluster):
            run = TrainingSoak(cluster.start(), kind, seed, Path(folder, "gate"))
            while run.epoch < EPOCHS - LAST_EPOCHS - 1 and run.faults.total() < most_faults:
                run.burst()
            run.finish()
    cluster.assert_no_internal_errors()
    return run


def soak(seconds, least_faults, seed=0):
    """One training after another, and at least one of each kind. Every other has standbys."""
    started, runs, faults = time.monotonic(), [], Counter()
    for kind in itertools.cycle(KINDS):
        runs.append(train_under_faults(kind, seed + len(runs), standbys=len(runs) % 2 == 1))
        faults += runs[-1].faults
        elapsed = time.monotonic() - started
        if elapsed >= seconds and faults.total() >= least_faults and len(runs) >= len(KINDS):
            break
    take_overs = sum(len(run.terms) - 1 for run in runs)
    assert take_overs, "no standby took over"
    return {
        "seconds": round(elapsed),
        "trainings": len(runs),
        "faults": faults.total(),
        "take-overs": take_overs,
        "by kind": dict(faults),
        "windows that a rank trained in": dict(sum((run.modes for run in runs), Counter())),
        "slowest recovery, in seconds": round(max(run.slowest_recovery_s for run in runs), 1),
    }
