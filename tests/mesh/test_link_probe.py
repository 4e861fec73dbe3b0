"""A link's measurement in virtual time, behind a token bucket."""

import heapq
from itertools import count

import pytest

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import KIB, Sizing
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.link_probe import LinkProber
from flodl_py._protocol.messages import Echo


def measure(bytes_per_s, round_trip_s, burst_bytes, helpers):
    """What was found, and the longest wait in the link's queue."""
    outbox, echoes, order = Outbox(), [], count()
    prober = LinkProber(outbox, Deadlines(), Sizing())
    prober.begin(range(helpers), now := 0.0)
    free_at, queue_s = -1e9, 0.0
    while not prober.found:
        assert now < Deadlines().peer_s, "the controller would give it up"
        while outbox:
            send = outbox.popleft()
            nbytes = 0 if send.payload is None else len(send.payload)
            free_at = max(free_at, now - burst_bytes / bytes_per_s) + nbytes / bytes_per_s
            queue_s = max(queue_s, free_at - now)
            due = max(free_at, now) + round_trip_s
            heapq.heappush(echoes, (due, next(order), send.peer, send.message.number))
        now, _, peer, number = heapq.heappop(echoes)
        prober.echoed(peer, Echo(number), now)
    return prober.found, queue_s


@pytest.mark.parametrize("mbit_per_s", [0.5, 2, 20, 1000])
@pytest.mark.parametrize("round_trip_s", [0.0005, 0.04])
def test_a_measurement_is_right_and_builds_no_long_queue(mbit_per_s, round_trip_s):
    speed = mbit_per_s / 8e-6
    for helpers in (1, 3):
        found, queue_s = measure(speed, round_trip_s, 4 * KIB, helpers)
        assert found.bytes_per_s == pytest.approx(speed, rel=0.2)
        assert found.round_trip_s == pytest.approx(round_trip_s)
        assert queue_s < 0.5


def test_a_large_burst_is_spent_before_much_is_in_flight():
    found, queue_s = measure(125e3, 0.0005, 256 * KIB, 3)
    assert found.bytes_per_s == pytest.approx(125e3, rel=0.2)
    assert queue_s < 0.5
