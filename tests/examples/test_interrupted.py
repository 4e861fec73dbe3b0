"""Whole scripts under `policy="auto"`, through a kill and a resume, against the same alone."""

import signal
import sys

import pytest

from tests.harness.processes import ROOT, Process

LONG_S = 400
# The first rank to come to so many steps is killed, and the other is drained as many later.
RUNNER = """
import itertools, os, runpy, signal, sys
from pathlib import Path
from torch.optim.optimizer import register_optimizer_step_post_hook

script, mark, steps, count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), itertools.count(1)

def after_step(*_):
    if (step := next(count)) == steps and not mark.exists():
        try:
            mark.mkdir()
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)
    if step == 2 * steps:
        os.kill(os.getpid(), signal.SIGTERM)

register_optimizer_step_post_hook(after_step)
sys.argv = [script]
runpy.run_path(script, run_name="__main__")
"""


def final_loss(process):
    assert process.wait(LONG_S) == 0, "\n".join(process.lines[-40:])
    [line] = (line for line in process.lines if line.startswith("final loss"))
    return float(line.split()[-1])


@pytest.mark.slow
@pytest.mark.timeout(3 * LONG_S)
@pytest.mark.parametrize(  # twelve seeds of the GAN alone span 0.043 to 0.117
    ("script", "steps", "margin"),
    [("examples/train_gpt.py", 120, 0.05), ("tests/examples/gan.py", 700, 0.1)],
)
def test_it_ends_at_the_loss_that_it_reaches_alone(cluster, tmp_path, script, steps, margin):
    hosts = cluster([1, 1], flags=["--state", tmp_path / "state"])

    def start(rank, steps):
        command = [sys.executable, "-c", RUNNER, ROOT / script, tmp_path / "killed", steps]
        env = {} if rank is None else hosts.env | {"FLODL_RELAY": hosts.relay_of(rank)}
        return hosts.own(Process(command, env | {"OMP_NUM_THREADS": "1"}))

    ranks = [start(rank, steps) for rank in range(2)]
    assert sorted(rank.wait(LONG_S) for rank in ranks) == [-signal.SIGKILL, 0]
    hosts.controller.wait_for("run ended")
    ranks = [start(rank, 0) for rank in range(2)]
    ours, theirs = map(final_loss, ranks)
    assert any(rank.events("resumed from a checkpoint") for rank in ranks)
    alone = final_loss(start(None, 0))
    chosen = [each["strategy"] for rank in ranks for each in rank.events("strategy chosen")]
    print(f"{script}: {alone} alone, and {ours} on two ranks, by {chosen}")
    assert ours == theirs
    assert ours < alone + margin
