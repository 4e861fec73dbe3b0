"""Tasks that have srun's variables, and no Slurm."""

import json
import re
import signal
import socket
import sys
import urllib.request
from pathlib import Path

import pytest

from flodl_py._rendezvous.slurm import controller_port
from tests.harness.processes import wait_until
from tests.harness.remote import everywhere
from tests.rendezvous.kit import (
    SUM,
    TRAINS,
    errors_of,
    free_job,
    listening,
    needs_namespaces,
    results,
    succeed,
    task,
)

QUICK = {"FLODL_NET_TIMEOUT_SCALE": "0.1"}


def step(launch, size, env):
    job = free_job()
    return [launch.rank(launch.salt | task(job, rank, size) | env) for rank in range(size)]


def catches_sigterm(process):
    caught = re.search(r"SigCgt:\s+(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def test_a_step_on_one_node_needs_no_torch_and_connects_twice(launch):
    ranks = step(launch, 3, {})
    everywhere(ranks, "g = flodl_py.connect()")
    assert everywhere(ranks, SUM) == [[0, 6], [1, 6], [2, 6]]
    (daemon,) = launch.host_daemons()
    assert {address.ip for address in listening(daemon)} == {"127.0.0.1"}
    assert launch.salt["FLODL_SALT"] not in " ".join(daemon.cmdline())

    daemon.send_signal(signal.SIGTERM)  # as Slurm sends it to all, while ranks finish their window
    wait_until(lambda: any("stopping after" in x for r in ranks for x in r.lines), "it is heard")
    daemon.send_signal(signal.SIGTERM)  # and it may send it twice
    everywhere(ranks, "g.close()")
    everywhere(ranks, "g = flodl_py.connect()")
    assert everywhere(ranks, SUM) == [[0, 6], [1, 6], [2, 6]] and launch.host_daemons() == [daemon]
    assert everywhere(ranks, "import sys; 'torch' in sys.modules") == [False] * 3


@needs_namespaces
def test_a_step_on_two_nodes_outlives_the_first_nodes_tasks(launch, network):
    ranks = [
        launch.rank(launch.salt | task(7, rank, 3, "10.213.0.[1-2]", node), network.on(node))
        for rank, node in enumerate([0, 1, 1])
    ]
    everywhere(ranks, "g = flodl_py.connect()")
    assert everywhere(ranks, SUM) == [[0, 6], [1, 6], [2, 6]] and len(launch.host_daemons()) == 2
    ranks[0].kill()
    assert everywhere(ranks[1:], SUM) == [[1, 5], [2, 5]]


@pytest.mark.slow
def test_a_host_daemon_whose_log_nobody_reads_goes_on(launch):
    ranks = step(launch, 2, {"FLODL_LOG_LEVEL": "info"})
    everywhere(ranks, "out, into = os.pipe(); os.dup2(into, 2); os.close(out)")
    everywhere(ranks, "g = flodl_py.connect()")
    assert everywhere(ranks, SUM) == [[0, 3], [1, 3]]


def test_a_bad_folder_reaches_every_task(launch, tmp_path):
    (tmp_path / "file").touch()
    for text in errors_of(step(launch, 2, {"FLODL_STATE": str(tmp_path / "file")})):
        assert text.startswith("ConfigError: Cannot use") and "Check FLODL_STATE" in text


@pytest.mark.slow
def test_a_port_in_use_is_named(launch):
    job = free_job()
    with socket.create_server(("127.0.0.1", port := controller_port(job, 0))):
        (text,) = errors_of([launch.rank(launch.salt | task(job, 0, 2) | QUICK)])
    assert f"port {port} is already in use" in text and "FLODL_CONTROLLER" in text


@pytest.mark.slow
def test_one_task_gets_a_controller_for_its_status_and_a_taken_address_is_named(launch):
    (rank,) = step(launch, 1, {"FLODL_STATUS": "127.0.0.1:0"})
    rank.do("g = flodl_py.connect()")
    url = rank.wait_for("serving the status")["url"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}status.json") as page:
        assert json.load(page)["world_size"] == 1
    (text,) = errors_of(step(launch, 1, QUICK | {"FLODL_STATUS": url.split("/")[2]}))
    assert "already in use" in text and "FLODL_STATUS" in text


@pytest.mark.slow
def test_a_folder_is_waited_for_while_the_last_host_daemon_ends_but_not_for_ever(launch, tmp_path):
    state = {"FLODL_STATE": str(tmp_path / "state")}
    (old,) = step(launch, 1, state)
    old.do("g = flodl_py.connect()")
    (daemon,) = launch.host_daemons()
    (text,) = errors_of(step(launch, 1, state | QUICK))
    assert "another controller is using it" in text
    wait_until(lambda: launch.host_daemons() == [daemon], "the refused host daemon has ended")

    (new,) = step(launch, 1, state)
    new.begin("flodl_py.connect().members")
    (waiting,) = wait_until(lambda: set(launch.host_daemons()) - {daemon}, "the next has started")
    wait_until(lambda: catches_sigterm(waiting), "it is about to ask for the folder")
    old.kill()
    assert new.finish() == [0]


@pytest.mark.slow
@needs_namespaces
def test_a_training_survives_the_host_daemon_that_holds_its_controller(launch, network, tmp_path):
    env = launch.salt | {"GATE": str(tmp_path / "gate"), "FLODL_STATE": str(tmp_path / "state")}
    tasks = [
        launch.start(
            [*network.on(node), sys.executable, TRAINS],
            env | task(7, node, 2, "10.213.0.[1-2]", node),
        )
        for node in range(2)
    ]
    for each in tasks:
        each.wait_for("at the gate")
    (daemon,) = [daemon for daemon in launch.host_daemons() if daemon.ppid() == tasks[0].pid]
    daemon.kill()
    (tmp_path / "gate").touch()
    succeed(*tasks)
    assert results(*tasks)[0]["epochs"][-1] == 4
