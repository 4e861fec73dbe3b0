"""Reads the state machine and the journal into one `Overview`. It changes nothing."""

import time
from collections import defaultdict
from collections.abc import Iterator

from flodl_py._base.version import installed_version
from flodl_py._controller.hosts import Host, Hosts
from flodl_py._controller.journal import Journal, RunJournal
from flodl_py._controller.machine import Controller
from flodl_py._protocol.overview import HostView, Overview, RankState, RankView
from flodl_py._protocol.records import WORLD


def build_overview(machine: Controller, journal: Journal, now: float) -> Overview:
    roster, world = machine.roster, machine.groups.get(WORLD)
    run = journal.of_run(world.last.run if world else None)
    waits = [
        (now - group.opened_at, late)
        for group in machine.groups.values()
        if group.opened_at is not None and (late := group.awaited())
    ]
    awaited = {rank for _, ranks in waits for rank in ranks}
    ranks_on = defaultdict(list)
    for rank, member in sorted(roster.members.items()):
        ranks_on[member.session.host].append(rank)
    hosts = sorted(machine.hosts.by_id.values(), key=lambda host: host.name)
    return Overview(
        version=installed_version(),
        at=time.time(),
        started_at=journal.started_at,
        state="running" if world else "forming" if roster.waiting else "idle",
        world_size=roster.world_size,
        round=world.last.number if world else 0,
        run=run.latest.run if run.latest else None,
        epoch=run.latest.epoch if run.latest else None,
        epochs=run.latest.epochs if run.latest else None,
        waiting_for=sorted(awaited),
        waited_s=max((seconds for seconds, _ in waits), default=0.0),
        hosts=[_host(machine.hosts, host, ranks_on[host.id], now) for host in hosts],
        ranks=list(_ranks(machine, run, awaited)),
        rounds=list(run.rounds),
        metrics=dict(run.logged),
        series={name: series.points() for name, series in run.series.items()},
        events=list(journal.events),
        totals=journal.totals,
    )


def _host(hosts: Hosts, host: Host, ranks: list[int], now: float) -> HostView:
    link, is_draining = hosts.bandwidths.get(host.id), host.id in hosts.draining
    return HostView(
        host.name,
        "silent" if hosts.is_silent(host, now) else "draining" if is_draining else "connected",
        ranks,
        link.bytes_per_s * 8e-6 if link else None,
        (link or host).round_trip_s * 1e3,
        host.address,
        len(hosts.neighbours(host.id)),
    )


def _ranks(machine: Controller, run: RunJournal, awaited: set[int]) -> Iterator[RankView]:
    roster, known, shares = machine.roster, machine.hosts.by_id, run.shares()
    for rank in sorted(roster.members.keys() | roster.departed.keys()):
        told = run.by_rank.get(rank)
        work = shares.get(rank), told.trained if told else None, run.logged_by.get(rank, {})
        if member := roster.members.get(rank):
            pace = (told.samples_per_s or None) if told else None
            state = "waited for" if rank in awaited else _doing(machine, rank)
            yield RankView(rank, known[member.session.host].name, state, pace, *work)
        else:
            gone = roster.departed[rank]
            yield RankView(
                rank, gone.host, "left" if gone.clean else "lost", None, *work, gone.reason
            )
    for session, request in roster.waiting.items():
        yield RankView(request.rank, known[session.host].name, "joining")


def _doing(machine: Controller, rank: int) -> RankState:
    if any(group.has_offer_of(rank) for group in machine.groups.values()):
        return "syncing"
    return "away" if rank in machine.groups[WORLD].away else "working"
