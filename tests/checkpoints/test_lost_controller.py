"""A training outlives its controller's machine, and a stop waits for its last save."""

import json
import signal

import pytest
import safetensors.torch

from flodl_py._client.connecting import find_destination
from flodl_py._controller.checkpoints import CheckpointStore
from tests.checkpoints.test_store import put
from tests.harness.cluster import in_background
from tests.harness.forkserver import NO_TORCH, TORCH
from tests.harness.processes import FLODL, Process, flodl, pasted, wait_until
from tests.harness.remote import Remote, RemoteError
from tests.training.kit import Gate, Tallying, counted_once

SAVED = "saved the state on this rank's own disk"
SCRIPT = """
import sys
from tests.training.kit import *
torch.set_num_threads(1)
if seconds := float(sys.argv[2]):
    from flodl_py._training.spool import Spool
    append = Spool.append
    Spool.append = lambda *given: time.sleep(seconds) or append(*given)  # a slow disk
rank = Tallying(2000, policy="sync").train(report_windows(Gate(sys.argv[1])))
"""


@pytest.fixture
def own_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_RESCUE_DIR", str(tmp_path / "own disk"))
    return tmp_path / "own disk"


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "train.py").write_text(SCRIPT)
    return path


def counted_in(state, *flags):
    done = flodl("export", state, state / "out", *flags)
    assert done.returncode == 0, done.stderr
    once, more = counted_once(safetensors.torch.load_file(state / "out")["sums"])
    assert not more
    return once


def test_flodl_stop_without_a_state_folder_prints_what_goes_on(host, own_disk, gate):
    daemons, rank = host(1), Tallying(4000, policy="sync")
    training = in_background(rank.train, gate)
    wait_until(lambda: len(rank.batches) > 2, "it trains")
    stopped = flodl("stop", "--controller", daemons.address, env=daemons.env)
    assert training.exception(60).code == 0
    (folder,) = own_disk.iterdir()
    assert folder.name in stopped.stdout and "On its host, run: " in stopped.stdout
    assert counted_in(folder) == sorted(index for batch in rank.batches for index in batch)


@pytest.mark.slow
def test_the_command_that_flodl_stop_prints_finishes_the_run(cluster, own_disk, gate, script):
    hosts = cluster([2])
    environment = hosts.env | {"FLODL_CONTROLLER": hosts.address}
    with Process([*FLODL, "run", "-n", 2, script, gate.path, 0], environment) as launcher:
        launcher.wait_for_text('"window"', 4)
        stopped = flodl("stop", env=environment)
        assert launcher.wait() == 0
    gate.open()
    with Process(pasted(stopped.stdout.partition("run: ")[2]), environment) as again:
        again.wait_for_text("resumed from a checkpoint")
        assert again.wait() == 0
    (folder,) = own_disk.iterdir()
    assert counted_in(folder) == list(range(2000))


@pytest.mark.parametrize("state", ["lost", pytest.param("older", marks=pytest.mark.slow)])
def test_a_survivor_displaces_a_run_that_began_without_it(
    cluster, own_disk, gate, tmp_path, monkeypatch, state
):
    """With another seed, or from an older checkpoint, on the controller's new machine."""
    hosts, folder = cluster([1, 0], flags=["--state", tmp_path / "state"]), tmp_path / "state"
    homes = iter((0, 1))
    monkeypatch.setattr(
        "flodl_py._training.run.find_training_destination",
        lambda: find_destination(
            hosts.relay_addresses[at := next(homes)], at, hosts.salt, trains=True
        ),
    )
    survivor, fresh = (Tallying(800, policy="sync") for _ in range(2))
    trainings = [in_background(survivor.train, gate)]
    wait_until(lambda: survivor.batches, "it trains")
    if state == "older":
        assert flodl("checkpoint", "--controller", hosts.address, env=hosts.env).returncode == 0
    ahead = len(survivor.batches) + 25
    wait_until(lambda: len(survivor.batches) > ahead, "it is ahead")
    hosts.relays[0].signal(signal.SIGSTOP)
    hosts.controller.kill()
    (folder / "controller.json").unlink()
    hosts.start_controller()
    lineage, before = survivor.progress.lineage, len(survivor.batches)

    def let_the_survivor_back(rank):
        if len(rank.batches) == 3:
            hosts.relays[0].signal(signal.SIGCONT)
            wait_until(lambda: len(hosts.controller.events("relay connected")) == 2, "it is back")
        gate()

    trainings.append(in_background(fresh.train, let_the_survivor_back))
    wait_until(lambda: len(survivor.batches) > before + 2, "the survivor trains on")
    gate.open()
    for training in trainings:
        training.result(60).assert_each_counted_once()
    assert fresh.progress.lineage == lineage
    (kept,) = own_disk.iterdir()
    given_way = set(counted_in(kept)).intersection(fresh.batches[0] + fresh.batches[1])
    assert len(given_way) == 8
    assert counted_in(folder) == list(range(800))


