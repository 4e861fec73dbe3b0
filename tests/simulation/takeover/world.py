"""One seeded run with standbys: however controllers come and go, a round has one result."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from flodl_py._controller.snapshot import Snapshot
from flodl_py._protocol import messages as m
from flodl_py._protocol.records import WORLD, Call, Contribution, JoinRequest
from flodl_py._reduce.layout import encode_schema
from flodl_py._relay.ballot import Ballot
from tests.simulation.daemons import LOOPBACK_LATENCY_S
from tests.simulation.network import Clock, Process, Route, connect
from tests.simulation.takeover.daemons import ORIGIN, RelayProcess, start_first_controller
from tests.simulation.takeover.faults import FAULTS

_RECOVERY_LIMIT_S = 60.0
_LOST_CHANGE = "an election missed a confirmed change"
_EMPTY = encode_schema([("float32", (0,))])
_BARRIER, _ADMIT = Call("barrier", _EMPTY), Call("admit", _EMPTY)
_NEWS = (
    m.LeasedRounds,
    m.Offers,
    m.Start,
    m.Held,
    m.Commit,
    m.Decided,
    m.Replicate,
    m.Replicated,
    m.AskVote,
    m.Vote,
)

TAKEOVER_PATHS = {
    "a standby takes over": ("take-over", ""),
    "a standby takes over from a standby": ("take-over", "again"),
    "the first controller takes over again": ("take-over", "the first"),
    "a dial-only host's vote is needed": ("take-over", "dial-only"),
    "a campaign fails": ("campaign failed", ""),
    "a controller steps down": ("a controller steps down", ""),
    "a controller waits for a majority": ("waiting for a majority", ""),
    "a majority comes back": ("a majority is back", ""),
    "a new controller commits a held result": ("attempt salvaged", ""),
    "a new controller learns a commit": ("outcome recovered", ""),
    "a host on the losing side is dropped": ("relay gone", "did not come back"),
    "the first controller starts afresh": ("started afresh", ""),
    "no majority is left, and none commits": ("no majority", ""),
}


@dataclass
class Host:
    """A daemon's address, and what is on its disk."""

    name: str
    machine: int
    stands_by: bool
    listens: bool = True
    relay: Process = None  # or the first controller, while it leads
    ballot: Ballot = None
    snapshot: Snapshot = None
    standbys: tuple = ()


@dataclass
class Slot:
    rank: int
    host: Host
    process: Process = None


class RankProcess(Process):
    """Its rounds have no payload. An outcome names its attempt, which decides every bit."""

    def __init__(self, world, slot):
        super().__init__(world)
        self.slot, self.host, self.next_whim = slot, slot.host, None
        self._link = connect(self, slot.host.relay, LOOPBACK_LATENCY_S)
        self._link.send(m.Hello(JoinRequest(slot.rank)))

    def on_message(self, _, message, __):
        if isinstance(message, m.Refused):
            self.kill()
        elif isinstance(message, m.Admitted | m.Missed | m.Done):
            last = message.outcome if isinstance(message, m.Done) else message.last
            self.world.record(self.slot.rank, last)
            self._go_on(last)

    def on_close(self, _):
        self.kill()

    def _go_on(self, last):
        whim, self.next_whim = self.next_whim, None
        if whim == "leave":
            self._link.send(m.Leave())
            self.kill()
            return
        if whim == "sit out":
            self._link.send(m.SitOut(WORLD, 0))
        offer = m.Offer(WORLD, _ADMIT if last.knocking else _BARRIER, Contribution(last.number + 1))
        # With no controller in their way, a thousand rounds would fit between two faults.
        is_leased = last.attempt and last.attempt.is_leased
        pause_s = 3.0 if whim else 0.05 if is_leased else 0.0
        self.later(self.world.think_s + pause_s, self._link.send, offer)

    def kill(self, *, silently=False):
        super().kill(silently=silently)
        self.world.on_death(self)


