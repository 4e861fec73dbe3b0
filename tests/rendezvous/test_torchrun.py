"""`connect` and `join` under real torchrun."""

import pytest

from tests.rendezvous.kit import LONGEST_S, TORCHRUN, TRAINS, needs_namespaces, results, succeed

pytestmark = [needs_namespaces, pytest.mark.timeout(600)]

SUMS = """
import os, numpy as np, flodl_py
for _ in range(2):
    with flodl_py.connect() as group:
        group.all_reduce([total := np.array(group.rank + 1)])
        assert group.rank == int(os.environ["RANK"])
    os.write(1, b"summed %d\\n" % total)
"""


@pytest.fixture
def sums(tmp_path):
    (script := tmp_path / "sums.py").write_text(SUMS)
    return script


def on_one_node(network, node, ranks, *arguments):
    return [*network.on(node), *TORCHRUN, "--nproc-per-node", ranks, *arguments]


def on_two_nodes(launch, network, ranks, script):
    flags = ["--nnodes", 2, "--master-addr", network.addresses[0], "--node-rank"]
    return [launch.start(on_one_node(network, n, ranks, *flags, n, script)) for n in range(2)]


def test_numpy_ranks_connect_twice_on_one_node(network, launch, sums):
    succeed(node := launch.start(on_one_node(network, 0, 2, sums)))
    assert node.lines.count("summed 3") == 4


@pytest.mark.slow
def test_numpy_ranks_connect_on_two_nodes(network, launch, sums):
    succeed(*(nodes := on_two_nodes(launch, network, 2, sums)))
    assert [node.lines.count("summed 10") for node in nodes] == [4, 4]


@pytest.mark.slow
def test_a_training_on_two_nodes(network, launch):
    succeed(*(nodes := on_two_nodes(launch, network, 1, TRAINS)))
    assert [result["rank"] for result in results(*nodes)] == [0, 1]


@pytest.mark.slow
def test_two_torchruns_that_each_count_from_0_join_one_training(network, launch):
    env = launch.controller(3, network.addresses[0], network.on(0))
    nodes = [launch.start(on_one_node(network, n, 2 - n, TRAINS), env) for n in range(2)]
    succeed(*nodes)
    assert [result["rank"] for result in results(*nodes)] == [0, 1, 2]


@pytest.mark.slow
def test_a_training_resumes_after_a_restart_and_is_refused_once_finished(network, launch, tmp_path):
    env = {"FLODL_STATE": str(tmp_path / "state"), "CRASH_ONCE": "1"}
    succeed(node := launch.start(on_one_node(network, 0, 2, "--max-restarts", 1, TRAINS), env))
    assert [result["epochs"] for result in results(node)] == [[2, 3, 4]] * 2
    assert node.events("resumed from a checkpoint")

    again = launch.start(on_one_node(network, 0, 2, TRAINS), env)
    assert again.wait(LONGEST_S) == 1
    assert any("ConfigError: The run 'default' has finished" in line for line in again.lines)
