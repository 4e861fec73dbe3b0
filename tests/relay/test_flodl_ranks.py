"""The relay's side of flodl's protocol, against a peer written from the layout alone."""

import hmac
import socket
import struct
import sys

import numpy as np
import pytest

from flodl_py import ConnectionLostError, CpuReduceClient, RoundKind, SchemaMismatchError
from tests.harness.cluster import each, errors_of, in_background
from tests.harness.proxy import split_address


class RawRank:
    def __init__(self, started, rank, version=3, world_size=None, salt=None):
        self.salt = salt or bytes.fromhex(started.salt)
        self.sock = started.own(socket.create_connection(split_address(started.relay_of(0)), 30))
        self.sock.sendall(
            struct.pack("<4I", 0xF10D17C0, version, rank, world_size or len(started.homes))
        )
        self.accepted = self.read(8) == struct.pack("<2I", 0xF10D17C1, version)

    def read(self, count):
        with self.sock.makefile("rb", buffering=0) as stream:
            data = b""
            while len(data) < count and (more := stream.read(count - len(data))):
                data += more
        return data

    def frame(self, weight, values, size=None, kind=0):
        data = np.array(values, "<f4").tobytes()
        body = struct.pack("<IIBd", 0xF10D17F1, 1, kind, weight)
        body += struct.pack("<BBIQ", 0, 1, size or len(values), len(data)) + data
        return struct.pack("<I", len(body) + 8) + body + hmac.digest(self.salt, body, "sha256")[:8]

    def expect(self, *arguments, **options):
        expected = self.frame(*arguments, **options)
        assert self.read(len(expected)) == expected


def test_versions_2_and_3_share_a_round_and_only_3_leaves_zeros_out(cluster):
    started = cluster([2])
    old, new = RawRank(started, 0, version=2), RawRank(started, 1)
    old.sock.sendall(old.frame(2, [2, 4]))
    new.sock.sendall(new.frame(0, [], size=2))
    old.expect(2, [1, 2])
    new.expect(2, [1, 2])
    old.sock.sendall(old.frame(0, [9, 9]))
    new.sock.sendall(new.frame(0, [], size=2))
    old.expect(0, [0, 0])
    new.expect(0, [], size=2)
    old.sock.sendall(old.frame(1, [5, 6], kind=1))
    new.sock.sendall(new.frame(2, [], size=2, kind=1))
    new.expect(3, [5, 6], kind=1)
    old.expect(3, [5, 6], kind=1)
    old.sock.close()
    started.controller.wait_for("rank left", rank=0)


@pytest.mark.parametrize("ranks_on", [[2], [1, 1]], ids=["one host", "two hosts"])
def test_flodl_and_native_ranks_share_rounds_and_get_the_same_bits(cluster, ranks_on):
    started = cluster(ranks_on)
    client = started.flodl_client(1)
    rng = np.random.default_rng(0)
    joining = in_background(started.connect, 0)
    for wire, tolerance in (("f32", 1e-6), ("bf16", 2**-6)):
        ours, theirs = rng.random((2, 3_000_001), np.float32)
        exact = (ours * 1.0 + theirs * 3.0) / 4
        client.set_bf16_wire(wire == "bf16")
        reply = in_background(client.all_reduce_scaled, [theirs], 3, RoundKind.MODEL, 3)
        done = joining.result(60).average([ours], weight=1, wire=wire)
        (result,), mass = reply.result(60)
        assert (done.ranks, done.mass, mass) == ((0, 1), 4, 4)
        assert result.tobytes() == ours.tobytes()
        assert np.abs(ours - exact).max() < tolerance
    counts = [0.0, 7.0]
    reply = in_background(client.all_reduce_per_rank_f64, counts)
    joining.result().all_reduce([np.array([5, 0], "f4")])
    reply.result(60)
    assert counts == [5, 7]


def test_a_flodl_rank_with_nan_is_left_out_and_still_answered(cluster):
    started = cluster([2])
    clients = [started.flodl_client(rank) for rank in range(2)]
    values = [np.array([4], "f4"), np.array([np.nan], "f4")]
    replies = each(range(2), lambda r: clients[r].all_reduce_weighted([values[r]], "model", 2))
    assert [(tensors[0].item(), mass) for tensors, mass in replies] == [(2, 2)] * 2


