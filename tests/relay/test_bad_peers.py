"""Each bad connection is refused alone, and the run beside it does not notice."""

import contextlib
import random
import socket

import numpy as np
import psutil
import pytest

import flodl_py
from flodl_py import AuthenticationError, ConfigError, ProtocolError
from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import MAX_UNPROVED_CONNECTIONS
from flodl_py._base.salt import parse_salt
from flodl_py._net.address import parse_address
from flodl_py._net.blocking import BlockingChannel
from flodl_py._protocol import messages as m
from flodl_py._protocol.records import WORLD, Call, Contribution, JoinRequest
from tests.harness.cluster import UNMEASURED, Cluster, each, in_background
from tests.harness.processes import flodl, wait_until
from tests.harness.proxy import Proxy, split_address


@pytest.fixture(scope="module")
def shared_run():
    with contextlib.closing(Cluster([1, 1], scale=4)) as started:
        yield started.start(), started.connect_all()
    started.assert_no_internal_errors()


@pytest.fixture
def run(shared_run):
    started, groups = shared_run
    yield started
    values = [np.array([2.0 * rank]) for rank in range(2)]
    done = each(groups, lambda g: g.average([values[g.rank]]))
    assert (done[0].ranks, values[0][0], values[1][0]) == ((0, 1), 1, 1)
    assert not started.controller.events("retrying the round")


def dial(address):
    return socket.create_connection(split_address(address), timeout=30)


def read_to_end(sock):
    with contextlib.suppress(ConnectionResetError):
        return b"".join(iter(lambda: sock.recv(4096), b""))
    return b""


def proved_channel(started):
    channel = BlockingChannel(parse_address(started.relay_of(0), "relay"), Deadlines())
    started.own(channel.socket)
    channel.connect(parse_salt(started.salt, "salt"))
    return channel


def test_a_rank_with_the_wrong_salt_is_told(run):
    with pytest.raises(AuthenticationError, match="different salt"):
        flodl_py.connect(run.relay_of(0), salt=bytes(16))


def test_a_relay_with_the_wrong_salt_says_so_and_exits(run):
    flags = ["--controller", run.address, "--listen", "127.0.0.1:0"]
    result = flodl("relay", *flags, env={"FLODL_SALT": "0" * 32})
    assert result.returncode == 1
    assert "flodl: The controller holds a different salt" in result.stderr


def test_a_rank_that_dials_the_controller_is_told(run):
    with pytest.raises(ProtocolError, match="mixed up"):
        flodl_py.connect(run.address, salt=run.salt)


@pytest.mark.parametrize("host", [0, 1])
def test_a_rank_that_is_taken_is_refused_on_any_host(run, host):
    with pytest.raises(ConfigError, match="Rank 0 is already taken"):
        run.connect(0, host)


def test_stray_and_cut_off_bytes(run):
    rng = random.Random(6)
    starts = [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        b"FLPY",
        b"FLPY\x01\x00\x02",
        bytes.fromhex("c0170df1"),
    ]
    for address in (run.address, run.relay_of(0)):
        for start in starts:
            for size in (0, 3, 40, 5000):
                with dial(address) as sock:
                    sock.sendall(start + rng.randbytes(size))
                    sock.shutdown(socket.SHUT_WR)
                    assert len(read_to_end(sock)) <= 64  # a greeting and a refusal at most


def test_idle_strangers_are_capped_and_cannot_lock_a_peer_out(run):
    relay = psutil.Process(run.relays[0].pid)
    before = relay.num_fds()
    with contextlib.ExitStack() as stack:
        count = MAX_UNPROVED_CONNECTIONS + 40
        strangers = [stack.enter_context(dial(run.relay_of(0))) for _ in range(count)]
        proved_channel(run).socket.close()
        assert read_to_end(strangers[0]) == b""
        wait_until(lambda: relay.num_fds() <= before + MAX_UNPROVED_CONNECTIONS, "the cap holds")
    wait_until(lambda: relay.num_fds() <= before, "their descriptors are closed")


