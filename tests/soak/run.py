"""Real daemons and ranks under bursts of faults: no wrong result, no hang and no leak."""

import contextlib
import operator
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from flodl_py._base.deadlines import Deadlines
from tests.harness.cluster import Cluster
from tests.harness.forkserver import NO_TORCH
from tests.harness.processes import Process, wait_until

# Not shortened: on a crowded machine, a relay in a large round can wait over a second for a core.
SILENCE_S = Deadlines().silence_s
HANG_S = 30
START_S = 120  # five ranks import torch's lazy parts at once
# Host 0 and its ranks are never killed, so that whatever they leak has the whole run to show.
RANKS_ON = [2, 2, 1]
REACH = ["proxy", "proxy", "dial-only"]
TAKES_OVER = "taking over as the controller"


def cluster_in(folder, *, standbys):
    """With standbys any host may have the controller, so no proxy could be put before it."""
    flags = ["--state", Path(folder, "state")]
    if not standbys:
        cluster = Cluster(RANKS_ON, flags=flags, proxied=True, reach=REACH)
    else:
        states = {host: Path(folder, f"standby{host}") for host in range(len(RANKS_ON))}
        reach = ["direct", "direct", "dial-only"]
        cluster = Cluster(RANKS_ON, flags=flags, reach=reach, states=states)
    cluster.env["FLODL_RESCUE_DIR"] = str(Path(folder, "rescues"))
    return cluster


