"""Measures this daemon's link, without I/O: first the round trip, and then the speed.

Helpers send each piece back, so the slower direction sets the pace. Several take part at once, so
that the result is this link's speed and not one helper's. What is in flight starts small and grows
only while it adds no delay: on a slow link, a queue would hold up rounds and heartbeats.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._protocol.actions import Outbox, Peer
from flodl_py._protocol.messages import Echo, Probe
from flodl_py._protocol.records import Bandwidth
from flodl_py._reduce.dtypes import Bytes

_ROUND_TRIPS = 14  # about twice what TCP needs to reach a long path's speed
_STEADY_ROUND_TRIPS = 4  # at the end, in which the window did not grow
_QUEUE_S = 0.02  # of delay, past which more in flight would only wait
_FIRST_BYTES_PER_S = 250e3  # over a round trip, so that a long path needs fewer doublings
_DOUBLINGS = 32  # at most in `probe_s`, so that a shaper's burst is spent before much is in flight
_SLOW_PIECES = 4  # of full size; until so much has come back, a rate would be coarse
_SLOW_LINK_TIMES = 3  # as long, at most, for that to happen


@dataclass
class _Path:
    sent: deque[tuple[float, int]] = field(default_factory=deque)  # when, and how many bytes
    round_trip_s: float = 0.0
    is_drained: bool = False
    window_bytes: int = 0
    in_flight_bytes: int = 0
    grown_at: float = 0.0


class LinkProber:
    def __init__(self, outbox: Outbox, deadlines: Deadlines, sizing: Sizing) -> None:
        self.found: Bandwidth | None = None
        self._outbox = outbox
        self._deadlines = deadlines
        self._sizing = sizing
        self._filler = np.zeros(sizing.probe_bytes, np.uint8)
        self._number = 0
        self._paths: dict[Peer, _Path] = {}
        # When, and how many bytes had come back by then. Empty while the round trip is measured.
        self._arrivals: list[tuple[float, int]] = []
        self._rate: float | None = None

    def answer(self, peer: Peer, probe: Probe, payload: Bytes | None) -> None:
        self._outbox.send(peer, Echo(probe.number), payload)

    def begin(self, helpers: Iterable[Peer], now: float) -> None:
        """In place of any earlier measurement. One whose helper is lost never ends."""
        self._number += 1
        self._paths, self._arrivals, self._rate = {peer: _Path() for peer in helpers}, [], None
        for peer in self._paths:
            self._send(peer, 0, now)

    def echoed(self, peer: Peer, echo: Echo, now: float) -> Bandwidth | None:
        """The result, once there is one."""
        path = self._paths.get(peer)
        if echo.number != self._number or not (path and path.sent):
            return None
        sent_at, nbytes = path.sent.popleft()
        path.in_flight_bytes -= nbytes
        if not self._arrivals:
            self._take_round_trip(peer, now - sent_at, now)
            return None
        if self._rate is None:
            self._arrivals.append((now, self._arrivals[-1][1] + nbytes))
            self._rate = self._settled_rate()
            if self._rate is None:
                self._grow(path, sent_at, now)
                self._fill(peer, now)
        if self._rate is None or path.sent:  # a slow helper is not waited for
            return None
        self.found, self._paths = Bandwidth(self._rate, self._round_trip_s()), {}
        return self.found

    def _take_round_trip(self, peer: Peer, took_s: float, now: float) -> None:
        path = self._paths[peer]
        path.round_trip_s = took_s
        # A slow echo may only have queued behind the last measurement, which would make this one
        # outlast its deadline. A second one has the path to itself.
        if took_s > _QUEUE_S and not path.is_drained:
            path.is_drained = True
            self._send(peer, 0, now)
        if not any(each.sent for each in self._paths.values()):
            self._arrivals = [(now, 0)]
            piece = self._sizing.probe_bytes
            for helper, each in self._paths.items():
                wanted = min(int(each.round_trip_s * _FIRST_BYTES_PER_S), piece)
                each.window_bytes, each.grown_at = max(wanted, piece // 8, 2), now
                self._fill(helper, now)

    def _grow(self, path: _Path, sent_at: float, now: float) -> None:
        """Only a piece that had the whole of the present window ahead of it shows its delay."""
        was_last = sent_at >= path.grown_at and not (path.sent and path.sent[0][0] <= path.grown_at)
        is_quick = now - sent_at < 1.5 * path.round_trip_s + _QUEUE_S
        is_due = now - path.grown_at >= self._deadlines.probe_s / _DOUBLINGS
        most = self._sizing.probe_bytes * self._sizing.probe_pieces
        if was_last and is_quick and is_due and path.window_bytes < most:
            path.window_bytes, path.grown_at = min(2 * path.window_bytes, most), now

    def _fill(self, peer: Peer, now: float) -> None:
        path = self._paths[peer]
        piece = min(path.window_bytes // 2, self._sizing.probe_bytes)
        while path.in_flight_bytes + piece <= path.window_bytes:
            self._send(peer, piece, now)

    def _send(self, peer: Peer, nbytes: int, now: float) -> None:
        path = self._paths[peer]
        path.sent.append((now, nbytes))
        path.in_flight_bytes += nbytes
        self._outbox.send(peer, Probe(self._number), self._filler[:nbytes] if nbytes else None)

    def _settled_rate(self) -> float | None:
        """Over the last stretch, once a shaper's burst and TCP's slow start are over."""
        (began_at, _), (now, total) = self._arrivals[0], self._arrivals[-1]
        is_slow = total < _SLOW_PIECES * self._sizing.probe_bytes
        times = _SLOW_LINK_TIMES if is_slow else 1
        least_s, round_trip_s = times * self._deadlines.probe_s, self._round_trip_s()
        if now - began_at < least_s + _ROUND_TRIPS * round_trip_s:
            return None
        steady_s = _STEADY_ROUND_TRIPS * round_trip_s
        if any(now - path.grown_at < steady_s for path in self._paths.values()):
            return None
        start = now - steady_s - least_s / 2
        since, earlier = self._arrivals[bisect_right(self._arrivals, (start,)) - 1]
        return (total - earlier) / (now - since)

    def _round_trip_s(self) -> float:
        return max(path.round_trip_s for path in self._paths.values())