def test_a_message_out_of_place_is_refused_with_the_reason(run):
    channel = proved_channel(run)
    channel.send(m.Hello(JoinRequest()))
    channel.send(m.Offer(WORLD, Call("barrier", b"\x90"), Contribution(1)))
    with pytest.raises(ProtocolError, match="Offer message is out of place"):
        while True:
            channel.receive()


def test_a_stranger_is_dropped_at_the_handshake_deadline(cluster):
    started = cluster([1], scale=0.1)
    with dial(started.address) as sock:
        assert read_to_end(sock) == b""
    assert "handshake" in started.controller.wait_for("connection refused")["reason"]


def test_a_round_past_the_limit_is_refused_from_its_offer(cluster):
    channel = proved_channel(cluster([1]))
    channel.send(m.Hello(JoinRequest()))
    while not isinstance(channel.receive()[0], m.Admitted):
        pass
    schema = b"\x91\x92\xa5uint8\x91\xcf" + (1 << 50).to_bytes(8)
    channel.send(m.Offer(WORLD, Call("sum", schema), Contribution(1)))
    with pytest.raises(ConfigError, match="at most 64 GiB"):
        channel.receive()


@pytest.mark.parametrize("fault", ["altered", "replayed"])
def test_a_ranks_forged_frame_never_enters_a_result(cluster, monkeypatch, fault):
    monkeypatch.setenv("FLODL_TRANSPORT", "socket")
    started = cluster([2])
    proxy = started.own(Proxy(started.relay_of(1)))
    joining = in_background(flodl_py.connect, proxy.address, 1, started.salt)
    honest, victim = started.connect(0), started.own(joining.result(60))
    sent_before = len(proxy.up.seen)
    each([honest, victim], lambda g: g.average([np.ones(1000)]))
    recorded = bytes(proxy.up.seen[sent_before:])
    if fault == "altered":
        proxy.up.flip_a_bit_after(5000)
    else:
        proxy.up.after(0, lambda _: recorded)
    ours, theirs = np.full(1000, 3.0), np.full(1000, 5.0)
    failing = in_background(victim.average, [theirs])
    assert honest.average([ours]).ranks == (0,)
    assert isinstance(failing.exception(60), AuthenticationError)
    assert (set(ours), set(theirs)) == ({3}, {5})


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_frame_altered_between_hosts_costs_one_retry(cluster, direction):
    started = cluster([1, 1], proxied=True, scale=UNMEASURED)
    groups = started.connect_all()
    values = [np.full(1_000_000, 2.0 * rank) for rank in range(2)]
    getattr(started.proxies[1], direction).flip_a_bit_after(3_000_000)
    done = each(groups, lambda g: g.average([values[g.rank]]))
    assert (done[0].number, done[0].ranks, set(values[0]), set(values[1])) == (1, (0, 1), {1}, {1})
    started.controller.wait_for("retrying the round")


def test_what_crosses_between_hosts_is_private_and_no_more_than_needed(cluster):
    started = cluster([2, 1], proxied=True, scale=UNMEASURED)
    groups, size = started.connect_all(), 1 << 20

    def bytes_up(call):
        before = [len(proxy.up.seen) for proxy in started.proxies]
        each(groups, lambda g: call(g, [np.full(size // 4, 1234.5, "f4")]))
        after = [len(proxy.up.seen) for proxy in started.proxies]
        return [round((b - a) / size, 1) for a, b in zip(before, after, strict=True)]

    assert bytes_up(lambda g, ts: g.average(ts)) == [1, 1]  # two ranks send as one
    assert bytes_up(lambda g, ts: g.average(ts, wire="bf16")) == [0.5, 0.5]
    assert bytes_up(lambda g, ts: g.average(ts, weight=g.rank != 2)) == [1, 0]
    assert bytes_up(lambda g, ts: g.broadcast(ts, root=2)) == [0, 1]
    plain = np.full(4, 1234.5, "f4").tobytes()
    assert all(plain not in p.up.seen + p.down.seen for p in started.proxies)
