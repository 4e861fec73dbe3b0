import os
import socket

import numpy as np
import psutil
import pytest

import flodl_py
from tests.harness.cluster import each
from tests.harness.namespaces import can_unshare
from tests.harness.proxy import Proxy

NOTICE = "cannot use shared memory, so payloads go over the socket"


@pytest.mark.parametrize(("transport", "copies"), [("auto", 0), ("socket", 1)])
def test_payloads_stay_off_the_socket_unless_that_is_asked_for(
    cluster, monkeypatch, transport, copies
):
    monkeypatch.setenv("FLODL_TRANSPORT", transport)
    started = cluster([1])
    proxy = started.own(Proxy(started.relay_of(0)))
    values = np.ones(1 << 20)
    with flodl_py.connect(proxy.address, 0, started.salt) as group:
        group.average([values], weight=3)
        group.average([values], weight=0)  # an idle rank sends nothing
    assert [round(len(way.seen) / values.nbytes, 2) for way in (proxy.up, proxy.down)] == [
        copies
    ] * 2


def test_segments_have_no_name_and_go_when_the_ranks_do(cluster):
    started = cluster([1])
    relay = psutil.Process(started.relays[0].pid)

    def segments():
        return [area.path for area in relay.memory_maps() if area.path.startswith("/dev/shm")]

    with started.connect(0) as group:
        group.average([np.ones(1 << 20, np.float16)])  # which is summed apart from the result
        assert len(segments()) == 2
        assert not any(map(os.path.exists, segments()))
    started.controller.wait_for("run ended")
    assert segments() == []


def test_stray_datagrams_cannot_reach_a_ranks_receiver(cluster):
    group = cluster([1]).connect(0)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as stray, pytest.raises(PermissionError):
        stray.sendto(b"x", "\0" + group._session._fd_receiver.name)
    assert group.average([np.ones(1 << 20)]).ranks == (0,)


@pytest.mark.skipif(not can_unshare("--mount"), reason="needs a mount namespace")
@pytest.mark.parametrize(("size", "count"), [("64m", 50_000_000), ("1m", 5_000_000)])
def test_a_small_dev_shm_falls_back_with_one_notice(cluster, size, count):
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    started = cluster([2], scale=4, relay_prefix=["unshare", "--mount", "sh", "-c", mount, "sh"])
    groups = started.connect_all()
    for _ in range(2):
        values = [np.full(count, 2 * rank, np.float32) for rank in range(2)]
        each(groups, lambda g, values=values: g.average([values[g.rank]]))
        assert all((mine == 1).all() for mine in values)
    assert len(started.relays[0].events(NOTICE)) == 1
