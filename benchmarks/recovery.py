"""How long the survivors wait for their next round after each kind of failure.

Four ranks on two hosts average 1 MiB without pause, with the default deadlines. The clock runs from
the signal (or from starting the controller again) until every survivor has finished a round that
has no victim in it. Every result is checked.

The last rows train on three hosts in namespaces, with exact steps, and two of the hosts stand by.
Their clock runs until a survivor has ended a window.
"""

import contextlib
import signal
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks.report import Table, ms
from flodl_py._base.deadlines import Deadlines
from tests.failures.three_hosts import ThreeHosts
from tests.harness.cluster import Cluster
from tests.harness.namespaces import namespaces_work
from tests.harness.processes import FLODL, Process, is_gone, wait_until

TRIALS = 3
STUBBORN = """
import signal, time, flodl_py
group = flodl_py.connect()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("ready")
time.sleep(60)
"""
LOOP = """
import time
x, rounds = np.empty(1 << 18, np.float32), []
told = []
signal.signal(signal.SIGUSR1, lambda *_: told.append(True))
while True:
    x[:] = g.rank
    started = time.monotonic()
    done = g.average([x], weight=2 if told else 1)
    rounds.append((time.monotonic(), done.ranks))
    if len(rounds) == 50:
        print("running", flush=True)
    if done.mass > len(done.ranks):
        break
    assert (x == np.float32(sum(done.ranks) / len(done.ranks))).all()
    if len(rounds) > 50 and (len(done.ranks) < 4 or rounds[-1][0] - started > 1):
        print("recovered", flush=True)
rounds
"""


def recovery_seconds(victim: str, number: signal.Signals) -> float:
    with (
        tempfile.TemporaryDirectory() as state,
        contextlib.closing(Cluster([2, 2], flags=["--state", state])) as cluster,
    ):
        ranks = cluster.start().remotes()
        for rank in ranks:
            rank.begin(LOOP)
        ranks[0].wait_for_text("running")
        victims, survivors = {
            "rank": (ranks[3:], ranks[:3]),
            "relay": (cluster.relays[1:], ranks[:2]),
            "host": ([cluster.relays[1], *ranks[2:]], ranks[:2]),
            "controller": ([cluster.controller], ranks),
        }[victim]
        struck = time.monotonic()
        for process in victims:
            process.signal(number)
        if victim == "controller":
            time.sleep(2)  # the outage
            struck = time.monotonic()
            cluster.start_controller()
        for rank in survivors:
            rank.wait_for_text("recovered")
        ranks[0].signal(signal.SIGUSR1)
        return max(
            min(end for end, who in rank.finish() if end > struck and len(who) == len(survivors))
            - struck
            for rank in survivors
        )


def training_seconds(failure: str) -> float:
    with tempfile.TemporaryDirectory() as folder, ThreeHosts(Path(folder)) as hosts:
        if failure == "frozen rank":
            return hosts.seconds_to_leave_out(2)
        cut_off = partial(hosts.network.plug, 0, False)
        return hosts.seconds_to_train_on(cut_off if failure == "cut off" else hosts.controller.kill)


def cleanup_seconds() -> float:
    """From kill -9 of a launcher until all that it started has gone. Its ranks ignore SIGTERM."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(STUBBORN)
        script.flush()
        launcher = Process([*FLODL, "run", "-n", 2, script.name])
        launcher.wait_for_text("ready", count=2)
    family = psutil.Process(launcher.pid).children(recursive=True)
    struck = time.monotonic()
    launcher.kill()
    wait_until(lambda: all(map(is_gone, family)), "all have gone")
    return time.monotonic() - struck


if __name__ == "__main__":
    table = Table("Failure", "Median", f"Worst of {TRIALS}", "Target")
    frozen_s = Deadlines().silence_s + 1
    in_training = (
        ("a frozen rank, in a training", partial(training_seconds, "frozen rank"), 1.5),
        ("kill -9 of the controller, with standbys", partial(training_seconds, "killed"), 2),
        ("the controller's host cut off, with standbys", partial(training_seconds, "cut off"), 10),
    )
    for name, trial, target_s in (
        ("kill -9 of a rank", partial(recovery_seconds, "rank", signal.SIGKILL), 0.25),
        ("kill -9 of a relay", partial(recovery_seconds, "relay", signal.SIGKILL), 0.25),
        ("kill -9 of a whole host", partial(recovery_seconds, "host", signal.SIGKILL), 0.25),
        ("a frozen rank", partial(recovery_seconds, "rank", signal.SIGSTOP), frozen_s),
        ("a frozen host", partial(recovery_seconds, "host", signal.SIGSTOP), frozen_s),
        (
            "the controller, from its restart",
            partial(recovery_seconds, "controller", signal.SIGKILL),
            3,
        ),
        ("kill -9 of a launcher, until its children are gone", cleanup_seconds, 5),
        *(in_training if namespaces_work() else ()),
    ):
        trials = [trial() for _ in range(TRIALS)]
        cells = (ms(statistics.median(trials)), ms(max(trials)), ms(target_s))
        table.row(name, *cells, met=max(trials) <= target_s)
    sys.exit(table.missed)