class TakeoverWorld:
    def __init__(self, seed):
        rng = self.random = random.Random(seed)
        self.clock, self.reached, self.wires = Clock(), Counter(), defaultdict(Route)
        count = rng.choice((2, 3, 3, 3, 3, 3, 3, 4, 4, 5))
        self.hosts = [
            Host(str(i), i, i == 1 or rng.random() < 0.6, i == 1 or rng.random() < 0.8)
            for i in range(count)
        ]
        self._first = Host(ORIGIN, rng.choice((0, 0, count)), stands_by=True)
        self.machines = range(max(count, self._first.machine + 1))
        self.addresses = {host.name: host for host in (*self.hosts, self._first)}
        homes = rng.sample(self.hosts, count - (rng.random() < 0.3))  # one may only vote
        self.slots = [Slot(rank, host) for rank, host in enumerate(homes)]
        self.calm_at, self.faults_left = 0.0, rng.randint(2, 4)
        self._ids = itertools.count(1)
        self._news_to_fault = None  # until the run has formed
        self._results, self._recovered = {}, set()
        self._terms = {}  # by cluster and term, the index of the state that each began from
        self._confirmed = defaultdict(int)  # by cluster, the highest index
        self._last_run, self._ended_runs = None, set()
        start_first_controller(self, self._first)
        for host in self.hosts:
            host.relay = RelayProcess(self, host)
        for slot in self.slots:
            slot.process = RankProcess(self, slot)

    @property
    def think_s(self):
        return min(max(self.calm_at - self.clock.now, 0.0) / 2, 3.0)

    def leader(self):
        """The latest, or the first controller's process if there is none."""
        found = [getattr(host.relay, "controller", None) for host in self.addresses.values()]
        live = [each for each in found if each and each.alive]
        return max(
            live, key=lambda c: c.machine.replication.mandate.term, default=self._first.relay
        )

    def routes_between(self, one, other):
        return self.wires[one.machine, other.machine], self.wires[other.machine, one.machine]

    def new_id(self, kind):
        return f"{kind}{next(self._ids)}"

    def reach(self, name, why=None):
        self.reached[name, why] += 1

    def note_delivery(self, message):
        if self._news_to_fault and isinstance(message, _NEWS):
            self._news_to_fault -= 1
            if not self._news_to_fault:
                self.clock.after(0.0, self._strike, self.faults_left)

    def _strike(self, due):
        """After so many messages, to land inside an election, or else after a while."""
        if due == self.faults_left > 0:
            self.faults_left -= 1
            self.disturb(0.0)
            self.random.choice(FAULTS)(self)
            self._news_to_fault = self.random.randint(1, self.random.choice((3, 10, 25)))
            self.clock.after(self.random.uniform(0.0, 12.0), self._strike, self.faults_left)

    def disturb(self, seconds):
        self._recovered.clear()
        self.calm_at = max(self.calm_at, self.clock.now + seconds)
        return seconds

    def on_death(self, process):
        pauses = (0.01, 0.3) if isinstance(process, RankProcess) else (0.01, 0.3, 4.0, 8.0)
        self.clock.after(self.disturb(self.random.choice(pauses)), self._restart, process)

    def _restart(self, process):
        host = process.host
        if isinstance(process, RankProcess):
            if host.relay.alive:
                process.slot.process = RankProcess(self, process.slot)
            else:
                self.clock.after(1.0, self._restart, process)
        elif host is self._first:
            start_first_controller(self, host)
        else:
            host.relay = RelayProcess(self, host)

    def on_take_over(self, host, mandate):
        key = mandate.cluster, mandate.term
        assert key not in self._terms, "two won one term"
        listening = {h.relay.machine.succession.ballot.voter.id for h in self.hosts if h.listens}
        needs_diallers = not mandate.is_elected_by(listening | {mandate.cluster})
        marks = {
            "again": self._terms,
            "the first": host is self._first,
            "dial-only": needs_diallers,
        }
        self.reach("take-over", " ".join(mark for mark, holds in marks.items() if holds))
        self._terms[key] = mandate.index
        is_latest = all(term <= mandate.term for cluster, term in self._terms if cluster == key[0])
        assert not is_latest or mandate.index >= self._confirmed[mandate.cluster], _LOST_CHANGE

    def on_confirmed(self, mandate):
        self._confirmed[mandate.cluster] = max(self._confirmed[mandate.cluster], mandate.index)
        for (cluster, term), index in self._terms.items():
            if cluster == mandate.cluster and term > mandate.term:
                assert index >= mandate.index, _LOST_CHANGE

    def record(self, rank, outcome):
        first = self._results.setdefault((outcome.run, outcome.number), outcome)
        assert first == outcome, "two ranks saw different results"
        if first is outcome and outcome.number:  # else it is old news
            assert outcome.run not in self._ended_runs, "two halves commit"
        if first is outcome and outcome.run != self._last_run and outcome.number:
            self._ended_runs.add(self._last_run)
            self._last_run = outcome.run
        if self._news_to_fault is None:
            self._news_to_fault = self.random.randint(1, 10)
        whole = len(outcome.members) == len(self.slots) and not outcome.absent
        if whole and outcome.attempt and self.clock.now >= self.calm_at:
            self._recovered.add(rank)

    def _has_lost_its_majority(self):
        """Voters without a folder, and those that resigned unheard, never come back."""
        relays = [h.relay.machine for h in self.addresses.values() if type(h.relay) is RelayProcess]
        ballots = [relay.succession.ballot for relay in relays]
        mandates = [ballot.replica.mandate for ballot in ballots]
        newest = max(mandates, key=lambda mandate: mandate.version)
        ids = {ballot.voter.id for ballot in ballots} | {newest.cluster}
        return bool(newest.electorates) and not newest.is_elected_by(ids)

    def run(self):
        """Until the faults are over and every rank has completed a round with all the others."""
        clock = self.clock
        while self.faults_left or len(self._recovered) < len(self.slots):
            clock.step()
            if clock.now > self.calm_at + 20.0 and not self.faults_left:
                if self._has_lost_its_majority():
                    self.reach("no majority")
                    break
                assert clock.now < self.calm_at + _RECOVERY_LIMIT_S, "progress did not resume"
        asked = self.reached["asking for votes", None]
        self.reached["campaign failed", None] += asked - len(self._terms)
        return self.reached