class Soak:
    program, server = ("tests.soak.rank",), NO_TORCH
    on_a_signal = "leave and rejoin"

    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.random = random.Random(seed)
        self.faults = Counter()
        self.results = {}
        self.routes = Counter()  # how often the controller changed to each
        self.slowest_recovery_s = 0.0
        self.spare_controller = False
        self.terms = {0: None}  # the host whose relay won each, or None for the first controller
        self._bystanders = set()  # ranks that no fault of this burst has touched
        self._repairs = []  # (when, call)
        for proxy in (*cluster.proxies, *cluster.peer_proxies.values()):
            proxy.up.recording = proxy.down.recording = False
        self.ranks = [self._start_rank(rank) for rank in range(sum(RANKS_ON))]
        self._all_ranks, self._struck = list(self.ranks), []
        self._recover(START_S)

    def _start_rank(self, rank):
        own = {"FLODL_RELAY": self.cluster.relay_of(rank), "RANK": str(rank)}
        own |= {"FLODL_TRANSPORT": "socket" if rank % 2 else "auto", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", *self.program]
        return self.cluster.own(Process(command, self.cluster.env | own, self.server))

    def _host(self, host):
        ranks = (r for r, home in zip(self.ranks, self.cluster.homes, strict=True) if home == host)
        return [self.cluster.relays[host], *ranks]

    def _for_a_while(self, begin, end):
        begin()
        seconds = SILENCE_S * self.random.choice((0.1, 0.1, 0.5, 1.3))
        self._repairs.append((time.monotonic() + seconds, end))

    def _freeze(self, processes):
        self._for_a_while(
            lambda: [process.signal(signal.SIGSTOP) for process in processes],
            lambda: [process.signal(signal.SIGCONT) for process in processes],
        )

    def _kill(self, processes):
        for process in processes:
            process.kill()

    def _faults_of_links(self, host):
        rng, proxy = self.random, self.cluster.proxies[host]
        way = rng.choice((proxy.up, proxy.down))
        between = rng.choice(list(self.cluster.peer_proxies.values()))
        across = rng.choice((between.up, between.down))
        return {
            "block a link one way": (
                lambda: self._for_a_while(way.hold, way.release),
                self._host(host),
            ),
            "reset a link": (proxy.cut, self._host(host)),
            "reset links between relays": (between.cut, []),
            "block links between relays": (
                lambda: self._for_a_while(across.hold, across.release),
                [],
            ),
        }

    def _faults_of_the_leader(self):
        """The first controller shares host 0."""
        host = self.terms[max(self.terms)] or 0
        processes = self._host(host) + [self.cluster.controller] * (host == 0)
        return {
            "kill the controller's host": (lambda: self._kill(processes), processes),
            "freeze the controller's host": (lambda: self._freeze(processes), processes),
        }

    def _strike(self):
        rng, cluster = self.random, self.cluster
        host, mortal = rng.randrange(len(RANKS_ON)), rng.randrange(1, len(RANKS_ON))
        victim, anyone = rng.choice(self._host(mortal)[1:]), rng.choice(self.ranks)
        faults = {  # what each does, and which processes it may cost their place
            "kill a rank": (lambda: self._kill([victim]), [victim]),
            "kill a relay": (lambda: self._kill([cluster.relays[mortal]]), self._host(mortal)),
            "kill a host": (lambda: self._kill(self._host(mortal)), self._host(mortal)),
            "kill the controller": (lambda: self._kill([cluster.controller]), []),
            "freeze a rank": (lambda: self._freeze([anyone]), [anyone]),
            "freeze a relay": (lambda: self._freeze([cluster.relays[host]]), self._host(host)),
            "freeze a host": (lambda: self._freeze(self._host(host)), self._host(host)),
            "freeze the controller": (lambda: self._freeze([cluster.controller]), []),
            **(self._faults_of_the_leader() if cluster.states else self._faults_of_links(host)),
            self.on_a_signal: (lambda: anyone.signal(signal.SIGUSR1), [anyone]),
        }
        if self.spare_controller:
            del faults["kill the controller"]
        leaders = [name for name in faults if "controller's host" in name]
        name = rng.choice([*faults, *leaders * 2])
        strike, exposed = faults[name]
        self._bystanders -= {rank for rank, process in enumerate(self.ranks) if process in exposed}
        strike()
        self.faults[name] += 1
        self._struck.append(
            f"{name}, of ranks {[r for r, p in enumerate(self.ranks) if p in exposed]}"
        )

    def burst(self):
        self._bystanders, self._run_before = set(range(len(self.ranks))), self._run
        self._burst_began, self._struck = time.monotonic(), []
        for _ in range(self.random.choice((1, 1, 2, 3))):
            time.sleep(self.random.random() * 0.1)  # to land anywhere in a round, or in a recovery
            self._strike()
        while self._repairs:
            self._repairs.sort(key=lambda repair: -repair[0])
            when, repair = self._repairs.pop()
            time.sleep(max(when - time.monotonic(), 0))
            repair()
        self._recover()

    def burst_on_the_mesh(self):
        self.cluster.controller.kill()
        self.cluster.start_controller("--route", "mesh")
        self.cluster.controller.wait_for("route chosen", route="mesh", detoured=[])
        self.spare_controller = True
        self._recover()
        self.burst()

    def _recover(self, limit_s=HANG_S):
        cluster, started = self.cluster, time.monotonic()
        self._note_take_overs()
        while cluster.controller.records:
            if (record := cluster.controller.records.pop())["event"] == "route chosen":
                self.routes["detour" if record["detoured"] else record["route"]] += 1
        if was_killed(cluster.controller):
            cluster.start_controller()
        for rank, process in enumerate(self.ranks):
            if was_killed(process):
                self.ranks[rank] = self._start_rank(rank)
                self._all_ranks.append(self.ranks[rank])
        for host, relay in enumerate(cluster.relays):
            if was_killed(relay):
                cluster.start_relay(host, waits=not cluster.states)  # it may need the next to vote
        whole_rounds = Counter()

        def all_are_back():
            whole_rounds.update(self._check_reports(since=started))
            return all(whole_rounds[process] >= 2 for process in self.ranks)

        try:
            wait_until(all_are_back, f"all are back, after {self.faults.total()} faults", limit_s)
        except AssertionError as error:
            error.add_note(self._last_words())
            raise
        self.slowest_recovery_s = max(self.slowest_recovery_s, time.monotonic() - started)
        self._note_take_overs()

    def _last_words(self):
        named = {"the controller": self.cluster.controller}
        named |= {f"relay {host}": relay for host, relay in enumerate(self.cluster.relays)}
        named |= {f"rank {rank}": process for rank, process in enumerate(self.ranks)}
        logs = (line for name, each in named.items() for line in (f"-- {name}", *each.lines[-12:]))
        return "\n".join([f"The last burst: {self._struck}", *logs])

    def _note_take_overs(self):
        for host, process in (*enumerate(self.cluster.relays), (None, self.cluster.controller)):
            self.terms |= {record["term"]: host for record in process.events(TAKES_OVER)}

    def _check_reports(self, since):
        """Yields a process for each new round of all ranks that it began after `since`."""
        for process in self._all_ranks:
            was_killed(process)
            while process.records:
                report = process.records.pop(0)
                if report["event"] != "round":
                    continue
                run, ranks = report["run"], report["ranks"]
                result = (ranks, report["digest"])
                first = self.results.setdefault((run, report["number"]), result)
                assert first == result, f"two results for one round: {first} and {report}"
                if self._bystanders and report["began"] > self._burst_began:
                    assert run == self._run_before, "the run ended"
                    assert self._bystanders <= set(ranks), self._explain_loss(report)
                if report["began"] > since and len(ranks) == len(self.ranks):
                    self._run = run
                    yield process

    def _explain_loss(self, report):
        log = [line for line in self.cluster.controller.lines if "rank lost" in line]
        return "\n".join([f"a bystander was lost, of {self._bystanders}: {report}", *log[-5:]])

    def usage(self):
        """MiB, threads and descriptors: the least of a few looks, since rounds come and go."""
        processes = [self.cluster.controller, *self._host(0)]
        watched = [psutil.Process(process.pid) for process in processes]
        looks = []
        for _ in range(10):
            self._recover()
            looks.append(
                [(p.memory_info().rss >> 20, p.num_threads(), p.num_fds()) for p in watched]
            )
        return [tuple(map(min, zip(*each, strict=True))) for each in zip(*looks, strict=True)]


def was_killed(process):
    status = process.popen.poll()
    assert status in (None, -signal.SIGKILL), "\n".join(
        [f"it exited with {process.wait()}:", *process.lines[-30:]]
    )
    return status is not None


def soak_with_standbys(seconds, least_faults, seed=0):
    """No process lasts long enough here to show a leak."""
    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(cluster_in(folder, standbys=True)) as cluster,
    ):
        run = Soak(cluster.start(), seed)
        while (
            elapsed := time.monotonic() - started
        ) < seconds or run.faults.total() < least_faults:
            run.burst()
    cluster.assert_no_internal_errors()
    assert len(run.terms) > 1, "no standby took over"
    return {
        "seconds": round(elapsed),
        "faults": run.faults.total(),
        "by kind": dict(run.faults),
        "take-overs": len(run.terms) - 1,
        "rounds": len(run.results),
        "slowest recovery, in seconds": round(run.slowest_recovery_s, 1),
    }


