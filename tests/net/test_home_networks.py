"""Runs behind a NAT, through a proxy that resets, and on a host whose address changes."""

import contextlib
import json
import platform
import shlex
import shutil
import time

import numpy as np
import pytest

from flodl_py._cli import own_addresses
from flodl_py._net.address import Address
from tests.harness.cluster import each
from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import FLODL, Process, wait_until

needs_namespaces = pytest.mark.skipif(
    not (namespaces_work() and shutil.which("nft")), reason="needs root, iproute2 and nftables"
)

ROUNDS = """
import json, numpy as np, flodl_py
with flodl_py.connect() as group:
    while True:
        values = np.full(200_000, 2.0 * group.rank)
        ranks = group.average([values]).ranks
        print(json.dumps([ranks, values.min(), values.max()]))
"""


class Home:
    """Two machines, each with a config folder of its own. The first has the controller."""

    def __init__(self, network, folder, stack):
        self.network, self._folder, self._stack = network, folder, stack
        self.machines = [network.on(0), network.on(1)]
        self.address = f"{network.addresses[0]}:1337"

    def start(self, machine, *arguments):
        env = {name: str(self._folder / str(machine)) for name in ("XDG_CONFIG_HOME", "HOME")}
        process = Process([*self.machines[machine], *FLODL, *arguments], env)
        return self._stack.enter_context(process)

    def output(self, machine, *arguments):
        process = self.start(machine, *arguments)
        assert process.wait() == 0, process.lines
        return process.lines

    def serve(self):
        self.controller = self.start(0, "controller", "--world-size", 2, "--status", "off")
        return self.controller.wait_for("run this on each machine")

    def invite(self):
        (line,) = self.output(0, "invite")
        return self.output(1, *shlex.split(line)[1:])

    def launch(self):
        (script := self._folder / "rounds.py").write_text(ROUNDS)
        flags = ["--controller", self.address, script]
        self._launchers = [self.start(n, "run", "--name", f"m{n}", *flags) for n in range(2)]

    def assert_rounds_go_on(self):
        def rounds(launcher):
            return [line.split("] ", 1)[1] for line in launcher.lines if line.startswith("[rank")]

        for launcher in self._launchers:
            launcher.wait_for_text("[rank", len(rounds(launcher)) + 20)
            assert set(rounds(launcher)) == {"[[0, 1], 1.0, 1.0]"}


@pytest.fixture
def home(tmp_path):
    with Network(2) as network, contextlib.ExitStack() as stack:
        yield Home(network, tmp_path, stack)


@needs_namespaces
@pytest.mark.slow
def test_a_machine_behind_a_nat_joins_and_stays_when_the_routers_address_changes(home):
    home.machines[1] = home.network.behind_nat(1)
    home.serve()
    home.invite()
    home.launch()
    home.assert_rounds_go_on()
    peer = home.controller.wait_for("invitation accepted")["peer"]
    assert peer.startswith(f"{home.network.addresses[1]}:")
    home.network.change_address(1)
    home.assert_rounds_go_on()
    home.controller.wait_for("relay reconnected", host="m1")


@needs_namespaces
@pytest.mark.slow
def test_a_machine_whose_address_changes_stays_and_is_dialled_at_the_new_one(home):
    def advertised():
        hosts = json.loads(home.output(0, "status", "--json")[0])["hosts"]
        return next(host["address"] for host in hosts if host["name"] == "m1").split(":")[0]

    home.serve()
    home.invite()
    home.launch()
    home.assert_rounds_go_on()
    home.network.change_address(1)
    home.assert_rounds_go_on()
    wait_until(lambda: advertised() == home.network.addresses[1], "it has moved", 10)


def test_a_proxy_that_resets_and_is_away_for_a_while_evicts_nobody(cluster):
    daemons = cluster([1, 1], proxied=True, scale=2)
    groups, proxy = daemons.connect_all(), daemons.proxies[1]
    proxy.aim_at(None)
    proxy.reset()
    time.sleep(0.6)  # three times what a relay that the controller sees directly may take
    proxy.aim_at(daemons.address)
    daemons.controller.wait_for("relay reconnected", seconds=10)
    assert each(groups, lambda group: group.average([np.ones(9)]).ranks) == [(0, 1)] * 2


@needs_namespaces
@pytest.mark.slow
def test_doctor_and_accept_find_which_of_a_controllers_addresses_answers(home):
    for name, address in (("docker0", "10.213.8.1"), ("tailscale0", "100.64.0.7")):
        home.network.add_interface(0, name, address)
    home.serve()
    listed = [
        (x["address"], x["via"]) for x in home.controller.events("other machines may reach it")
    ]
    assert listed == [("100.64.0.7:1337", "Tailscale"), (home.address, "eth0")]
    assert f"flodl run --controller {home.address}" in home.invite()[-1]
    command = home.controller.wait_for("to see which address answers, run this there")["command"]
    silent, answers = (
        x for x in home.output(1, *shlex.split(command)[1:]) if " address " in x[:15]
    )
    assert "100.64.0.7:1337 does not answer" in silent
    assert answers.endswith(f"answers, so give --controller {home.address}")


@needs_namespaces
@pytest.mark.slow
def test_doctor_does_not_dial_its_own_loopback_for_a_relay_on_the_controllers(home):
    """As on Debian, where a machine's own name stands for 127.0.1.1."""
    home.serve()
    home.invite()
    home.start(0, "relay", "--controller", "127.0.1.1:1337")
    home.controller.wait_for("relay connected")
    findings = "\n".join(home.output(1, "doctor", "--controller", home.address))
    assert "with 1 host" in findings and "cannot dial" not in findings


@pytest.mark.parametrize("host", ["172.28.3.4", "192.168.1.20"], ids=["NAT", "mirrored"])
def test_wsl2s_inner_address_is_not_offered_to_other_machines(monkeypatch, host):
    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    interfaces = [("eth0", host, True), ("tailscale0", "100.64.0.7", False)]
    monkeypatch.setattr(own_addresses, "_interfaces", lambda: interfaces)
    first, second = own_addresses.candidates(Address("0.0.0.0", 1337))
    if host.startswith("172."):
        assert (first.via, second.address.host) == ("Tailscale", platform.node())
        assert f"portproxy add v4tov4 1337 {host} 1337" in second.via
    else:
        assert (first.address.host, second.via) == (host, "Tailscale")
