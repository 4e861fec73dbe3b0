import contextlib
import json
import socket
import struct

import numpy as np
import pytest
import torch

from flodl_py import (
    AuthenticationError,
    ConfigError,
    ConnectionLostError,
    CpuReduceClient,
    PeerFailedError,
    ProtocolError,
    RoundFrame,
    RoundKind,
)
from flodl_py._reduce.dtypes import BF16
from tests.harness.cluster import Cluster, each, in_background
from tests.harness.proxy import Proxy

SALT = bytes(range(16))


@pytest.fixture(scope="module", params=[[2], [1, 1]], ids=["one host", "two hosts"])
def running(request):
    with contextlib.closing(Cluster(request.param, scale=4)) as started:
        started.start()
        yield [started.flodl_client(rank) for rank in range(2)]
    started.assert_no_internal_errors()


@pytest.fixture
def both(running):
    """Calls `call(client, rank)` on two clients at once."""
    for client in running:
        client.set_bf16_wire(False)
        client.set_pinned_decode(False)
    return lambda call: each(range(2), lambda rank: call(running[rank], rank))


@pytest.mark.parametrize("bf16", [False, True])
def test_a_scaled_reduce_is_the_weighted_mean_and_leaves_its_inputs(both, bf16):
    def reduce(client, rank):
        client.set_bf16_wire(bf16)
        inputs = [np.full((2000, 1501), 4.0 * rank, "f4").T, torch.tensor(8.0 * rank).bfloat16()]
        weight = 1 + 2 * rank
        results, mass = client.all_reduce_scaled(inputs, weight, RoundKind.MODEL, weight)
        assert (inputs[0] == 4 * rank).all()
        return results, mass

    for (array, tensor), mass in both(reduce):
        assert (mass, array.shape, array.dtype) == (4, (1501, 2000), np.float32)
        assert (array == 3).all()
        assert (tensor.dtype, tensor.shape, tensor.item()) == (torch.float32, (), 6)


def test_the_plain_mean_and_the_premultiplied_form(both):
    means = both(lambda c, rank: c.all_reduce_tensors([np.array([rank], "f4")]))
    assert [mean[0].item() for mean in means] == [0.5, 0.5]
    results = both(lambda c, _: c.all_reduce_weighted([np.array([6], "f4")], "model", 2))
    assert [(tensors[0].item(), mass) for tensors, mass in results] == [(3, 4), (3, 4)]


def test_with_no_mass_the_reply_is_zeros(both):
    for tensors, mass in both(lambda c, _: c.all_reduce_weighted([np.ones(3, "f4")], 0, 0)):
        assert (tensors[0].tolist(), mass) == ([0, 0, 0], 0)


def test_control_rounds_stay_f32_under_the_bf16_wire(both):
    def control(client, rank):
        client.set_bf16_wire(True)
        counts = [257.0 + rank if slot == rank else 0.0 for slot in range(client.world_size())]
        client.all_reduce_per_rank_f64(counts)
        (copy,) = client.broadcast_from_root([np.full(400_000, 1001 + rank, "f4")], root=1)
        return counts, set(copy)

    assert both(control) == [([257, 258], {1002})] * 2


def test_a_broadcast_of_zeros_is_told_apart_from_a_root_that_has_left(cluster):
    started = cluster([1, 1])
    root, other = clients = [started.flodl_client(rank) for rank in range(2)]
    for (copy,) in each(clients, lambda c: c.broadcast_from_root([np.zeros(3, "f4")], 0)):
        assert copy.tolist() == [0, 0, 0]
    root.close()
    for _ in range(2):
        with pytest.raises(PeerFailedError, match="root, rank 0, has left"):
            other.broadcast_from_root([np.ones(3, "f4")], 0)
    assert other.broadcast_from_root([np.ones(3, "f4")], 1)[0].tolist() == [1, 1, 1]


def test_a_frame_comes_back_in_its_own_dtypes(both):
    def reduce(client, rank):
        frame = RoundFrame.from_tensors([torch.full((2,), 2.0 * rank)], bf16=True)
        frame.weight = 1.0
        return client.all_reduce(frame)

    for reply in both(reduce):
        assert (reply.kind, reply.weight, reply.tensors[0].dtype) == (RoundKind.MODEL, 2, BF16)
        assert reply.to_tensors()[0].tolist() == [1, 1]


