"""Link probes and routes on links that are slow, far or walled in."""

import shutil
import subprocess

import pytest

from benchmarks.stage import MIB, case, staged
from tests.harness.namespaces import Network, delay_works, namespaces_work

pytestmark = pytest.mark.skipif(not namespaces_work(), reason="needs root and iproute2")


@pytest.mark.parametrize(
    ("slow", "route"), [(10, "mesh"), pytest.param(1, "auto", marks=pytest.mark.slow)]
)
def test_a_slow_link_is_found_and_its_host_owns_nothing(slow, route):
    # At 10 Mbit/s a star costs the same, so a probe's round trip would choose between them.
    cases = [case("flodl int8", 1_000_000, MIB)]
    with (
        Network(3, [100, 100, slow]) as network,
        staged([1] * 3, cases, network=network, route=route) as stage,
    ):
        if slow > 1:  # else it is too slow to measure in time
            assert stage.controller.wait_for("link measured", host="h2")["mbit_per_s"] < 20
        stage.controller.wait_for("route chosen", owners=["h0", "h1"], detoured=[])


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
@pytest.mark.slow
def test_a_host_that_reaches_only_the_controller_takes_part_in_the_others_mesh():
    rules = """table inet wall {
        chain out { type filter hook output priority 0; oif eth0 tcp dport != 1337 drop; }
    }"""
    with Network(3) as network:
        subprocess.run([*network.on(2), "nft", "-f", "-"], input=rules, text=True, check=True)
        cases = [case("flodl", 150, MIB)]  # a rank exits on a wrong mean
        with staged([1] * 3, cases, network=network, route="mesh") as stage:
            stage.controller.wait_for("route chosen", route="mesh", detoured=["h2"])
            assert stage.medians()


@pytest.mark.skipif(not delay_works(), reason="needs /dev/net/tun")
@pytest.mark.slow
def test_nobody_is_taken_for_dead_behind_a_queue_that_outlasts_every_deadline(monkeypatch):
    monkeypatch.setenv("FLODL_NET_TIMEOUT_SCALE", "0.3")
    with (
        Network(2, 8, round_trip_ms=40) as network,
        staged([1, 1], [case("flodl", 1, 2 * MIB) | {"turns": 1}], network=network) as stage,
    ):
        assert stage.medians()[0] > 5 * 0.3
        assert not stage.controller.events("retrying the round")