def test_a_mismatch_closes_the_flodl_rank_and_spares_the_native_one(cluster):
    started = cluster([2])
    reply = in_background(started.flodl_client(1).all_reduce_tensors, [np.ones(2, "f4")])
    group = started.connect(0)
    with pytest.raises(SchemaMismatchError):
        group.average([np.ones(3, "f4")])
    assert isinstance(reply.exception(60), ConnectionLostError)
    assert "float32[2] on rank 1" in started.relays[0].wait_for("connection refused")["reason"]
    assert group.average([np.ones(3, "f4")]).ranks == (0,)


def test_nothing_unverified_affects_a_run(cluster):
    started = cluster([1])
    relay = started.relays[0]
    assert not RawRank(started, 0, version=4).accepted
    assert not RawRank(started, 0, world_size=2).accepted
    assert not RawRank(started, 1).accepted
    squatter = RawRank(started, 0)
    squatter.sock.sendall(squatter.frame(1, [100])[:-1])
    forger = RawRank(started, 0, salt=b"x" * 16)
    forger.sock.sendall(forger.frame(1, [100]))
    assert forger.read(1) == b""
    assert not started.controller.events("run formed")
    assert started.flodl_client(0).all_reduce_tensors([np.ones(1, "f4")])[0] == 1
    with pytest.raises(ConnectionLostError, match="a rank that is taken"):
        CpuReduceClient.connect(started.relay_of(0), 0, 1, started.salt)
    reasons = [relay.wait_for("connection refused", count)["reason"] for count in range(1, 6)]
    causes = ["2 or 3", "world size is 1", "from 0 to 0", "HMAC", "already taken"]
    assert all(cause in reason for cause, reason in zip(causes, reasons, strict=True))


def test_a_rank_that_stops_in_mid_frame_is_dropped(cluster):
    started = cluster([2], scale=0.2)
    raw, client = RawRank(started, 0), started.flodl_client(1)
    raw.sock.sendall(raw.frame(1, [3]))
    assert client.all_reduce_tensors([np.ones(1, "f4")])[0] == 2
    raw.expect(2, [2])
    raw.sock.sendall(raw.frame(1, [3])[:20])
    assert client.all_reduce_tensors([np.ones(1, "f4")])[0] == 1
    assert "stood still" in started.controller.wait_for("rank lost", rank=0)["why"]


def test_a_stopped_flodl_rank_is_evicted(cluster):
    started = cluster([2], scale=0.4)
    stopped = started.remote(1)
    stopped.begin(f"""
client = flodl_py.CpuReduceClient.connect({started.relay_of(1)!r}, 1, 2, {started.salt!r})
client.all_reduce_tensors([])
os.kill(os.getpid(), signal.SIGSTOP)
""")
    group = started.connect(0)
    assert [group.average([]).ranks for _ in range(2)] == [(0, 1), (0,)]
    assert "was stopped" in started.controller.wait_for("rank lost", rank=1)["why"]


def test_an_idle_flodl_rank_costs_a_tiny_weight_no_precision(cluster):
    started = cluster([2])
    idle = started.flodl_client(1)
    reply = in_background(idle.all_reduce_scaled, [np.ones(1, "f4")], 0, RoundKind.MODEL, 0)
    values = np.array([1e-30], "f4")
    started.connect(0).average([values], weight=1e-20)
    assert values[0] == reply.result(60)[0][0][0] == np.float32(1e-30)


def test_unverified_bytes_are_capped_and_their_room_comes_back(cluster):
    shrink = "import sys, flodl_py._base.limits as l; l.MAX_UNVERIFIED_BYTES = 2**20"
    start = "from flodl_py._cli.commands import main; main()"
    prefix = [sys.executable, "-c", f"{shrink}; del sys.argv[1:4]; {start}"]
    started = cluster([1], relay_prefix=prefix)
    large = [np.ones(200_000, "f4")] * 2
    (error,) = errors_of([started.flodl_client(0)], lambda c: c.all_reduce_tensors(large))
    assert isinstance(error, ConnectionLostError)
    assert "unverified" in started.relays[0].wait_for("connection refused")["reason"]
    client = started.flodl_client(0)
    assert len(client.all_reduce_tensors(large[:1])) == 1
    assert len(client.all_reduce_tensors(large)) == 2  # it has proved the salt
