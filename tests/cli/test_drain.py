"""`flodl drain` and `flodl stop`."""

import json

import numpy as np
import pytest

import flodl_py
from tests.harness.cluster import in_background
from tests.harness.forkserver import NO_TORCH
from tests.harness.processes import FLODL, ROOT, Process, flodl
from tests.status.kit import STATUS, overview_when, url_of
from tests.training.kit import counted_once

TRAINEE = ROOT / "tests" / "status" / "trainee.py"
TRAIN = """
import json, sys
from tests.training.kit import Gate, Tallying, report_windows
rank = Tallying(6000).train(report_windows(Gate(sys.argv[1])))
open(sys.argv[2], "w").write(json.dumps(rank.model.sums.tolist()))
"""


def ask(daemons, *command):
    return flodl(*command, "--controller", daemons.address, env=daemons.env)


def launch(daemons, name, *arguments):
    flags = ["--controller", daemons.address, "--name", name, "--max-restarts", 3]
    return Process([*FLODL, "run", *flags, *arguments], daemons.env, NO_TORCH)


@pytest.mark.slow
def test_a_drain_a_stop_and_a_resume_count_each_sample_once(cluster, tmp_path):
    daemons = cluster([2], flags=["--state", tmp_path / "state"])
    (tmp_path / "train.py").write_text(TRAIN)
    script = [tmp_path / name for name in ("train.py", "gate", "sums")]
    with launch(daemons, "north", *script) as north, launch(daemons, "south", *script) as south:
        south.wait_for_text('"window"', 3)
        drained = ask(daemons, "drain", "south")
        assert drained.stdout == "1 rank left. The run goes on with 1 rank.\n"
        assert south.wait() == 0
        north.wait_for_text('"window"', 1 + sum('"window"' in line for line in north.lines))
        stopped = ask(daemons, "stop")
        assert f"The same command resumes from {tmp_path / 'state'}" in stopped.stdout
        assert north.wait() == 0
    assert not daemons.controller.events("rank lost")
    assert not script[2].exists()

    script[1].touch()
    with launch(daemons, "south", "-n", 2, *script) as again:
        again.wait_for_text("resumed from a checkpoint")
        assert again.wait() == 0
    assert counted_once(json.loads(script[2].read_text())) == (list(range(6000)), [])


@pytest.mark.slow
def test_a_drain_that_the_ranks_have_not_heard_of_outlives_the_controller(cluster, tmp_path):
    daemons, hold = cluster([2], flags=["--state", tmp_path / "state", *STATUS]), tmp_path / "hold"
    script = [TRAINEE, 0.01, "name", hold, "sync"]
    with launch(daemons, "north", *script) as north, launch(daemons, "south", *script) as south:
        url = url_of(daemons.controller)
        overview_when(url, lambda o: o["epoch"], "both train")
        hold.touch()  # so that no round can tell of the drain
        overview_when(url, lambda o: o["at"] > o["rounds"][-1]["at"] + 1, "both are held")
        draining = in_background(ask, daemons, "drain", "south")
        daemons.controller.wait_for("draining")
        daemons.controller.kill()
        assert draining.result(60).returncode != 0
        assert south.popen.poll() is None
        daemons.start_controller()
        hold.unlink()
        assert south.wait() == 0
        left = overview_when(url, lambda o: "left" in [r["state"] for r in o["ranks"]], "it left")
        assert {r["host"]: r["state"] == "left" for r in left["ranks"]} == {
            "north": False,
            "south": True,
        }
        overview_when(url, lambda o: o["epoch"] > left["epoch"], "the other trains on")
        assert not (north.events("rank failed") or south.events("rank failed"))


def test_a_rank_that_only_averages_is_told_why_and_may_come_back(cluster):
    daemons = cluster([1, 1])
    stays, goes = daemons.connect_all()
    values = np.ones(3)
    waiting = in_background(goes.average, [values])
    assert ask(daemons, "drain", "h1").returncode == 0
    with pytest.raises(flodl_py.EvictedError, match="flodl drain"):
        waiting.result(60)
    assert stays.average([values]).ranks == (0,)

    back = in_background(daemons.connect, 1)
    daemons.controller.wait_for("rank waits for admit()")
    assert stays.admit().ranks == (0, 1)
    assert back.result(60).rank == 1


def test_a_launcher_does_not_restart_what_was_stopped(cluster, tmp_path):
    daemons = cluster([2], flags=STATUS)  # so the run never forms
    (tmp_path / "wait.py").write_text("import flodl_py\nprint('started')\nflodl_py.connect()")
    with launch(daemons, "north", tmp_path / "wait.py") as launcher:
        overview_when(url_of(daemons.controller), lambda o: o["ranks"], "the rank has joined")
        assert "1 rank left" in ask(daemons, "stop").stdout
        assert launcher.wait() == 1
    assert launcher.lines.count("[rank 0] started") == 1


def test_a_rank_that_is_still_starting_is_turned_away(cluster, tmp_path):
    daemons = cluster([1])
    script, go = tmp_path / "slow.py", tmp_path / "go"
    script.write_text(
        "import os, sys, time, flodl_py\nprint('started')\n"
        "while not os.path.exists(sys.argv[1]): time.sleep(0.01)\nflodl_py.connect()"
    )
    with launch(daemons, "north", script, go) as launcher:
        launcher.wait_for_text("started")
        assert ask(daemons, "stop").stdout == "1 rank that had not joined will not be let in.\n"
        go.touch()
        assert launcher.wait() == 1
    assert not daemons.controller.events("run formed")


def test_a_rank_that_has_left_and_is_yet_to_exit_is_not_said_to_be_turned_away(cluster, tmp_path):
    daemons = cluster([1])
    (tmp_path / "left.py").write_text(
        "import signal, flodl_py\nflodl_py.connect().close()\nsignal.pause()"
    )
    with launch(daemons, "north", tmp_path / "left.py"):
        daemons.controller.wait_for("run ended")
        assert ask(daemons, "stop").stdout == "No rank is running.\n"


def test_with_nothing_to_drain_it_says_so(cluster):
    daemons = cluster([1, 1])
    unknown = ask(daemons, "drain", "h2")
    assert (unknown.returncode, unknown.stderr) == (
        2,
        "flodl: The controller knows no host 'h2'. It knows 'h0', 'h1'.\n",
    )
    assert ask(daemons, "drain", "h1").stdout == "No rank is running on 'h1'.\n"
    assert ask(daemons, "stop").stdout == "No rank is running.\n"
    assert [group.rank for group in daemons.connect_all()] == [0, 1]
