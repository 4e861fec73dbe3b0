"""One seeded run: faults strike in mid-round, and every result is checked as a rank applies it."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from flodl_py._controller.snapshot import Snapshot
from flodl_py._protocol.messages import Echo, Heartbeat, Probe
from flodl_py._protocol.records import CONTROLLER, WORLD
from tests.simulation import faults
from tests.simulation.daemons import ControllerProcess, RelayProcess
from tests.simulation.network import Clock, Path, Route
from tests.simulation.rank import RankProcess
from tests.simulation.workload import Workload

_RECOVERY_LIMIT_S = 90.0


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
    process: RankProcess = None


class World:
    def __init__(self, seed, hosts=None):
        rng = self.random = random.Random(seed)
        self.clock = Clock()
        self.reached = Counter()
        self.disk = Snapshot()
        # With only faults that the deadlines cover, nobody may be lost or see an error.
        self.gentle = rng.random() < 0.2
        self.max_wait_s = 4.0 if not self.gentle and rng.random() < 0.15 else None
        self.route = "mesh" if hosts else rng.choice(("auto", "star", "mesh", "mesh"))
        reaches = rng.choices(
            ("listens", "dials", "walled in"), (7, 2, 1), k=hosts or rng.randint(1, 4)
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
        self.workload = Workload(
            seed, len(self.slots), with_grace=rng.random() < 0.2, spoils=not hosts
        )
        self.touched = set()  # the ranks that a fault has struck, or whose host it has
        self.calm_at = 0.0  # when the last fault will have ended
        self._ids = itertools.count(1)
        self._results = {}
        self._last_plan = None
        self._faults_left = rng.randint(2, 5)
        self._deliveries_to_fault = rng.randint(1, 50) * len(self.hosts)
        self._faults_from = 0.0 if rng.random() < 0.5 and not hosts else 1.0  # once links are up
        self._owed = defaultdict(float)  # by call, what lossy results have fallen short of means
        self._recovered = set()
        self.controller = ControllerProcess(self)
        for host in self.hosts:
            host.relay = RelayProcess(self, host)
        for slot in self.slots:
            slot.process = RankProcess(self, slot)

    @property
    def think_s(self):
        """Long while a fault runs its course, so that few rounds are spent on waiting it out."""
        return min(max(max(self.calm_at, self._faults_from) - self.clock.now, 0.0) / 2, 1.5)

    def routes_between(self, one, other):
        return tuple(
            Path(a.routes[0], self.wires[a.name, b.name], b.routes[1])
            for a, b in ((one, other), (other, one))
        )

    def on_plan(self, plan):
        if len(plan.shares) < 2 or not plan.chunks() or plan.id == self._last_plan:
            return
        self._last_plan = plan.id
        route = "star" if CONTROLLER in plan.owners else "detour" if plan.detoured else "mesh"
        self.reach(f"a {route} attempt", "all-to-all" if plan.sends else plan.call.wire)
        # Every host has offered, so each has heard of all commits. None has lost its errors.
        is_settled = not plan.outcome.absent and plan.id.incarnation == 1
        if self.gentle and is_settled and plan.call.feedback:
            self._check_feedback(plan)

    def _check_feedback(self, plan):
        """The errors that the processes carry add up to just what the results have missed."""
        each_groups = [
            self.controller.machine.groups,
            *(h.relay.machine._groups for h in self.hosts),
        ]
        stores = (groups[WORLD].feedback.errors for groups in each_groups)
        carried = sum(errors.get(plan.call, 0.0) for errors in stores)
        owed = self._owed[plan.call]
        assert np.allclose(carried, owed, atol=0.01), "errors were lost, or counted twice"
        if np.any(owed):
            self.reach("errors add up")

    def new_id(self, kind):
        return next(self._ids) if kind == "segment" else f"{kind}{next(self._ids)}"

    def reach(self, name, why=None):
        self.reached[name, why] += 1

    def note_delivery(self, message):
        if (
            self._faults_left
            and self.clock.now >= self._faults_from
            and not isinstance(message, Heartbeat | Probe | Echo)
        ):
            self._deliveries_to_fault -= 1
            if self._deliveries_to_fault == 0:
                self._faults_left -= 1
                self._deliveries_to_fault = self.random.choice((1, 3, 9, 27, 60))
                self._deliveries_to_fault += self.random.randrange(self._deliveries_to_fault)
                self._deliveries_to_fault *= max(len(self.hosts) // 2, 1)
                self.clock.after(0.0, faults.strike, self)

    def disturb(self, seconds):
        self.calm_at = max(self.calm_at, self.clock.now + seconds)
        self._recovered.clear()
        return seconds

    def touch(self, host):
        self.touched.update(slot.rank for slot in self.slots if slot.host is host)

    def on_error(self, rank, failure):
        assert not self.gentle, failure.text
        assert rank in self.touched or self.max_wait_s, f"a bystander was lost: {failure.text}"

    def on_death(self, process):
        self.clock.after(self.disturb(self.random.choice((0.01, 0.3, 2.0))), self._restart, process)

    def _restart(self, process):
        if isinstance(process, ControllerProcess):
            self.controller = ControllerProcess(self)
        elif isinstance(process, RelayProcess):
            process.host.relay = RelayProcess(self, process.host)
        elif process.slot.host.relay.alive:
            process.slot.process = RankProcess(self, process.slot)
        else:
            self.on_death(process)

    def record(self, rank, outcome, order, result):
        key, workload = (outcome.run, outcome.number), self.workload
        if outcome.failure:
            self.reach(f"round raised {outcome.failure.kind}")
        elif outcome.attempt and (workload.op(key[1]), workload.root(key[1])) == (
            "broadcast",
            rank.rank,
        ):
            result = workload.values(rank.rank, outcome.number)  # the root keeps its own
        seen = (outcome, order, None if result is None else result.tobytes())
        if key not in self._results and not outcome.failure:
            shortfall = workload.check(outcome, order, result)
            if shortfall is not None:
                self._owed[workload.offer(rank.rank, outcome.number)[0]] += shortfall
        assert self._results.setdefault(key, seen) == seen, "two ranks saw different results"
        assert not self.gentle or len(outcome.members) == len(self.slots)
        whole = len(outcome.members) == len(self.slots) and not outcome.absent
        if whole and outcome.attempt and self.clock.now >= self.calm_at:
            self._recovered.add(rank.rank)

    def run(self):
        """Until the faults are over and every rank has completed a round with all the others."""
        while self._faults_left or len(self._recovered) < len(self.slots):
            self.clock.step()
            assert self.clock.now < self.calm_at + _RECOVERY_LIMIT_S, "progress did not resume"
        return self.reached
