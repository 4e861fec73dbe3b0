"""The relay without I/O: local ranks on one side, the controller and other relays on the other."""

from collections import deque
from collections.abc import Callable

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import MAX_RANKS, MAX_SUBGROUPS, Sizing
from flodl_py._net.shared_memory import Segment
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Close, Outbox, Peer, unexpected
from flodl_py._protocol.link_probe import LinkProber
from flodl_py._protocol.planning import branches
from flodl_py._protocol.records import (
    CONTROLLER,
    WORLD,
    AttemptId,
    AttemptPlan,
    Failure,
    JoinRequest,
    Outcome,
    SubgroupRef,
)
from flodl_py._reduce.dtypes import Bytes
from flodl_py._relay.block_queue import BlockQueue
from flodl_py._relay.buffers import SharedMemory
from flodl_py._relay.direct_messages import DirectMessages
from flodl_py._relay.host_group import HostGroup
from flodl_py._relay.peers import Peers
from flodl_py._relay.rank_monitor import RankMonitor
from flodl_py._relay.session import Pending, RankSession
from flodl_py._relay.succession import Footing, Succession
from flodl_py._relay.uplink import Uplink
from flodl_py.errors import ConfigError, ConnectionLostError, ProtocolError

_ENDED = Failure("lost", "This subgroup ended when its rank left the run.")


