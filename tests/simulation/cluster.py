"""Seeded hosts and daemons, and the pace at which faults strike them."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from flodl_py._controller.snapshot import Snapshot
from flodl_py._protocol.messages import Echo, Heartbeat, Probe
from flodl_py._protocol.records import BY_A_RELAY
from tests.simulation.daemons import SIZING, ControllerProcess, RelayProcess
from tests.simulation.network import Clock, Path, Process, Route


@dataclass
class Host:
    name: str
    small_shm: bool
    reach: str  # "listens", "dials", or "walled in", where only the controller can be dialled
    is_local: bool
    routes: tuple = field(default_factory=lambda: (Route(), Route()))
    relay: RelayProcess = None


@dataclass
class Slot:
    """A place for a rank, which is started again whenever its process ends."""

    rank: int
    host: Host
    shares_memory: bool
    follows: bool  # after it missed rounds, as a training rank does
    process: Process = None
    disk_is_full: bool = False
    lacks_memory: bool = False


class SimulatedCluster:
    """Subclasses define `make_rank(slot)` and `strike()`, and call `start()`."""

    sizing = SIZING
    fault_gaps = (1, 3, 9, 27, 60)  # in messages

    def __init__(self, seed, hosts=None, most_hosts=4):
        rng = self.random = random.Random(seed)
        self.clock = Clock()
        self.reached = Counter()
        self.disk = Snapshot()
        # With only faults that the deadlines cover, nobody may be lost or see an error.
        self.gentle = rng.random() < 0.2
        self.max_wait_s = 4.0 if not self.gentle and rng.random() < 0.15 else None
        self.route = "mesh" if hosts else rng.choice(("auto", "star", "mesh", "mesh"))
        reaches = rng.choices(
            ("listens", "dials", "walled in"), (7, 2, 1), k=hosts or rng.randint(1, most_hosts)
        )
        self.hosts = [
            Host(str(i), rng.random() < 0.05, reach, not i and rng.random() < 0.5)
            for i, reach in enumerate(reaches)
        ]
        self.wires = defaultdict(Route)  # between two relays, beside each one's own link
        homes = self.hosts + rng.choices(self.hosts, k=rng.randint(0, 2))
        self.slots = [
            Slot(rank, host, rng.random() < 0.7, rng.random() < 0.5)
            for rank, host in enumerate(homes)
        ]
        self.touched = set()  # the ranks that a fault has struck, or whose host it has
        self.calm_at = 0.0  # when the last fault will have ended
        self._ids = itertools.count(1)

    def start(self, faults_from):
        self.faults_from = faults_from
        self.faults_left = self.random.randint(2, 5)
        self._deliveries_to_fault = self.random.randint(1, self.fault_gaps[-1]) * len(self.hosts)
        self.controller = ControllerProcess(self)
        for host in self.hosts:
            host.relay = RelayProcess(self, host)
        for slot in self.slots:
            slot.process = self.make_rank(slot)

    def routes_between(self, one, other):
        return tuple(
            Path(a.routes[0], self.wires[a.name, b.name], b.routes[1])
            for a, b in ((one, other), (other, one))
        )

    def on_plan(self, plan):
        pass

    def on_done(self, done):
        """As a relay answers a rank."""
        if (attempt := done.outcome.attempt) and attempt.incarnation == BY_A_RELAY:
            self.reach("a leased round" if attempt.is_leased else "a repeat is committed")

    def new_id(self, kind):
        return next(self._ids) if kind == "segment" else f"{kind}{next(self._ids)}"

    def reach(self, name, why=None):
        self.reached[name, why] += 1

    def note_delivery(self, message):
        if (
            self.faults_left
            and self.clock.now >= self.faults_from
            and not isinstance(message, Heartbeat | Probe | Echo)
        ):
            self._deliveries_to_fault -= 1
            if self._deliveries_to_fault == 0:
                self.faults_left -= 1
                self._deliveries_to_fault = self.random.choice(self.fault_gaps)
                self._deliveries_to_fault += self.random.randrange(self._deliveries_to_fault)
                self._deliveries_to_fault *= max(len(self.hosts) // 2, 1)
                self.clock.after(0.0, self.strike)

    def disturb(self, seconds):
        self.calm_at = max(self.calm_at, self.clock.now + seconds)
        return seconds

    def touch(self, host):
        self.touched.update(slot.rank for slot in self.slots if slot.host is host)

    def on_death(self, process):
        self.clock.after(self.disturb(self.random.choice((0.01, 0.3, 2.0))), self._restart, process)

    def _restart(self, process):
        if isinstance(process, ControllerProcess):
            self.controller = ControllerProcess(self)
        elif isinstance(process, RelayProcess):
            process.host.relay = RelayProcess(self, process.host)
        elif process.slot.host.relay.alive:
            process.slot.process = self.make_rank(process.slot)
        else:
            self.on_death(process)
