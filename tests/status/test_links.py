"""What the status says of real links, between network namespaces."""

import contextlib
import json
import secrets
import subprocess
import sys

import pytest

from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import FLODL, PATIENCE_S, Process, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not namespaces_work(), reason="needs root and iproute2"),
]

RANK = """
import time, numpy, flodl_py
group = flodl_py.connect()
for _ in range(1000):
    group.average([numpy.ones(50_000, "f")])
    time.sleep(0.2)
"""
FETCH = """
import http.client
connection = http.client.HTTPConnection("127.0.0.1:1339")
connection.request("GET", "/status.json")
print(connection.getresponse().read().decode())
"""


def test_it_shows_each_links_speed_and_a_host_that_is_cut_off_until_it_is_back():
    rates = {"h1": 100, "h2": 10}
    with (
        Network(3, [None, *rates.values()], burst_kib=32) as network,
        contextlib.ExitStack() as stack,
    ):
        env = {"FLODL_SALT": secrets.token_hex(16), "FLODL_RELAY": "127.0.0.1:1341"}
        controller = ["--controller", f"{network.addresses[0]}:1337"]

        def start(host, *command):
            return stack.enter_context(Process([*network.on(host), *command], env))

        def status_when(condition, what):
            def look():
                command = [*network.on(0), sys.executable, "-c", FETCH]
                status = json.loads(subprocess.check_output(command, timeout=PATIENCE_S))
                hosts = {host["name"]: host for host in status["hosts"]}
                return condition(status, hosts) and status

            return wait_until(look, what)

        def is_measured(_, hosts):
            found = {name: hosts.get(name, {}).get("link_mbit_per_s") or 0 for name in rates}
            return all(rate / 3 < found[name] < rate * 1.5 for name, rate in rates.items())

        flags = ["--world-size", 3, "--status", "127.0.0.1:1339"]
        start(0, *FLODL, "controller", *flags).wait_for("listening")
        for host in range(3):
            start(host, *FLODL, "relay", *controller, "--name", f"h{host}")
            start(host, sys.executable, "-c", RANK)
        status_when(is_measured, "the links are measured")
        status_when(lambda status, _: status["round"] > 1, "rounds run")
        watch = start(2, *FLODL, "status", "--watch", *controller)
        watch.wait_for_text("Running: 3 ranks on 3 hosts")

        network.plug(2, False)
        status_when(lambda status, _: "Host h2 does not answer." in status["warnings"], "it warns")
        cut = status_when(lambda status, _: status["lost_hosts"], "the host is lost")
        assert [(h["name"], "silent" in h["why"]) for h in cut["lost_hosts"]] == [("h2", True)]
        assert {rank["host"] for rank in cut["ranks"] if rank["state"] == "lost"} == {"h2"}
        watch.wait_for_text("The last contact was at")

        network.plug(2, True)
        assert status_when(lambda _, hosts: "h2" in hosts, "it is back")["lost_hosts"] == []
