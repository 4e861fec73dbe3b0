"""Rounds on links so slow that a queue of a few packets shows."""

import contextlib
import secrets
import signal

import pytest

from tests.harness.forkserver import FRESH
from tests.harness.namespaces import Network, delay_works
from tests.harness.processes import FLODL, Process
from tests.harness.remote import Remote, everywhere

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not delay_works(), reason="needs root, iproute2 and /dev/net/tun"),
]

TIMED = """
import threading, time
def timed_average(count, done=False):
    values, began = np.full(count, done, np.float32), time.monotonic()
    g.average([values])
    return time.monotonic() - began, values[0] == 1
def until_all(is_done, count):
    seconds, over = [], False
    while not over:
        took, over = timed_average(count, is_done())
        seconds.append(took)
    return seconds
g = flodl_py.connect()
"""


class Hosts(contextlib.ExitStack):
    def start(self, network, count, route="auto"):
        self.network = self.enter_context(network)
        self.env = {"FLODL_SALT": secrets.token_hex(16), "FLODL_STATUS": "off"}
        self.address = f"{network.addresses[0]}:1337"
        flags = ["--world-size", count, "--listen", self.address, "--route", route]
        self.controller = self._daemon(0, "controller", *flags)
        self.ranks = []
        for host, relay in enumerate([self.relay(host) for host in range(count)]):
            env = {"RANK": str(host), "FLODL_RELAY": relay.wait_for("listening")["address"]}
            self.ranks.append(self.enter_context(Remote(self.env | env, network.on(host), FRESH)))
        everywhere(self.ranks, TIMED)

    def relay(self, host):
        flags = ["--controller", self.address, "--listen", "127.0.0.1:0", "--name", f"h{host}"]
        return self._daemon(host, "relay", *flags)

    def _daemon(self, host, *arguments):
        return self.enter_context(Process([*self.network.on(host), *FLODL, *arguments], self.env))


@pytest.fixture
def hosts():
    with Hosts() as made:
        yield made


@pytest.mark.parametrize(("route", "payloads"), [("auto", 1.5), ("star", 3)])
def test_four_hosts_at_one_megabit_take_about_their_bytes_time(hosts, route, payloads):
    hosts.start(Network(4, 1, burst_kib=4), 4, route)
    seconds, *_ = everywhere(hosts.ranks, "[timed_average(17_500)[0] for _ in range(6)]")
    least_s = payloads * 70_000 * 8e-6
    assert min(seconds) < 1.4 * least_s
    assert max(seconds[1:]) < 1.4 * least_s + 1.2  # it may wait for one measurement
    assert not hosts.controller.events("retrying the round")
    measured = [each["mbit_per_s"] for each in hosts.controller.events("link measured")]
    assert 0.7 <= min(measured) <= max(measured) <= 1


@pytest.mark.parametrize("route", ["auto", "star"])
def test_a_small_round_passes_a_subgroups_large_broadcast(hosts, route):
    hosts.start(Network(3, 20, round_trip_ms=40, burst_kib=4), 3, route)
    code = """
pair, large = g.subgroup([1, 2]), np.full(8 << 20, g.rank, np.uint8)
copying = threading.Thread(target=lambda: pair and pair.broadcast([large], root=1))
copying.start()
until_all(lambda: not copying.is_alive(), 100), large.min()
"""
    (seconds, _), _, (_, received) = everywhere(hosts.ranks, code)
    assert received == 1
    assert len(seconds) > 5
    assert max(seconds) < 0.9


def test_a_new_hosts_measurement_holds_the_others_for_only_about_a_second(hosts):
    hosts.start(Network(3, 20, round_trip_ms=100, burst_kib=4), 2)
    usual_s, *_ = everywhere(hosts.ranks, "min(timed_average(50_000)[0] for _ in range(3))")
    for rank in hosts.ranks:
        rank.do(
            "stop = threading.Event(); _ = signal.signal(signal.SIGUSR1, lambda *_: stop.set())"
        )
        rank.begin("until_all(stop.is_set, 50_000)")
    hosts.relay(2)
    assert hosts.controller.wait_for("link measured", host="h2")["mbit_per_s"] > 10
    for rank in hosts.ranks:
        rank.signal(signal.SIGUSR1)
    assert max(hosts.ranks[0].finish()) < usual_s + 1.2