def test_a_new_controller_has_ranks_wait_for_the_checkpoint_that_a_standby_brings(
    host, gate, tmp_path
):
    copy, first = tmp_path / "copy", Tallying(400, policy="sync")
    daemons = host(1, flags=["--state", tmp_path / "lost"], states={0: copy})
    training = in_background(first.train, gate)
    wait_until(lambda: len(first.batches) > 2, "it trains")
    assert flodl("stop", "--controller", daemons.address, env=daemons.env).returncode == 0
    assert training.exception(60).code == 0
    daemons.relays[0].wait_for("checkpoint copied")
    daemons.relays[0].signal(signal.SIGTERM)
    assert daemons.relays[0].wait() == 0
    put(CheckpointStore(copy), 1, nbytes=100_000_000, run="bulky")

    host(1, flags=["--state", tmp_path / "new"], states={0: copy})
    second = Tallying(400, policy="sync").train()
    assert second.progress.lineage == first.progress.lineage
    assert len(first.batches) + len(second.batches) == 100
    second.assert_each_counted_once()


def standby_for(daemons, state):
    command = ["relay", "--controller", daemons.address, "--listen", "127.0.0.1:0"]
    return daemons.own(Process([*FLODL, *command, "--state", state], daemons.env, NO_TORCH))


def test_a_standby_copies_every_run(host, tmp_path):
    for samples, run in enumerate(runs := ["a", "b"], 1):
        put(CheckpointStore(tmp_path / "state"), samples, run=run)
    daemons = host(1, flags=["--state", tmp_path / "state"])
    standby_for(daemons, tmp_path / "copy").wait_for("checkpoint copied", 2)
    assert CheckpointStore(tmp_path / "copy").names() == runs


def test_all_are_told_if_a_late_standby_brings_a_history_with_more_work(
    host, gate, tmp_path, capsys
):
    put(CheckpointStore(copy := tmp_path / "copy"), 1, finished=True, run="default")
    daemons, rank = host(1, flags=["--state", tmp_path / "new"]), Tallying(400, policy="sync")
    training = in_background(rank.train, gate)
    wait_until(lambda: len(rank.batches) > 2, "it trains")
    standby = standby_for(daemons, copy)
    daemons.controller.wait_for("checkpoint stored")
    gate.open()
    training.result(60)
    assert "has finished, in" in daemons.controller.wait_for("checkpoint set aside")["why"]
    assert "checkpoint set aside" in capsys.readouterr().err
    assert "export" not in daemons.controller.wait_for("run finished")
    standby.wait_for("checkpoint copied")
    assert counted_in(copy, "--checkpoint", 2) == list(range(400))


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_controller_that_has_gone(host, own_disk, capsys):
    daemons = host(2, scale=0.3)
    ranks = [daemons.own(Remote({}, server=TORCH)) for _ in range(2)]
    for rank in ranks:
        rank.do("from tests.training.kit import *")
        rank.begin("Tallying(40_000, policy='sync').train(report_windows(lambda: None))")
    ranks[0].wait_for("window", 3)
    daemons.controller.signal(signal.SIGSTOP)
    for rank in ranks:
        rank.signal(signal.SIGTERM)
    for rank in ranks:
        with pytest.raises(RemoteError, match="SystemExit: 0"):
            rank.finish()
    assert not [line for rank in ranks for line in rank.lines if "no controller for" in line]
    (folder,) = own_disk.iterdir()  # which both have named
    assert len(counted_in(folder)) >= 3 * 2 * 4

    host(1)
    Tallying(8).train()
    (warning,) = (x for x in capsys.readouterr().err.splitlines() if "this run's work" in x)
    assert str(folder) in warning


@pytest.mark.slow
def test_the_printed_command_finishes_a_run_whose_controllers_host_is_lost(
    cluster, own_disk, gate, script, tmp_path
):
    hosts = cluster([2], flags=["--state", tmp_path / "lost"], scale=0.2)
    command = [*FLODL, "run", "--controller", hosts.address, script, gate.path, 0]
    environment = hosts.env | {"FLODL_CONTROLLER": hosts.address}
    with Process(command, environment) as lost:
        lost.wait_for("listening")  # so that it has rank 0, and is the one that saves
        with Process(command, environment) as survivor:
            survivor.wait_for_text('"window"', 20)
            hosts.controller.kill()
            lost.kill()
            assert survivor.wait() == 1
    saved = json.loads(survivor.wait_for_text(SAVED).removeprefix("[rank 1] "))
    windows = sum('"window"' in line for line in survivor.lines)
    assert saved["samples"] >= windows * 2 * 4
    gate.open()
    with Process(pasted(saved["command"]), environment | {"FLODL_NET_TIMEOUT_SCALE": "1"}) as again:
        assert again.wait() == 0
        assert f'"samples": {saved["samples"]}' in again.wait_for_text("resumed from a checkpoint")
    (folder,) = own_disk.iterdir()
    assert counted_in(folder) == list(range(2000))


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "is_stored"), [([], True), (["--stop-grace", 2], False)])
def test_a_stop_waits_for_a_slow_save_unless_its_grace_is_given(
    gate, script, tmp_path, flags, is_stored
):
    flags = ["-n", 2, "--state", tmp_path / "state", "--checkpoint-every", 3600, *flags]
    with Process([*FLODL, "run", *flags, script, gate.path, 6]) as launcher:
        launcher.wait_for_text('"window"', 4)
        launcher.signal(signal.SIGTERM)
        assert (launcher.wait() == 0) == is_stored
    assert bool(launcher.events("checkpoint stored")) == is_stored
