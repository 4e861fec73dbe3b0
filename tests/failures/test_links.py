import re
import subprocess
import sys
import time

import numpy as np
import pytest

from flodl_py import EvictedError
from tests.harness.cluster import in_background
from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import FLODL, ROOT, Process
from tests.harness.remote import Remote, everywhere

needs_namespaces = pytest.mark.skipif(not namespaces_work(), reason="needs root and iproute2")
SHARED = {"FLODL_SALT": "ab" * 16, "FLODL_NET_TIMEOUT_SCALE": "2"}


def begin_average(groups):
    values = [np.full(3_000_000, 2.0 * group.rank) for group in groups]
    return values, [in_background(g.average, [v]) for g, v in zip(groups, values, strict=True)]


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_link_that_is_dead_one_way_drops_its_host_which_is_told_later(cluster, direction):
    started = cluster([1, 1], proxied=True, scale=0.4)
    groups, link = started.connect_all(), getattr(started.proxies[1], direction)
    link.hold_after(2_000_000)
    values, calls = begin_average(groups)
    assert calls[0].result(60).ranks == (0,)
    link.release()
    assert isinstance(calls[1].exception(60), EvictedError)
    assert (set(values[0]), set(values[1])) == ({0}, {2})


def test_a_connection_that_is_reset_in_mid_round_costs_only_a_retry(cluster):
    started = cluster([1, 1], proxied=True, scale=20)
    groups, proxy = started.connect_all(), started.proxies[1]
    proxy.up.after(2_000_000, lambda rest: proxy.cut() or rest)
    values, calls = begin_average(groups)
    assert [(call.result(60).number, call.result().ranks) for call in calls] == [(1, (0, 1))] * 2
    assert set(values[0]) == set(values[1]) == {1}
    started.controller.wait_for("relay reconnected")


@pytest.fixture
def two_hosts():
    """Starts commands on two hosts, the first of which runs a controller and each a relay."""
    processes = []
    with Network(2) as network:

        def start(host, command=None, **env):
            prefix, env = network.on(host), SHARED | env
            processes.append(Process([*prefix, *command], env) if command else Remote(env, prefix))
            return processes[-1]

        controller = start(0, [*FLODL, "controller", "--world-size", 2])
        for host in range(2):
            flags = ["--controller", f"{network.addresses[0]}:1337", *["--dial-only"] * host]
            start(host, [*FLODL, "relay", *flags])
        try:
            yield network, controller, start
        finally:
            for process in processes:
                process.kill()
                print(*process.lines, sep="\n")  # shown if the test has failed


@needs_namespaces
@pytest.mark.slow
def test_a_cable_that_is_pulled_and_put_back_within_the_deadline_costs_only_the_time(two_hosts):
    network, controller, start = two_hosts
    ranks = [start(host, FLODL_RELAY="127.0.0.1:1341", RANK=str(host)) for host in range(2)]
    everywhere(ranks, "g = flodl_py.connect(); g.barrier()")
    network.plug(1, False)
    for rank in ranks:
        rank.begin("x = np.full(1000, 2.0 * g.rank); g.average([x]).ranks, x[0]")
    # By now TCP has backed off, and its own next try would come after the 10 s deadline.
    time.sleep(7)
    network.plug(1, True)
    assert [rank.finish() for rank in ranks] == [[[0, 1], 1]] * 2
    assert not controller.events("rank lost")


@needs_namespaces
@pytest.mark.slow
def test_the_example_trains_across_separately_started_daemons_on_two_hosts(two_hosts):
    _, _, start = two_hosts
    script = [
        sys.executable,
        ROOT / "examples/train_lm.py",
        "--epochs",
        2,
        "--text",
        ROOT / "docs/api.md",
    ]
    ranks = [
        start(host, script, FLODL_RELAY="127.0.0.1:1341", OMP_NUM_THREADS="1") for host in range(2)
    ]
    assert [rank.wait(150) for rank in ranks] == [0, 0]
    output = "\n".join(line for rank in ranks for line in rank.lines)
    first, last = re.search(r"validation loss (\S+) -> (\S+),", output).groups()
    assert float(last) < 0.7 * float(first)
    one, other = re.findall(r"weights sha256 (\w+)", output)
    assert one == other


@needs_namespaces
def test_a_host_that_can_only_dial_one_port_joins_late_whatever_its_name_resolves_to(two_hosts):
    network, controller, start = two_hosts
    relay = {"FLODL_RELAY": "127.0.0.1:1341"}
    early = [start(0, **relay) for _ in range(2)]
    everywhere(early, "g = flodl_py.connect()")
    rename = ["unshare", "--uts", "sh", "-c", 'hostname no-such-host.invalid && exec "$@"', "sh"]
    flags = [
        "--controller",
        f"{network.addresses[0]}:1337",
        "--listen",
        "127.0.0.1:1500",
        "--dial-only",
    ]
    start(1, [*rename, *FLODL, "relay", *flags])
    late = start(1, FLODL_RELAY="127.0.0.1:1500")
    late.begin("g = flodl_py.connect()")
    controller.wait_for("relay connected", host="no-such-host.invalid")
    controller.wait_for("rank waits for admit()")
    everywhere(early, "g.admit().ranks")
    late.finish()
    assert everywhere([*early, late], "g.average([np.ones(1)]).ranks") == [[0, 1, 2]] * 3
    listening = subprocess.check_output([*network.on(1), "ss", "-Hltn"], text=True).splitlines()
    assert listening
    assert all("127.0.0.1:" in line for line in listening)