def soak(seconds, least_faults, seed=0):
    """Runs for `seconds`, and longer if that is needed to reach `least_faults`."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as state:
        cluster = cluster_in(state, standbys=False)
        with contextlib.closing(cluster):
            run = Soak(cluster.start(), seed)
            for _ in range(5):  # until every buffer has been used
                run.burst()
            before = run.usage()
            while (
                elapsed := time.monotonic() - started
            ) < seconds or run.faults.total() < least_faults:
                # One controller lasts for the final third, so that its leaks show too.
                run.spare_controller = elapsed > seconds * 2 / 3
                run.burst()
            after = run.usage()
            if not run.routes["mesh"]:  # it is chosen by speeds, which a crowded machine skews
                run.burst_on_the_mesh()
    cluster.assert_no_internal_errors()
    for (mib, threads, descriptors), late in zip(before, after, strict=True):
        # A rank's own arrays for one large round are 84 MB. A leaked segment holds descriptors.
        limits = (mib + 96, threads, descriptors + 4 + len(RANKS_ON))  # links come and go
        assert all(map(operator.le, late, limits)), f"{before} grew to {after}"
    return {
        "seconds": round(elapsed),
        "faults": run.faults.total(),
        "by kind": dict(run.faults),
        "changes of route": dict(run.routes),
        "rounds": len(run.results),
        "runs": len({name for name, _ in run.results}),
        "slowest recovery, in seconds": round(run.slowest_recovery_s, 1),
        "MiB, threads and descriptors of the controller, a relay and two ranks": before,
        "the same at the end": after,
    }
