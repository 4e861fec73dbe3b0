"""Has each machine's link measured, one after the other, between rounds."""

import math
from dataclasses import dataclass

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._controller.hosts import Host, Hosts
from flodl_py._controller.routing import ALIKE, Router
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.link_probe import LinkProber
from flodl_py._protocol.messages import MeasureLink
from flodl_py._protocol.records import CONTROLLER, Bandwidth

_HELPERS = 3  # whose links together should outrun the one that is measured
_CONTROLLERS_HELPERS = 8  # a star pays only where its centre outruns many
_TOO_SLOW_TO_MEASURE = Bandwidth(125e3, 0.0)
_LASTS_BEATS = 2400  # 10 minutes
_RETRY_BEATS = 240
_ROUND_TRIPS = 40  # that a measurement may take, beside its time on a short link
_HOLD_PROBES = 4.5  # times `probe_s`: 0.9 s, which measures a link with a round trip of 40 ms


@dataclass
class _Job:
    helpers: tuple[str, ...]
    give_up_at: float
    large_rounds: int  # before it began


@dataclass
class _Record:
    helpers: int
    due_at: float
    in_doubt: bool = False  # it came out slow once, and is measured again


class ProbeScheduler:
    def __init__(
        self,
        hosts: Hosts,
        outbox: Outbox,
        deadlines: Deadlines,
        sizing: Sizing,
        router: Router,
    ) -> None:
        self.prober = LinkProber(outbox, deadlines, sizing)
        self.jobs: dict[str, _Job] = {}  # by who is measured
        self._hosts = hosts
        self._outbox = outbox
        self._deadlines = deadlines
        self._records: dict[str, _Record] = {}
        self._version = hosts.version
        self._may_start = False
        self._router = router
        self._hold_s = _HOLD_PROBES * deadlines.probe_s
        self._hold_ends_at = -math.inf

    @property
    def holds_rounds_until(self) -> float:
        """A large round and a measurement would each slow the other.

        The first round waits for all of it. A run that is under way pauses only briefly.
        """
        if not self.jobs:
            return -math.inf
        return self._hold_ends_at if self._router.large_rounds else math.inf

    def tick(self, now: float) -> None:
        known = self._hosts.by_id.keys() | {CONTROLLER}
        for node, job in list(self.jobs.items()):
            if not known.issuperset((node, *job.helpers)):
                self.report(node, None, now)
            elif now >= job.give_up_at:
                self.report(node, None, now)
                self._hosts.bandwidths.setdefault(node, _TOO_SLOW_TO_MEASURE)
                self._hosts.version += 1
        self._records = {node: record for node, record in self._records.items() if node in known}
        # Not while relays are still finding each other, or too few would help.
        self._may_start, self._version = self._version == self._hosts.version, self._hosts.version

    def report(self, node: str, found: Bandwidth | None, now: float) -> None:
        if (job := self.jobs.pop(node, None)) is None:
            return
        hosts, earlier, beat_s = self._hosts, self._records.get(node), self._deadlines.heartbeat_s
        record = self._records[node] = _Record(len(job.helpers), now + _RETRY_BEATS * beat_s)
        if found is None:
            return
        self._may_start = self._version == hosts.version
        hosts.version += 1
        self._version += 1
        best = max((each.bytes_per_s for each in hosts.bandwidths.values()), default=0.0)
        was_shared = job.large_rounds != self._router.large_rounds
        if earlier and (earlier.in_doubt or was_shared) and node in hosts.bandwidths:
            found = max(found, hosts.bandwidths[node], key=lambda each: each.bytes_per_s)
        else:  # noise only ever slows a link
            record.in_doubt = was_shared or found.bytes_per_s < ALIKE * best
        record.due_at = now if record.in_doubt else now + _LASTS_BEATS * beat_s
        hosts.bandwidths[node] = found
        self._outbox.log(
            "debug" if record.in_doubt else "info",
            "link measured",
            host=hosts.by_id[node].name if node else "the controller",
            mbit_per_s=round(found.bytes_per_s * 8e-6, 1),
            round_trip_ms=round(found.round_trip_s * 1e3, 1),
        )

    def recall(self, node: str, found: Bandwidth, now: float) -> None:
        """What a relay measured for an earlier controller."""
        if node not in self._records:
            self._records[node] = _Record(
                _HELPERS, now + _LASTS_BEATS * self._deadlines.heartbeat_s
            )
            self._hosts.bandwidths[node] = found

    def start_jobs(self, now: float, *, round_waits: bool) -> None:
        """Call only while no round loads the links.

        A round waits only for hosts that were never measured, whose slices would be guesses.
        """
        if not self._may_start or (round_waits and not self._may_hold_a_round(now)):
            return
        self._may_start = False
        live = [host for host in self._hosts.by_id.values() if host.peer is not None]
        busy = {self._machine(n) for node, job in self.jobs.items() for n in (node, *job.helpers)}
        nodes = [host.id for host in live] + [CONTROLLER] * (not any(h.is_local for h in live))
        for node in sorted(nodes, key=self._records.__contains__):
            if self._machine(node) in busy or (round_waits and (not node or node in self._records)):
                continue
            most = _HELPERS if node else _CONTROLLERS_HELPERS
            record = self._records.get(node)
            if record and record.helpers == most and now < record.due_at:
                continue
            able = self._able_to_help(node, live)
            count = min(len(able), most)
            free = [helper for helper in able if self._machine(helper) not in busy][:count]
            is_due = record is None or record.helpers < count or now >= record.due_at
            if len(live) > 1 and is_due and 0 < count == len(free):
                busy.update(map(self._machine, (node, *free)))
                self._start(node, tuple(free), now)

    def _may_hold_a_round(self, now: float) -> bool:
        """Not just after another measurement, since the two pauses would add up."""
        is_rested = not self._router.large_rounds or now >= self._hold_ends_at + self._hold_s
        measured = len(self._records) - (CONTROLLER in self._records)
        return is_rested and measured < len(self._hosts.by_id)

    def _able_to_help(self, node: str, live: list[Host]) -> list[str]:
        """One on each other machine, the fastest first."""
        reached = self._hosts.neighbours(node) if node else {host.id for host in live}
        others = [CONTROLLER, *(host.id for host in live if host.id in reached)]
        by_machine = {self._machine(other): other for other in others}
        by_machine.pop(self._machine(node), None)
        found = self._hosts.bandwidths
        return sorted(
            by_machine.values(), key=lambda n: -found[n].bytes_per_s if n in found else 0.0
        )

    def _machine(self, node: str) -> str:
        host = self._hosts.by_id.get(node)
        return CONTROLLER if host and host.is_local else node

    def _start(self, node: str, helpers: tuple[str, ...], now: float) -> None:
        known = self._hosts.by_id
        round_trip_s = 2 * max(known[n].round_trip_s for n in (node, *helpers) if n)
        give_up_at = now + self._deadlines.peer_s + _ROUND_TRIPS * round_trip_s
        self.jobs[node] = _Job(helpers, give_up_at, self._router.large_rounds)
        self._hold_ends_at = now + self._hold_s
        if node:
            self._hosts.send(node, MeasureLink(helpers))
        else:
            self.prober.begin([known[helper].peer for helper in helpers], now)
