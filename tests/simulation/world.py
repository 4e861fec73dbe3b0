"""One seeded run: faults strike in mid-round, and every result is checked as a rank applies it."""

from collections import defaultdict

import numpy as np

from flodl_py._protocol.records import CONTROLLER, WORLD
from tests.simulation import faults
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.direct_messages import Pair
from tests.simulation.rank import RankProcess
from tests.simulation.workload import Workload

_RECOVERY_LIMIT_S = 90.0


class World(SimulatedCluster):
    def __init__(self, seed, hosts=None):
        super().__init__(seed, hosts)
        rng = self.random
        self.workload = Workload(
            seed,
            len(self.slots),
            with_grace=rng.random() < 0.2,
            spoils=not hosts,
            is_steady=rng.random() < 0.4,
        )
        self._results = {}
        self._last_plan = None
        self._owed = defaultdict(float)  # by call, what lossy results have fallen short of means
        self._slack = 0.01
        self._recovered = set()
        self._talks = len(self.slots) > 1 and rng.random() < 0.25
        self._pair, self._has_talked = None, False
        self.start(faults_from=0.0 if rng.random() < 0.5 and not hosts else 1.0)  # links are up

    def make_rank(self, slot):
        return RankProcess(self, slot)

    def strike(self):
        faults.strike(self)

    def disturb(self, seconds):
        self._recovered.clear()
        self._has_talked = False
        return super().disturb(seconds)

    @property
    def think_s(self):
        """Long while a fault runs its course, so that few rounds are spent on waiting it out."""
        return min(max(max(self.calm_at, self.faults_from) - self.clock.now, 0.0) / 2, 1.5)

    def on_plan(self, plan):
        if len(plan.shares) < 2 or not plan.chunks() or plan.id == self._last_plan:
            return
        self._last_plan = plan.id
        route = "star" if CONTROLLER in plan.owners else "detour" if plan.detoured else "mesh"
        kind = "all-to-all" if plan.sends else "scatter" if plan.call.slices else plan.call.wire
        self.reach(f"a {route} attempt", kind)
        # Every host has offered, so each has heard of all commits. None has lost its errors.
        is_settled = not plan.outcome.absent and self.disk.incarnation == 1
        if self.gentle and is_settled and plan.call.feedback:
            self._check_feedback(plan)

    def _check_feedback(self, plan):
        """The errors that the processes carry add up to just what the results have missed."""
        each_groups = [
            self.controller.machine.groups,
            *(h.relay.machine._groups for h in self.hosts),
        ]
        stores = (groups[WORLD].feedback.errors for groups in each_groups)
        key = plan.call.errors_key
        held = [errors[key].astype(np.float32) for errors in stores if key in errors]
        # They are kept as bf16, which rounds a little of the largest away in each round.
        self._slack += sum(abs(each).max() for each in held) / 128
        owed = self._owed[plan.call]
        assert np.allclose(sum(held), owed, atol=self._slack), "errors were lost, or counted twice"
        if np.any(owed):
            self.reach("errors add up")

    def on_message_taken(self):
        self.reach("a message is taken")
        self._has_talked = self.clock.now >= self.calm_at

    def _pair_up(self, run):
        ready = [s.process for s in self.slots if s.process.alive and s.process.last]
        ready = [process for process in ready if process.last.run == run]
        if len(ready) > 1 and (self._pair is None or self._pair.has_ended):
            self._pair = Pair(self, self.random.sample(ready, 2))

    def on_error(self, rank, failure):
        assert not self.gentle, failure.text
        assert rank in self.touched or self.max_wait_s, f"a bystander was lost: {failure.text}"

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
        if self._talks:
            self._pair_up(outcome.run)
        whole = len(outcome.members) == len(self.slots) and not outcome.absent
        if whole and outcome.attempt and self.clock.now >= self.calm_at:
            self._recovered.add(rank.rank)

    def run(self):
        """Until the faults are over and every rank has completed a round with all the others."""
        while (
            self.faults_left
            or len(self._recovered) < len(self.slots)
            or self._talks > self._has_talked
        ):
            self.clock.step()
            assert self.clock.now < self.calm_at + _RECOVERY_LIMIT_S, "progress did not resume"
        return self.reached