@pytest.mark.parametrize("make", [np.float32, torch.tensor], ids=["numpy", "torch"])
def test_a_decode_slot_is_reused_only_when_it_is_armed(both, make):
    def reduce(client, _):
        def mean(value, slot=None):
            if slot is not None:
                client.arm_pinned_decode(slot)
            return client.all_reduce_tensors([make([value, value])])[0]

        disabled = mean(1.0, client.DECODE_SLOT_PARAMS)
        client.set_pinned_decode(True)
        params, buffers = (
            mean(2.0, client.DECODE_SLOT_PARAMS),
            mean(3.0, client.DECODE_SLOT_BUFFERS),
        )
        unarmed = mean(4.0)
        mean(5.0, client.DECODE_SLOT_PARAMS)
        return [float(result[0]) for result in (disabled, params, buffers, unarmed)]

    assert both(reduce) == [[1, 5, 3, 4]] * 2


def test_bad_arguments_leave_the_client_usable(both, running):
    client = running[0]
    for call in (
        lambda: client.all_reduce_tensors([np.zeros(1)]),
        lambda: client.all_reduce_weighted([], RoundKind.MODEL, -1),
        lambda: client.all_reduce_weighted([], 2, 1),
        lambda: client.all_reduce_scaled([], np.nan, RoundKind.MODEL, 1),
        lambda: client.all_reduce_tensors([np.broadcast_to(np.float32(0), 2**30)]),
        lambda: client.all_reduce_scaled([], None, RoundKind.MODEL, 1),
        lambda: client.broadcast_from_root([], root=2),
        lambda: client.all_reduce_per_rank_f64([0.0]),
    ):
        with pytest.raises(ConfigError):
            call()
    assert both(lambda c, _: c.all_reduce_tensors([])) == [[], []]


@pytest.mark.parametrize(("rank", "world_size"), [(0, 0), (2, 2), (-1, 2), (0, "2")])
def test_an_impossible_rank_is_refused_before_dialling(rank, world_size):
    with pytest.raises(ConfigError):
        CpuReduceClient.connect("127.0.0.1:9", rank, world_size, SALT)


def test_the_profile_splits_the_time_by_phase(cluster, capfd, monkeypatch):
    monkeypatch.setenv("FLODL_LOG_FORMAT", "json")
    client = cluster([1]).flodl_client(0)
    client.log_profile_summary()
    assert capfd.readouterr().err == ""
    client.set_bf16_wire(True)
    for _ in range(2):
        client.all_reduce_tensors([np.ones(1_000_000, "f4")])
    client.log_profile_summary()
    summary = json.loads(capfd.readouterr().err)
    assert (summary["reduces"], summary["mb_per_reduce"]) == (2, 2)
    assert all(summary[f"{phase}_ms"] > 0 for phase in ("serialize", "wire", "deserialize"))


def test_streamed_zeros_are_the_bytes_of_a_model_of_zeros(cluster):
    started = cluster([2])
    proxy = started.own(Proxy(started.relay_of(1)))
    root = started.flodl_client(0)
    other = started.own(CpuReduceClient.connect(proxy.address, 1, 2, started.salt))
    model = [np.ones(300_000, "f4"), np.ones((2, 2), "f4")]
    each([root, other], lambda c: c.broadcast_from_root(model, 0))
    each([root, other], lambda c: c.all_reduce_weighted([t * 0 for t in model], "control", 0))
    frames = proxy.up.seen[16:]
    assert frames[: len(frames) // 2] == frames[len(frames) // 2 :]


def test_an_altered_reply_is_never_returned(cluster):
    started = cluster([1])
    proxy = started.own(Proxy(started.relay_of(0)))
    client = CpuReduceClient.connect(proxy.address, 0, 1, started.salt)
    proxy.down.flip_a_bit_after(100)
    with pytest.raises(AuthenticationError):
        client.all_reduce_tensors([np.ones(100, "f4")])
    with pytest.raises(ConnectionLostError, match="client is closed"):
        client.all_reduce_tensors([])


def test_the_handshake_is_flodls_and_a_wrong_answer_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        connecting = in_background(CpuReduceClient.connect, server.getsockname(), 1, 3, SALT)
        with server.accept()[0] as peer:
            assert peer.recv(16, socket.MSG_WAITALL) == struct.pack("<4I", 0xF10D17C0, 2, 1, 3)
            peer.sendall(struct.pack("<2I", 0xF10D17C1, 3))
            assert isinstance(connecting.exception(30), ProtocolError)
