"""Rounds on the mesh, between real relays."""

import signal
import socket

import numpy as np
import pytest

from flodl_py import ConfigError, ConnectionLostError
from flodl_py._cli.settings import controller_settings, relay_settings
from tests.harness.cluster import UNMEASURED, each, in_background
from tests.harness.processes import flodl
from tests.harness.proxy import split_address
from tests.mesh.kit import average, await_route, inputs

MESH = ["--route", "mesh"]


def test_every_collective_gives_the_same_bits_on_every_route(cluster):
    def results(flags, reach, owners, detoured=()):
        hosts = cluster([2, 1, 1, 1], flags=flags, reach=reach)
        groups = hosts.connect_all()
        await_route(hosts, groups, owners, detoured)
        values = inputs(groups, 333_333)

        def collectives(group):
            summed, sent = [values[group].copy(), np.arange(5) * group.rank], values[group].copy()
            group.all_reduce(summed)
            group.broadcast([sent], root=4)
            gathered = group.all_gather(values[group][:50_001])
            return b"".join(array.tobytes() for array in (*summed, sent, *gathered.values()))

        seen = set(each(groups, collectives))
        assert len(seen) == 1
        wires = ("f32", "bf16", "int8", "ternary")
        means = [average(values, [1, 2, 0, 3, 4], wire=wire) for wire in wires]
        exact = np.average(list(values.values()), axis=0, weights=[1, 2, 0, 3, 4])
        assert np.allclose(means[0], exact, atol=1e-6)
        return seen, [mean.tobytes() for mean in means]

    star = results(["--route", "star"], None, [])
    assert results([], None, [0, 1, 2, 3]) == star
    assert results(MESH, ["direct", "direct", "dial-only", "dial-only"], [0, 1]) == star


def test_on_the_mesh_no_payload_passes_the_controller_and_none_is_readable(cluster):
    hosts = cluster([1, 1], proxied=True, reach=["proxy", "dial-only"], scale=UNMEASURED)
    groups = hosts.connect_all()
    await_route(hosts, groups, [0, 1])
    ways = [way for proxy in hosts.proxies for way in (proxy.up, proxy.down)]
    before, secret = sum(len(way.seen) for way in ways), np.full(1 << 20, 1.2345, np.float32)
    assert np.array_equal(average(dict.fromkeys(groups, secret)), secret)
    assert sum(len(way.seen) for way in ways) - before < 20_000
    between = hosts.peer_proxies[0].up.seen
    assert len(between) > secret.nbytes
    assert secret[:4].tobytes() not in between


@pytest.mark.parametrize("fault", ["cut", "silenced", "altered"])
def test_a_link_that_fails_in_mid_round_costs_one_more_attempt(cluster, fault):
    hosts = cluster([1, 1, 1], flags=MESH, reach=["proxy", "dial-only", "direct"], scale=0.4)
    groups = hosts.connect_all()
    await_route(hosts, groups, [0, 1, 2])
    values, proxy = inputs(groups, 2_000_000), hosts.peer_proxies[0]
    expected = average(values)
    if fault == "cut":
        proxy.up.after(1_000_000, lambda rest: proxy.cut() or rest)
    else:
        (proxy.up.hold_after if fault == "silenced" else proxy.up.flip_a_bit_after)(1_000_000)
    assert np.array_equal(average(values), expected)
    hosts.controller.wait_for("retrying the round", why="a link between relays was lost")
    assert not hosts.controller.events("rank lost")
    proxy.up.release()
    await_route(hosts, groups, [0, 1, 2])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_survivors_of_an_owner_lost_in_mid_round_get_their_own_mean(cluster, how):
    hosts = cluster([1, 1, 1], flags=MESH, reach=["proxy", "dial-only", "direct"], scale=0.4)
    groups = hosts.connect_all()
    await_route(hosts, groups, [0, 1, 2])
    values, victim = inputs(groups, 2_000_000), hosts.relays[0]
    hosts.peer_proxies[0].up.after(1_000_000, lambda rest: victim.signal(how) or rest)
    doomed = in_background(groups[0].average, [values.pop(groups[0])])
    one, other = values.values()
    assert np.array_equal(average(values), (one + other) / 2)
    victim.kill()
    assert isinstance(doomed.exception(60), ConnectionLostError)


def test_relays_that_cannot_reach_each_other_fall_back_to_the_star(cluster):
    hosts = cluster([1, 1], flags=MESH, reach=["nowhere", "dial-only"])
    hosts.relays[1].wait_for("cannot dial a relay")
    await_route(hosts, hosts.connect_all(), [])


def test_strangers_at_the_peer_port_are_refused_and_the_run_does_not_notice(cluster):
    hosts = cluster([1, 1])
    groups = hosts.connect_all()
    await_route(hosts, groups, [0, 1])
    address = hosts.relays[0].wait_for("listening for relays")["address"]
    with socket.create_connection(split_address(address)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        hosts.relays[0].wait_for("connection refused")
    mistaken = flodl("relay", "--controller", address, "--listen", "127.0.0.1:0", env=hosts.env)
    assert "--peer-listen" in mistaken.stderr
    await_route(hosts, groups, [0, 1])
    assert not hosts.controller.events("retrying the round")


@pytest.mark.slow
def test_64_ranks_on_16_relays(cluster):
    hosts = cluster([4] * 16, scale=4)
    groups = hosts.connect_all()
    await_route(hosts, groups, sorted(range(16), key=str))
    values = {g: (np.arange(500_000, dtype=np.float32) % 97 + g.rank) for g in groups}
    exact = np.arange(500_000) % 97 + 31.5
    assert np.array_equal(average(values), exact)
    assert np.allclose(average(values, wire="int8"), exact, atol=1.1)


def test_the_flags_of_the_mesh_are_checked(tmp_path):
    with pytest.raises(ConfigError, match="--route must be one of auto, star, mesh"):
        controller_settings(None, world_size=2, route="ring")
    with pytest.raises(ConfigError, match="takes neither"):
        relay_settings(None, controller="c:1", dial_only=True, advertise="a:2")
    assert relay_settings(None, controller="c:1", advertise="a:2").peering.listen.port == 2


@pytest.mark.parametrize("transport", ["auto", "socket"])
def test_a_reduce_scatter_sends_a_host_only_its_own_slices(cluster, monkeypatch, transport):
    monkeypatch.setenv("FLODL_TRANSPORT", transport)
    hosts = cluster([2, 1], reach=["proxy", "dial-only"], scale=UNMEASURED)
    groups, proxy = hosts.connect_all(), hosts.peer_proxies[0]
    await_route(hosts, groups, [0, 1])
    whole = np.arange(3 * 300_001, dtype=np.int32)
    before = [len(way.seen) for way in (proxy.up, proxy.down)]
    slices = each(groups, lambda g: g.reduce_scatter(whole * g.rank))
    assert np.array_equal(np.concatenate(slices), 3 * whole)
    sent = [len(way.seen) - at for way, at in zip((proxy.up, proxy.down), before, strict=True)]
    assert [round(nbytes / whole.nbytes, 2) for nbytes in sent] == [0.67, 0.33]
