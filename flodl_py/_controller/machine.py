"""The controller without I/O: hosts come and go, runs form and end, and groups run rounds."""

from collections.abc import Callable
from typing import NamedTuple

from flodl_py._base.log_backoff import LogBackoff
from flodl_py._controller.admission import Admission
from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.context import Context
from flodl_py._controller.hosts import Host, Hosts
from flodl_py._controller.leases import Leases
from flodl_py._controller.probe_scheduler import ProbeScheduler
from flodl_py._controller.replication import Replication, StartAfresh
from flodl_py._controller.roster import Departure, Roster, SessionId
from flodl_py._controller.rounds import Rounds
from flodl_py._controller.routing import Router
from flodl_py._controller.snapshot import Snapshot
from flodl_py._controller.subgroups import Subgroups
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Close, Outbox, Peer, unexpected
from flodl_py._protocol.records import (
    CONTROLLER,
    WORLD,
    AttemptId,
)
from flodl_py._reduce.dtypes import Bytes


class Arrival(NamedTuple):
    """How a connection has come."""

    round_trip_s: float = 0.0
    is_local: bool = False  # from an address of this machine
    port: int = 0  # its source


class Controller:
    def __init__(
        self,
        config: ControllerConfig,
        stored: Snapshot,
        now: float,
        new_run_id: Callable[[], str],
        locate: Callable[[Peer], Arrival],
        absent_s: float | None = None,
    ) -> None:
        """The hosts that `stored` names have `absent_s` to come, by default that of any silence."""
        absent_s = absent_s or config.deadlines.silence_s
        absent_at = now + absent_s
        self.replication = Replication(stored, config.settings(), config.deadlines, absent_at)
        self.outbox: Outbox = self.replication.outbox
        self.deposits = 0  # of checkpoints, so that the standbys know when to copy one
        self.deadline = now
        self._config = config
        self._locate = locate
        self.roster = Roster(config.world_size, dict(stored.members), dict(stored.departed))
        self.hosts = Hosts(self.outbox, config.deadlines, absent_s)
        router = Router(self.hosts, config.route, config.sizing.brief_bytes)
        self._probes = ProbeScheduler(
            self.hosts, self.outbox, config.deadlines, config.sizing, router
        )
        self._context = Context(
            self.roster,
            self.hosts,
            self.outbox,
            config.sizing,
            router,
            stored.incarnation + 1,
            self._store,
        )
        self.groups: dict[int, Rounds] = {}
        self._subgroups = Subgroups(stored.subgroups, self.groups, self._context)
        for last in stored.outcomes:
            membership = self._subgroups.by_id.get(last.group, self.roster)
            self.groups[last.group] = Rounds(last, membership, self._context)
        self._admission = Admission(self.groups, self._subgroups, self._context, new_run_id)
        self._leases = Leases(self.groups, self._context, config.deadlines)
        self._log_backoff = LogBackoff(config.deadlines.late_notice_s)
        self._waiting_since: float | None = None
        for host_id, name in stored.host_names.items():
            self.hosts.expect(host_id, name, absent_at)
        self.hosts.draining.update(stored.draining)
        self._store()
        if self.groups:
            self.outbox.log("info", "run resumed", ranks=sorted(stored.members))

    def receive(self, peer: Peer, message: m.Message, payload: Bytes | None, now: float) -> None:
        if self.replication.takes(peer, message):
            return
        host = self.hosts.by_peer.get(peer)
        match message:
            case m.Heartbeat():
                if host and not self.replication.is_waiting:
                    self._leases.renew(host, message.clock)
                return
            case m.Direct() | m.Taken() if host:
                self._subgroups.pairs.forward(message, payload)
                return
            case m.Seek():
                self.replication.answer(peer, message, has_run=self.has_run)
                return
            case m.Part(attempt) | m.Reduced(attempt) if host:
                group = self.groups.get(attempt.group)
                if not (group and group.take_chunk(message, payload)):
                    return
            case m.Probe():  # also from `flodl doctor`
                self._probes.prober.answer(peer, message, payload)
                return
            case m.Echo() if host:
                if not (found := self._probes.prober.echoed(peer, message, now)):
                    return
                self._probes.report(CONTROLLER, found, now)
            case m.LinkMeasured(found) if host:
                self._probes.report(host.id, found, now)
            case m.Replicated(index):
                self.replication.confirm(peer, index)
            case m.Refused(failure):
                self.outbox.append(Close(peer))
                self.closed(peer, failure.text, now)
            case _ if host:
                self._from_host(host, message)
            case m.HostHello():
                self._greet(peer, message, now)
            case m.Lease():
                self._lease(peer, message, now)
            case m.Retire(rank):
                self.roster.retire(peer, rank)
            case _:
                raise unexpected(message)
        self._settle(now)

    @property
    def has_run(self) -> bool:
        return bool(self.groups)

    def ask_for_checkpoint(self, due: bool) -> None:
        """The outcomes of the rounds that start from now on say so."""
        self._context.checkpoint_due = due
        self._leases.update()

    def drain(self, name: str | None, now: float) -> list[SessionId]:
        """Have the ranks leave the hosts of this name, or all. Returns those that were there."""
        sessions = []
        for host in self.hosts.by_id.values():
            if name in (None, host.name) and (own := self._admission.sessions_on(host)):
                sessions += own
                if host.id not in self.hosts.draining:
                    self.hosts.draining.add(host.id)
                    self._store()
                    self.outbox.log("info", "draining", host=host.name)
        self._settle(now)
        return sessions

    def drain_launchers(self, name: str | None) -> int:
        """Returns how many of their ranks are not connected, and will be turned away."""
        requests = (*self.roster.waiting.values(), *self._admission.arrivals.values())
        connected, count = self.roster.members.keys() | {request.rank for request in requests}, 0
        for launcher, ranks in self.roster.drain_leases(name).items():
            count += len(ranks - connected - self.roster.have_left(launcher))
            for rank in sorted(ranks):
                self.outbox.send(launcher, m.Retire(rank))
        return count

    def heard(self, peer: Peer, now: float) -> None:
        self.hosts.heard(peer, now)
        self.roster.renew(peer, now)

    def closed(self, peer: Peer, reason: str, now: float) -> None:
        self.roster.release(peer)
        self.replication.closed(peer)
        if host := self.hosts.by_peer.get(peer):
            self.hosts.detach(host, reason, now)
            self.deadline = min(self.deadline, host.lost_at)

    def tick(self, now: float) -> None:
        beat_s = self._config.deadlines.heartbeat_s
        if (paused_s := now - self.deadline) > beat_s:
            self.hosts.excuse(paused_s, now)
            for group in self.groups.values():
                group.offers.excuse(paused_s, now)
        for launcher in self.roster.expire_leases(now - self._config.deadlines.silence_s):
            self.outbox.append(Close(launcher))
        for host in self.hosts.overdue(now):
            self._lose_host(host, host.reason)
        self.replication.tick(now)
        if self._is_superseded_by_arrivals(now):
            self.replication.outbox.bypass(StartAfresh())
        self.hosts.beat(now, self.replication.is_stalled, self.deposits)
        self._probes.tick(now)
        self._check_late_ranks(now)
        self.deadline = min([now + beat_s, *(h.lost_at for h in self.hosts.by_id.values())])
        self._settle(now)

    def _is_superseded_by_arrivals(self, now: float) -> bool:
        """Without a majority it waits for ever, unless a whole new run has been started here."""
        is_first = self.replication.mandate.term == 0  # a standby has no say in starting a run
        if not is_first or self.replication.stalled_for(now) < 2 * self._config.deadlines.silence_s:
            return False
        if not self.roster.hosts() <= self.hosts.detached:
            return False
        requests = self._admission.arrivals.values()
        fresh = sum(not (request.restarted or request.carries_on) for request in requests)
        return fresh >= self._config.world_size

    def _lease(self, peer: Peer, lease: m.Lease, now: float) -> None:
        ranks = self.roster.lease(peer, lease.count, lease.ranks, now, lease.name, lease.drained)
        self.outbox.send(peer, m.Leased(ranks, self._config.world_size))
        members = self.roster.members
        if any(r in members and members[r].session.host in self.hosts.draining for r in ranks):
            self.drain_launchers(lease.name)

    def _from_host(self, host: Host, message: m.Message) -> None:
        match message:
            case m.Offers(group_id, call, contributions, basis):
                if group := self.groups.get(group_id):
                    for number, contribution in contributions.items():
                        rank = self.roster.rank_of(SessionId(host.id, number))
                        if rank in group.membership.members:
                            group.offers.add(rank, call, contribution)
                    if basis:
                        group.note_begun(basis, call)
            case m.LeasedRounds(summaries):
                for summary in summaries:
                    if group := self.groups.get(summary.outcome.group):
                        group.take_leased(summary)
            case m.AskPlan(attempt):
                if group := self.groups.get(attempt.group):
                    group.send_plan(host.id, attempt)
            case m.Held(attempt):
                if group := self.groups.get(attempt.group):
                    group.held(host.id, attempt)
            case m.Abort(attempt):
                if group := self.groups.get(attempt.group):
                    group.abort(message)
            case m.SitOut(group_id, number, away):
                rank = self.roster.rank_of(SessionId(host.id, number))
                if rank is not None and (group := self.groups.get(group_id)):
                    group.sit_out(rank, away)
            case m.Stopped(number, still, stalls):
                if (rank := self.roster.rank_of(SessionId(host.id, number))) is not None:
                    self._note_stopped(rank, host, still, stalls)
            case m.Linked(other, up):
                self.hosts.note_link(host, other, up)
                for group in () if up else self.groups.values():
                    group.unlink(host.id, other)
            case m.Join(number, request):
                self._admission.arrivals[SessionId(host.id, number)] = request
            case m.Enter(ref):
                if self.roster.rank_of(SessionId(host.id, ref.session)) is not None:
                    self._subgroups.enter(ref)
            case m.Quit(group_id, number, clean):
                if (rank := self.roster.rank_of(SessionId(host.id, number))) is not None:
                    self._subgroups.quit(group_id, rank, clean)
            case m.Left(number, clean, reason):
                self._admission.remove(SessionId(host.id, number), Departure(clean, reason))
            case m.Leave():
                self.replication.resign(host.peer)
                self._lose_host(host, "was shut down")
            case _:
                raise unexpected(message)

    def _note_stopped(
        self, rank: int, host: Host, still: bool, stalls: tuple[AttemptId, ...]
    ) -> None:
        stopped = self._context.stopped
        if still and rank not in stopped:
            self.outbox.log("warning", "rank is stopped", rank=rank, host=host.name)
        (stopped.add if still else stopped.discard)(rank)
        for attempt in stalls:
            if group := self.groups.get(attempt.group):
                group.stall(attempt, rank)

    def _greet(self, peer: Peer, hello: m.HostHello, now: float) -> None:
        known = self.hosts.by_id.get(hello.host)
        if known is None:
            self.hosts.note_restart(hello.name, now)
        host = known or self.hosts.expect(hello.host, hello.name, now)
        if hello.dial <= host.dial:  # overtaken by a later connection, so its news is stale
            self.outbox.append(Close(peer))
            return
        arrival = self._locate(peer)
        host.dial, host.round_trip_s = hello.dial, arrival.round_trip_s
        host.is_indirect = hello.port != arrival.port
        host.is_local = arrival.is_local and not host.is_indirect
        self.hosts.attach(host, peer, now)
        self.replication.attach(peer, hello)
        self.outbox.log("info", "relay reconnected" if known else "relay connected", host=host.name)
        self.outbox.send(peer, m.Welcome(self._config.world_size, self._config.max_wait_s))
        if hello.bandwidth:
            self._probes.recall(host.id, hello.bandwidth, now)
        if self._config.route != "star":
            host.address, host.links = hello.address, set(hello.links)
            self.hosts.introduce(host)
        for outcome in hello.outcomes:
            if group := self.groups.get(outcome.group):
                group.learn(outcome)
        for taken in hello.taken:
            self._subgroups.pairs.forward(taken)
        self._admission.reconcile_sessions(host, hello)
        for news in hello.subgroups:
            self._from_host(host, news)
        held = {plan.id.group: plan for plan in hello.held}
        for group_id, group in self.groups.items():
            if host.id in group.membership.hosts():
                self.outbox.send(peer, m.Decided(group.last))
                group.resume(host.id, held.get(group_id))
        self._leases.renew(host, hello.clock)

    def _lose_host(self, host: Host, what: str) -> None:
        sessions = self._admission.sessions_on(host)
        self.outbox.log("warning" if sessions else "info", "relay gone", host=host.name, why=what)
        for session in sessions:
            self._admission.remove(session, Departure(False, f"its host {host.name!r} {what}"))
        self.hosts.forget(host)
        self.replication.forget(host.id)

    def _settle(self, now: float) -> None:
        """Take every step that the state now allows."""
        if self.hosts.detached and not self.hosts.detached.isdisjoint(self.roster.hosts()):
            return  # it may hold a commit that nobody else heard, or free a rank number
        if self.hosts.draining:
            self._admission.empty_draining_hosts()
        if self.groups and not self.roster.members:
            self.outbox.log("info", "run ended", rounds=self.groups[WORLD].last.number)
            self.groups.clear()
            self.roster.end_run()
        if self._context.is_unstored:
            self._store()
        self._subgroups.pairs.tell_who_is_left()
        is_complete = not (self.hosts.detached or self.replication.is_waiting)
        if self._admission.arrivals and is_complete:
            self._admission.queue_arrivals()
        if not self.groups and is_complete:
            self._admission.try_to_form()
        groups = self.groups.values()
        if not any(group.is_under_way for group in groups):
            self._probes.start_jobs(now, round_waits=any(g.offers.by_rank for g in groups))
        self._context.is_probing = now < self._probes.holds_rounds_until
        if self._context.is_probing:
            self.deadline = min(self.deadline, self._probes.holds_rounds_until)
        self._leases.update()
        for group in groups:
            group.advance(now)
            self.deadline = min(self.deadline, group.grace_ends_at())
        self._leases.update()
        if not any(group.is_under_way or group.offers.by_rank for group in groups):
            self._probes.start_jobs(now, round_waits=False)  # a commit has just freed the links

    def _check_late_ranks(self, now: float) -> None:
        if self.groups or not self.roster.waiting:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = now
        elif self._log_backoff.due(self._waiting_since, now):
            joined, needed = len(self.roster.waiting), self._config.world_size
            self.outbox.log("info", "waiting for the run to form", joined=joined, needed=needed)
        for group in list(self.groups.values()):
            if self.hosts.detached or self.hosts.alone_since is not None:
                # Offers may be on the way.
                group.offers.excuse(self._config.deadlines.heartbeat_s, now)
                continue
            if (opened_at := group.offers.opened_at) is None or not (late := group.awaited()):
                continue
            waited_s, limit_s = now - opened_at, self._config.max_wait_s
            if limit_s is not None and waited_s >= limit_s:
                for rank in self.roster.members.keys() & late:
                    reason = f"it was over {limit_s:g} s late for a round (--max-wait)"
                    self._admission.evict(self.roster.members[rank].session, reason)
            elif self._log_backoff.due(opened_at, now):
                fields = {"ranks": late, "round": group.last.number + 1, "seconds": round(waited_s)}
                self.outbox.log("warning", "waiting for late ranks", **fields)

    def _store(self) -> None:
        self._context.is_unstored = False
        self._leases.outdate()
        roster = self.roster
        snapshot = Snapshot(
            self._context.incarnation,
            {host: self.hosts.by_id[host].name for host in sorted(roster.hosts())},
            dict(roster.members),
            dict(roster.departed),
            tuple(group.last for group in self.groups.values()),
            self._subgroups.stored(),
            tuple(sorted(self.hosts.draining & roster.hosts())),
        )
        self.replication.store(snapshot)