class Relay:
    def __init__(
        self,
        host: str,
        name: str,
        deadlines: Deadlines,
        sizing: Sizing,
        create_shared: Callable[[int], Segment],
        now: float,
        footing: Footing | None = None,
    ) -> None:
        """`host` names this run of the relay, and must never be used again."""
        self.outbox = Outbox()
        self.deadline = now
        self.uplink = Uplink(self.outbox, deadlines, now)
        self.succession = Succession(
            host, footing or Footing(), self.uplink, self.outbox, deadlines
        )
        self.peers = Peers(host, self.uplink, self.outbox, deadlines)
        self.memory = SharedMemory(create_shared, self.outbox)
        self.welcome: m.Welcome | None = None
        self.sessions: dict[int, RankSession] = {}  # by number
        self.host = host
        self._port = 0
        self._prober = LinkProber(self.outbox, deadlines, sizing)
        self._direct = DirectMessages(host, self.sessions, self.outbox, self.uplink, self.peers)
        self._name = name
        self._deadlines = deadlines
        self._sizing = sizing
        self._by_peer: dict[Peer, RankSession] = {}
        self._groups: dict[int, HostGroup] = {}
        self._sessions_given = 0
        self._left_cleanly: deque[int] = deque(maxlen=MAX_RANKS)
        self.monitor = RankMonitor(self._groups, self.uplink, self.outbox, deadlines, self._evict)

    def attach(self, peer: Peer, request: JoinRequest, can_map: bool, now: float) -> RankSession:
        """A rank has proved the salt."""
        self._sessions_given += 1
        session = RankSession(self._sessions_given, peer, request, can_map, now)
        self.sessions[session.number] = self._by_peer[peer] = session
        self.uplink.send(m.Join(session.number, request))
        return session

    def attach_subgroup(
        self, peer: Peer, ref: SubgroupRef, can_map: bool, now: float
    ) -> RankSession:
        """A member enters a subgroup. It need not wait for the others, or for the controller."""
        parent, world = self.sessions.get(ref.session), self._groups.get(WORLD)
        if not (parent and world and world.last.run == ref.run and parent.rank in ref.ranks):
            raise ConnectionLostError("This rank is no longer in the run. Connect again.")
        if ref.group in parent.subgroups or len(parent.subgroups) >= MAX_SUBGROUPS:
            raise ConfigError(f"A rank can have {MAX_SUBGROUPS} subgroups open. Close some.")
        session = RankSession(parent.number, peer, parent.request, can_map, now, subgroup=ref)
        parent.subgroups[ref.group] = self._by_peer[peer] = session
        self.uplink.send(m.Enter(ref))
        start = Outcome(ref.run, ref.group, 0, ref.ranks)
        self._admit(session, m.Admitted(session.number, parent.rank, start))
        return session

    def link(self, peer: Peer, address: str | None, now: float, port: int = 0) -> None:
        """The controller has proved the salt on a new connection. Relays can dial `address`."""
        self.succession.address, self._port = address, port
        self.uplink.replace(peer, now)
        self._greet(now)

    def _greet(self, now: float) -> None:
        groups = self._groups.values()
        hello = m.HostHello(
            self.host,
            self._name,
            self.uplink.dials,
            {n: m.SessionReport(s.request, s.rank is not None) for n, s in self.sessions.items()},
            tuple(self._left_cleanly),
            tuple(group.last for group in groups),
            tuple(plan for group in groups if (plan := group.relink())),
            self.succession.address,
            tuple(self.peers.by_host),
            self._prober.found,
            (
                *(m.Enter(each.subgroup) for each in self._by_peer.values() if each.subgroup),
                *(news for session in self.sessions.values() for news in session.quits),
            ),
            self.succession.ballot.voter,
            self.succession.stands_by,
            self._port,
            now,
            tuple(self._direct.last_words),
        )
        self.uplink.send(hello)
        for session in self.sessions.values():
            if session.sitting_out:
                self.uplink.send(m.SitOut(WORLD, session.number))
        for group in groups:
            group.report()

    def receive(self, peer: Peer, message: m.Message, payload: Bytes | None, now: float) -> None:
        if session := self._by_peer.get(peer):
            self._from_rank(session, message, payload, now)
        elif peer == self.uplink.peer:
            self._from_controller(message, payload, now)
        elif peer in self.peers.by_peer:
            self._from_peer(peer, message, payload, now)
        elif isinstance(message, m.Seek) or self.succession.knows(peer):
            self.succession.receive(peer, message, now)

    def heard(self, peer: Peer, now: float) -> None:
        if session := self._by_peer.get(peer):
            if session.lost_at is not None:
                self.monitor.watch(session, True, now)
        elif peer == self.uplink.peer:
            self.uplink.heard(now)
        elif peer in self.peers.by_peer:
            self.peers.heard(peer)

    def closed(self, peer: Peer, reason: str, now: float) -> None:
        if peer == self.uplink.peer:
            self.uplink.peer = None
            self.outbox.log("warning", "controller link lost", why=reason)
        elif session := self._by_peer.get(peer):
            self._remove(session, reason)
        elif peer in self.peers.by_peer:
            self.peers.closed(peer, reason, now)
        else:
            self.succession.closed(peer)

    def tick(self, now: float) -> None:
        deadlines = self._deadlines
        paused_s = now - self.deadline if now - self.deadline > deadlines.heartbeat_s else 0.0
        self.deadline = now + deadlines.heartbeat_s
        # Time for which this process did not run is nobody else's silence.
        self.uplink.excuse(paused_s, now)
        self.uplink.beat(now)
        self.succession.tick(now)
        attempts = [g.attempt for g in self._groups.values() if g.attempt and not g.attempt.held]
        in_use = {host for attempt in attempts for host in attempt.plan.partners(self.host)}
        self.peers.tick(in_use, paused_s, now)
        self.monitor.tick(list(self.sessions.values()), paused_s, now)
        for session in list(self.sessions.values()):
            if now - max(self.uplink.led_at, session.attached_at) >= deadlines.patience_s:
                text = (
                    f"The relay has had no controller for {deadlines.patience_s:g} s. Check that "
                    "`flodl controller` runs, and that this host can reach it."
                )
                self._dismiss(session, Failure("deadline", text), "it gave up on the controller")
        for session in self._by_peer.values():
            self._direct.beat(session)
            if session.waits:
                self.outbox.send(session.peer, m.Heartbeat())
        max_wait_s = self.welcome.max_wait_s if self.welcome else None
        for group in list(self._groups.values()):
            group.report()
            if overdue := group.early.overdue(now - deadlines.peer_s):
                self.uplink.send(m.AskPlan(overdue))
            self.monitor.check_late_ranks(group, max_wait_s, now)

    def shut_down(self) -> None:
        self.succession.resign()
        self.uplink.send(m.Leave())
        self.uplink.peer = None
        for session in list(self.sessions.values()):
            failure = Failure("lost", "The relay was shut down. Start it, and connect again.")
            self._dismiss(session, failure, "its relay was shut down")

    def _from_rank(
        self, session: RankSession, message: m.Message, payload: Bytes | None, now: float
    ) -> None:
        match message:
            case m.Offer():
                self._take_offer(session, message, payload, now)
            case m.Block():
                if session.pending:  # else the round was answered while the block was on its way
                    session.pending.queue.add(message, payload)
                    self._groups[session.group].advance(now)
            case m.Added() if session.unanswered:
                self._groups[session.group].added(session, message, now)
            case m.Direct() | m.Listen():
                self._direct.from_rank(session, message, payload)
            case m.SitOut(group_id, _, away):
                group = self._open_round(session, group_id, message)
                session.sitting_out = away
                self.uplink.send(m.SitOut(group_id, session.number, away))
                group.report_if_ready()
            case m.Leave(clean):
                if own := self._groups.get(session.group):
                    own.results.readers.discard(session.number)
                self._remove(session, "it left" if clean else "it left with an error", clean=clean)
                self.outbox.append(Close(session.peer))
            case _:
                raise unexpected(message)

    def _take_offer(
        self, session: RankSession, offer: m.Offer, payload: Bytes | None, now: float
    ) -> None:
        group, own = self._open_round(session, offer.group, offer), offer.contribution
        if own.number > group.last.number + 1:
            raise ProtocolError(f"Round {own.number} cannot follow {group.last.number}.")
        queue = BlockQueue(
            own.payload_bytes(offer.call), self._sizing, payload, started=offer.eager
        )
        session.pending, session.sitting_out = Pending(offer, queue), False
        try:
            group.offered(now)
        except MemoryError:
            self._evict_for_memory(group)

    def _open_round(self, session: RankSession, group_id: int, message: m.Message) -> HostGroup:
        """The rank is between rounds, so it has finished reading the last result."""
        if session.waits or group_id != session.group:
            raise unexpected(message)
        group = self._groups[group_id]
        group.results.readers.discard(session.number)
        return group

    def _from_controller(self, message: m.Message, payload: Bytes | None, now: float) -> None:
        match message:
            case m.Start(plan):
                self._pass_on(message)
                if group := self._group_of(plan.id):
                    self._start(group, plan, now)
            case m.Expect(attempt_id):
                if group := self._group_of(attempt_id):
                    group.early.expect(attempt_id, now)
                    self._start(group, group.early.named_plan(), now)
            case m.Commit(attempt_id):
                if group := self._group_of(attempt_id):
                    group.commit(attempt_id)
            case m.RoundLease():
                self.uplink.take_lease(message)
            case m.PeerGone():
                self._direct.peer_gone(message)
            case m.Decided(outcome):
                if group := self._group_of(outcome):
                    group.decide(outcome)
            case m.Admitted(number):
                if (session := self.sessions.get(number)) and session.rank is None:
                    self._admit(session, message)
            case m.Missed(number, last):
                if (session := self.sessions.get(number)) and last.group != WORLD:
                    session = session.subgroups.get(last.group)
                if session and session.pending and session.pending.number <= last.number:
                    session.pending = None
                    self.outbox.send(session.peer, message)
            case m.Dismiss(number, failure):
                if session := self.sessions.get(number):
                    self._dismiss(session, failure, failure.text)
            case m.Welcome():
                self.welcome = message
                self.uplink.welcome(now)
                self.outbox.log("info", "controller connected")
            case m.Replicate(replica):
                self.succession.keep(replica)
            case m.Located():
                if self.succession.redirected(message, now):
                    self._greet(now)
            case m.Refused(failure):
                self.outbox.append(Close(self.uplink.peer))
                self.closed(self.uplink.peer, failure.text, now)
            case m.Directory():
                self.peers.learn(message, self.succession.address is not None, now)
            case m.MeasureLink(helpers):
                self._measure_link(helpers, now)
            case m.Heartbeat():
                self.uplink.take_beat(message, now)
            case _:
                self._from_daemon(self.uplink.peer, message, payload, now)

    def _from_peer(self, peer: Peer, message: m.Message, payload: Bytes | None, now: float) -> None:
        if isinstance(message, m.Refused):
            self.peers.drop(peer, message.failure.text, now)
            return
        if isinstance(message, m.Heartbeat | m.Probe | m.Echo):
            self.peers.needs_no_answer(peer)
        if not isinstance(message, m.Heartbeat):
            self._from_daemon(peer, message, payload, now)

    def _from_daemon(
        self, peer: Peer, message: m.Message, payload: Bytes | None, now: float
    ) -> None:
        match message:
            case m.Part(attempt_id) | m.Reduced(attempt_id):
                if group := self._groups.get(attempt_id.group):
                    group.take_chunk(message, payload, now)
            case m.Start(plan):
                self._pass_on(message)
                if group := self._group_of(plan.id):
                    group.early.keep_plan(plan)
                    self._start(group, group.early.named_plan(), now)
            case m.Direct() | m.Taken():
                self._direct.arrived(message, payload)
            case m.Probe():
                self._prober.answer(peer, message, payload)
            case m.Echo():
                if found := self._prober.echoed(peer, message, now):
                    self.uplink.send(m.LinkMeasured(found))
            case _:
                raise unexpected(message)

    def _measure_link(self, helpers: tuple[str, ...], now: float) -> None:
        links = self.peers.by_host | {CONTROLLER: [self.uplink.peer]}
        if all(host in links for host in helpers):
            self._prober.begin([links[host][-1] for host in helpers], now)
        else:
            self.uplink.send(m.LinkMeasured(None))

    def _post(self, host: str, message: m.Message, payload: Bytes | None) -> None:
        if host == CONTROLLER:
            self.uplink.send(message, payload)
        else:
            self.peers.send(host, message, payload)

    def _group_of(self, of: Outcome | AttemptId) -> HostGroup | None:
        group = self._groups.get(of.group)
        return group if group and group.last.run == of.run else None

    def _admit(self, session: RankSession, admitted: m.Admitted) -> None:
        rank, last = admitted.rank, admitted.last
        group = self._group_of(last)
        if group is None:
            group = HostGroup(
                self.host,
                last,
                self.uplink,
                self.peers.by_host,
                self._post,
                self.outbox,
                self.memory,
                self._sizing,
            )
            self._groups[last.group] = group
        group.decide(last)
        session.rank = rank
        group.sessions[rank] = session
        self.outbox.send(session.peer, admitted)

    def _pass_on(self, start: m.Start) -> None:
        for host, onward in branches(start.onward, self._sizing.fan_out):
            self.peers.send(host, m.Start(start.plan, onward))

    def _start(self, group: HostGroup, plan: AttemptPlan | None, now: float) -> None:
        try:
            if plan:
                group.start(plan, now)
        except MemoryError:
            self._evict_for_memory(group)

    def _evict_for_memory(self, group: HostGroup) -> None:
        for session in [session for session in group.sessions.values() if session.pending]:
            self._evict(session, "its relay has no memory for the result or error feedback")

    def _evict(self, session: RankSession, reason: str) -> None:
        self.outbox.log("warning", "rank evicted", rank=session.rank, why=reason)
        self._dismiss(session, Failure.evicted(reason), reason)

    def _dismiss(self, session: RankSession, failure: Failure, reason: str) -> None:
        self._remove(session, reason, failure=failure)
        self.outbox.send(session.peer, m.Refused(failure))
        self.outbox.append(Close(session.peer))

    def _remove(
        self, session: RankSession, reason: str, *, clean: bool = False, failure: Failure = _ENDED
    ) -> None:
        """`failure` is for the rank's subgroups, which end with it."""
        for each in (session, *session.subgroups.values()):
            self._direct.ending(each)
        if session.subgroup:
            parent = self.sessions[session.number]
            news = m.Quit(session.group, session.number, clean)
            del parent.subgroups[session.group]
            parent.unread.pop(session.group, None)
            parent.quits.append(news)
            self.uplink.send(news)
        else:
            del self.sessions[session.number]
            if clean:
                self._left_cleanly.append(session.number)
            self.uplink.send(m.Left(session.number, clean, reason))
        self._detach(session)
        for subgroup in session.subgroups.values():
            self._detach(subgroup)
            self.outbox.send(subgroup.peer, m.Refused(failure))
            self.outbox.append(Close(subgroup.peer))

    def _detach(self, session: RankSession) -> None:
        del self._by_peer[session.peer]
        group = self._groups.get(session.group)
        if group and session.rank is not None and group.sessions.get(session.rank) is session:
            group.remove(session.rank)
            if not group.sessions:
                del self._groups[session.group]  # and its result buffer with it
