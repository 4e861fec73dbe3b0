"""Reads the state machine and the journal into one `Overview`. It changes nothing."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import islice

from msgspec.structs import replace

from flodl_py._base.text import counted
from flodl_py._base.version import installed_version
from flodl_py._controller.history import Training, with_work
from flodl_py._controller.hosts import Host
from flodl_py._controller.journal import Journal, Recent
from flodl_py._controller.machine import Controller
from flodl_py._protocol.overview import (
    Ending,
    HostView,
    Overview,
    RankState,
    RankView,
    RunState,
    Speed,
)
from flodl_py._protocol.records import WORLD

_MUCH = 0.3  # of the time, to wait for one rank
_WARN_OF_REJECTION_S = 300.0
_WARNINGS_OF_A_KIND = 4
_NO_MAJORITY = (
    "This controller has lost touch with most hosts, and commits nothing until they are back. "
    "They may have gone on under a standby: run `flodl status` on one of them."
)


def build_overview(
    machine: Controller, journal: Journal, now: float, ending: Ending | None
) -> Overview:
    roster, world = machine.roster, machine.groups.get(WORLD)
    recent, at = journal.recent, journal.clock()
    training = journal.training or Training("", "")
    resting = {rank for rank, told in recent.by_rank.items() if told.rests}
    working = roster.members.keys() - resting
    waits = [
        (now - group.offers.opened_at, late)
        for group in machine.groups.values()
        if group.offers.opened_at is not None and (late := group.awaited())
        # A rank that rests comes to each round at once, and loses nothing by waiting there.
        if working & group.offers.by_rank.keys() or resting.issuperset(late)
    ]
    awaited = {rank for _, ranks in waits for rank in ranks}
    ranks, speed = list(_ranks(machine, journal, awaited, resting)), _speed(recent, roster.members)
    ranks_on = defaultdict(list)
    for view in ranks:
        if view.state != "joining" and view.rank in roster.members:
            ranks_on[roster.members[view.rank].session.host].append(view)
    known = sorted(machine.hosts.by_id.values(), key=lambda host: host.name)
    standbys, is_stalled = machine.replication.standby_hosts(), machine.replication.is_stalled
    hosts = [
        replace(_host(machine, host, ranks_on[host.id], speed, now), stands_by=host.id in standbys)
        for host in known
    ]
    lost, names = journal.history.lost_hosts, {host.name for host in known}
    elapsed_s, left_s = _times(journal, at)
    warnings = (
        [_NO_MAJORITY] * is_stalled,
        *(_not_finite(training), _rejections(training, at), _slow(ranks), _silent(hosts)),
    )
    state: RunState = "running" if world else "forming" if roster.waiting else "idle"
    return Overview(
        version=installed_version(),
        at=at,
        started_at=journal.started_at,
        state="stalled" if is_stalled else state,
        world_size=roster.world_size,
        round=world.last.number if world else 0,
        run=training.name if journal.training else None,
        epoch=training.epoch if journal.training else None,
        epochs=training.epochs if journal.training else None,
        waiting_for=sorted(awaited),
        waited_s=max((seconds for seconds, _ in waits), default=0.0),
        hosts=hosts,
        ranks=ranks,
        rounds=list(recent.rounds),
        metrics=dict(training.logged),
        series={name: each.points() for name, each in training.series.items() if each.buckets},
        events=list(journal.history.events),
        totals=journal.totals,
        speed=speed,
        steps=training.steps or None,
        elapsed_s=elapsed_s,
        left_s=None if is_stalled else left_s,
        ending=ending,
        lost_hosts=[lost[name] for name in sorted(lost.keys() - names)],
        gaps={name: list(each.gaps) for name, each in training.series.items() if each.gaps},
        warnings=[text for kind in warnings for text in islice(kind, _WARNINGS_OF_A_KIND)],
    )


def _times(journal: Journal, at: float) -> tuple[float | None, float | None]:
    """Gone and left."""
    run, training = journal.history.run, journal.training
    if run is None:
        return None, None
    if training is None:
        return max((run.ended_at or at) - run.formed_at, 0.0), None
    if run.ended_at is not None:
        return training.elapsed_s, None
    elapsed_s = training.elapsed_s + max(at - run.counted_at, 0.0)
    return elapsed_s, journal.recent.forecast.left_s(training.epochs, at)


def _not_finite(training: Training) -> Iterator[str]:
    for name, series in training.series.items():
        if series.is_in_gap:
            epoch, steps = series.gaps[-1][0], training.steps
            place = f"step {epoch * steps:,.0f}" if steps else f"epoch {epoch:.2f}"
            yield f"{name} has been NaN or infinite since {place}."


def _rejections(training: Training, at: float) -> Iterator[str]:
    for rank, work in sorted(training.ranks.items()):
        if work.rejected and at - work.rejected_at < _WARN_OF_REJECTION_S:
            windows = counted(work.rejected, "window")
            yield f"Rank {rank} has had {windows} rejected, the last because {work.why_rejected}."


def _slow(ranks: list[RankView]) -> Iterator[str]:
    for view in ranks:
        if view.holds_up:
            yield (
                f"Rank {view.rank} on {view.host} costs time: faster ranks wait for it "
                f"{view.holds_up:.0%} of the time."
            )


def _silent(hosts: list[HostView]) -> Iterator[str]:
    return (f"Host {host.name} does not answer." for host in hosts if host.state == "silent")


def _speed(recent: Recent, members: Container[int]) -> Speed | None:
    """The leader's. One that is gone stands in until another has spoken."""
    views = [
        ((rank in members, told.epoch), told.speed.run)
        for rank, told in recent.by_rank.items()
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
    machine: Controller, journal: Journal, awaited: set[int], resting: set[int]
) -> Iterator[RankView]:
    roster, known, recent = machine.roster, machine.hosts.by_id, journal.recent
    shares, delays = recent.shares(), recent.delays.parts()
    works = journal.training.ranks if journal.training else {}
    exits = journal.open_run.exits if journal.open_run else {}
    for rank in sorted(roster.members.keys() | roster.departed.keys()):
        member, told = roster.members.get(rank), recent.by_rank.get(rank)
        if member:
            doing = "resting" if rank in resting else _doing(machine, rank)
            is_slow = rank not in resting and delays.get(rank, 0.0) >= _MUCH
            view = RankView(
                rank,
                known[member.session.host].name,
                "waited for" if rank in awaited else doing,
                (told.samples_per_s or None) if told else None,
                estimated_gain=told.speed.gain if told and told.speed else None,
                holds_up=delays[rank] if is_slow else None,
            )
        else:
            gone = roster.departed[rank]
            view = RankView(rank, gone.host, "left" if gone.clean else "lost", why=gone.reason)
            if rank in exits and exits[rank].state == "failed":
                view = replace(view, state="failed", why=exits[rank].why)
        yield with_work(replace(view, share=shares.get(rank)), works.get(rank), is_gone=not member)
    for session, request in roster.waiting.items():
        yield RankView(request.rank, known[session.host].name, "joining")


def _doing(machine: Controller, rank: int) -> RankState:
    if any(rank in group.offers.by_rank for group in machine.groups.values()):
        return "syncing"
    return "away" if rank in machine.groups[WORLD].away else "working"
