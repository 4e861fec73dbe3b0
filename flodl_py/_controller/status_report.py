"""Reads the state machine and the journal into one `Overview`. It changes nothing."""

import math
import time
from collections import defaultdict
from collections.abc import Container, Iterator

from flodl_py._base.version import installed_version
from flodl_py._controller.hosts import Host
from flodl_py._controller.journal import Journal, RunJournal
from flodl_py._controller.machine import Controller
from flodl_py._protocol.overview import HostView, Overview, RankState, RankView, Speed
from flodl_py._protocol.records import WORLD


def build_overview(machine: Controller, journal: Journal, now: float) -> Overview:
    roster, world = machine.roster, machine.groups.get(WORLD)
    run = journal.of_run(world.last.run if world else None)
    resting = {rank for rank, told in run.by_rank.items() if told.rests}
    working = roster.members.keys() - resting
    waits = [
        (now - group.opened_at, late)
        for group in machine.groups.values()
        if group.opened_at is not None and (late := group.awaited())
        # A rank that rests comes to each round at once, and loses nothing by waiting there.
        if any(map(group.has_offer_of, working)) or resting.issuperset(late)
    ]
    awaited = {rank for _, ranks in waits for rank in ranks}
    ranks, speed = list(_ranks(machine, run, awaited, resting)), _speed(run, roster.members)
    ranks_on = defaultdict(list)
    for view in ranks:
        if view.state != "joining" and view.rank in roster.members:
            ranks_on[roster.members[view.rank].session.host].append(view)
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
        hosts=[_host(machine, host, ranks_on[host.id], speed, now) for host in hosts],
        ranks=ranks,
        rounds=list(run.rounds),
        metrics=dict(run.logged),
        series={name: series.points() for name, series in run.series.items()},
        events=list(journal.events),
        totals=journal.totals,
        speed=speed,
    )


def _speed(run: RunJournal, members: Container[int]) -> Speed | None:
    """The leader's. One that is gone stands in until another has spoken."""
    views = [
        ((rank in members, told.epoch), told.speed.run)
        for rank, told in run.by_rank.items()
        if told.speed and told.speed.run
    ]
    return max(views, key=lambda view: view[0])[1] if views else None


def _host(
    machine: Controller, host: Host, ranks: list[RankView], speed: Speed | None, now: float
) -> HostView:
    hosts, has_all = machine.hosts, len(ranks) == len(machine.roster.members)
    link, is_draining = hosts.bandwidths.get(host.id), host.id in hosts.draining
    return HostView(
        host.name,
        "silent" if hosts.is_silent(host, now) else "draining" if is_draining else "connected",
        [view.rank for view in ranks if view.rank is not None],
        link.bytes_per_s * 8e-6 if link else None,
        (link or host).round_trip_s * 1e3,
        host.address,
        len(hosts.neighbours(host.id)),
        _gain_of_host(ranks, speed) if speed and not has_all else None,
        bool(ranks) and all(view.state == "resting" for view in ranks),
    )


def _gain_of_host(ranks: list[RankView], speed: Speed) -> float | None:
    """That of its ranks that train. If all rest, what the best of them would add."""
    working = [view for view in ranks if view.state != "resting"]
    gains = [view.estimated_gain for view in working or ranks if view.estimated_gain is not None]
    if not gains:
        return None
    total = min(sum(gains), speed.estimated_useful_speedup) if working else max(gains)
    return total if math.isfinite(total) else None


def _ranks(
    machine: Controller, run: RunJournal, awaited: set[int], resting: set[int]
) -> Iterator[RankView]:
    roster, known, shares = machine.roster, machine.hosts.by_id, run.shares()
    for rank in sorted(roster.members.keys() | roster.departed.keys()):
        told = run.by_rank.get(rank)
        work = shares.get(rank), told.trained if told else None, run.logged_by.get(rank, {})
        if member := roster.members.get(rank):
            pace = (told.samples_per_s or None) if told else None
            doing = "resting" if rank in resting else _doing(machine, rank)
            state = "waited for" if rank in awaited else doing
            gain = told.speed.gain if told and told.speed else None
            yield RankView(rank, known[member.session.host].name, state, pace, *work, "", gain)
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
