"""The relay without I/O: local ranks on one side, the controller and other relays on the other."""

from collections import deque
from collections.abc import Callable

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import MAX_RANKS, MAX_SUBGROUPS, Sizing
from flodl_py._base.log_backoff import Nagger
from flodl_py._net.shared_memory import Segment
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Close, Outbox, Peer, unexpected
from flodl_py._protocol.link_probe import Sounder
from flodl_py._protocol.records import CONTROLLER, WORLD, Branch, Claim, Failure, Outcome, Plan
from flodl_py._reduce.dtypes import Bytes
from flodl_py._reduce.layout import layout_of
from flodl_py._relay.block_queue import Feed
from flodl_py._relay.buffers import SharedMemory
from flodl_py._relay.host_group import HostGroup
from flodl_py._relay.peers import Peers
from flodl_py._relay.session import Pending, Seat
from flodl_py._relay.uplink import Uplink
from flodl_py.errors import ConfigError, ConnectionLostError, ProtocolError

_PARENT_CLOSED = Failure("lost", "This subgroup ended when its rank left the run.")


class Relay:
    def __init__(
        self,
        host: str,
        name: str,
        deadlines: Deadlines,
        sizing: Sizing,
        create_shared: Callable[[int], Segment],
        now: float,
    ) -> None:
        """`host` names this run of the relay, and must never be used again."""
        self.outbox = Outbox()
        self.deadline = now
        self.uplink = Uplink(self.outbox, deadlines, now)
        self.peers = Peers(host, self.uplink, self.outbox, deadlines)
        self.memory = SharedMemory(create_shared, self.outbox)
        self.welcome: m.Welcome | None = None
        self.seats: dict[int, Seat] = {}  # by number
        self.host = host
        self._listens = False
        self._sounder = Sounder(self.outbox, deadlines, sizing)
        self._name = name
        self._deadlines = deadlines
        self._sizing = sizing
        self._by_peer: dict[Peer, Seat] = {}
        self._groups: dict[int, HostGroup] = {}
        self._seats_given = 0
        self._left_cleanly: deque[int] = deque(maxlen=MAX_RANKS)
        self._nagger = Nagger(deadlines.late_notice_s)
        self._starved: tuple[object, float] = (None, now)  # at which chunk, and since when

    def attach(self, peer: Peer, claim: Claim, can_map: bool, now: float) -> Seat:
        """A rank has proved the salt."""
        self._seats_given += 1
        seat = Seat(self._seats_given, peer, claim, can_map, now)
        self.seats[seat.number] = self._by_peer[peer] = seat
        self.uplink.send(m.Join(seat.number, claim))
        return seat

    def attach_branch(self, peer: Peer, branch: Branch, can_map: bool, now: float) -> Seat:
        """A member enters a subgroup. It need not wait for the others, or for the controller."""
        parent, world = self.seats.get(branch.seat), self._groups.get(WORLD)
        if not (parent and world and world.last.run == branch.run and parent.rank in branch.ranks):
            raise ConnectionLostError("This rank is no longer in the run. Connect again.")
        if branch.group in parent.branches or len(parent.branches) >= MAX_SUBGROUPS:
            raise ConfigError(f"A rank can have {MAX_SUBGROUPS} subgroups open. Close some.")
        seat = Seat(parent.number, peer, parent.claim, can_map, now, branch=branch)
        parent.branches[branch.group] = self._by_peer[peer] = seat
        self.uplink.send(m.Enter(branch))
        start = Outcome(branch.run, branch.group, 0, branch.ranks)
        self._admit(seat, m.Admitted(seat.number, parent.rank, start))
        return seat

    def watch(self, seat: Seat, watched: bool, now: float) -> None:
        """While a seat is watched, `heard` is called for as long as its process runs."""
        seat.lost_at = now + self._deadlines.silence_s if watched else None

    def link(self, peer: Peer, address: str | None, now: float) -> None:
        """The controller has proved the salt on a new connection. Relays can dial `address`."""
        self._listens = address is not None
        self.uplink.replace(peer, now)
        groups = self._groups.values()
        hello = m.HostHello(
            self.host,
            self._name,
            self.uplink.dials,
            {n: m.SeatReport(seat.claim, seat.rank is not None) for n, seat in self.seats.items()},
            tuple(self._left_cleanly),
            tuple(group.last for group in groups),
            tuple(plan for group in groups if (plan := group.relink())),
            address,
            tuple(self.peers.by_host),
            self._sounder.found,
            (
                *(m.Enter(seat.branch) for seat in self._by_peer.values() if seat.branch),
                *(news for seat in self.seats.values() for news in seat.quits),
            ),
        )
        self.uplink.send(hello)
        for seat in self.seats.values():
            if seat.sitting_out:
                self.uplink.send(m.SitOut(WORLD, seat.number))
        for group in groups:
            group.report()

    def receive(self, peer: Peer, message: m.Message, payload: Bytes | None, now: float) -> None:
        if peer == self.uplink.peer:
            self._from_controller(message, payload, now)
        elif seat := self._by_peer.get(peer):
            self._from_rank(seat, message, payload)
        elif peer in self.peers.by_peer:
            self._from_peer(peer, message, payload, now)

    def heard(self, peer: Peer, now: float) -> None:
        if peer == self.uplink.peer:
            self.uplink.heard(now)
        elif peer in self.peers.by_peer:
            self.peers.heard(peer)
        elif (seat := self._by_peer.get(peer)) and seat.lost_at is not None:
            self.watch(seat, True, now)

    def closed(self, peer: Peer, reason: str, now: float) -> None:
        if peer == self.uplink.peer:
            self.uplink.peer = None
            self.outbox.log("warning", "controller link lost", why=reason)
        elif seat := self._by_peer.get(peer):
            self._remove(seat, reason)
        elif peer in self.peers.by_peer:
            self.peers.closed(peer, reason, now)

    def tick(self, now: float) -> None:
        deadlines = self._deadlines
        paused_s = now - self.deadline if now - self.deadline > deadlines.heartbeat_s else 0.0
        self.deadline = now + deadlines.heartbeat_s
        # Time for which this process did not run is nobody else's silence.
        self.uplink.heard_at = min(self.uplink.heard_at + paused_s, now)
        self._starved = (self._starved[0], self._starved[1] + paused_s)
        self.uplink.beat()
        attempts = [g.attempt for g in self._groups.values() if g.attempt and not g.attempt.held]
        in_use = {host for attempt in attempts for host in attempt.plan.partners(self.host)}
        self.peers.tick(in_use, paused_s, now)
        for seat in list(self.seats.values()):
            if seat.lost_at is not None:
                seat.lost_at = min(seat.lost_at + paused_s, now + deadlines.silence_s)
            if seat.lost_at is not None and seat.lost_at <= now:
                self._evict(seat, f"its process was stopped for {deadlines.silence_s:g} s")
            elif now - max(self.uplink.heard_at, seat.attached_at) >= deadlines.patience_s:
                text = (
                    f"The relay has had no controller for {deadlines.patience_s:g} s. Check that "
                    "`flodl controller` runs, and that this host can reach it."
                )
                self._dismiss(seat, Failure("deadline", text), "it gave up on the controller")
        for seat in self._by_peer.values():
            if seat.pending or seat.rank is None:
                self.outbox.send(seat.peer, m.Heartbeat())
        for group in list(self._groups.values()):
            group.report()
            self._chase_the_late(group, now)

    def shut_down(self) -> None:
        self.uplink.send(m.Leave())
        self.uplink.peer = None
        for seat in list(self.seats.values()):
            failure = Failure("lost", "The relay was shut down. Start it, and connect again.")
            self._dismiss(seat, failure, "its relay was shut down")

    def _from_rank(self, seat: Seat, message: m.Message, payload: Bytes | None) -> None:
        match message:
            case m.Block():
                if seat.pending:  # else the round was answered while the block was on its way
                    seat.pending.feed.add(message, payload)
                    if attempt := self._groups[seat.group].attempt:
                        attempt.advance()
            case m.Added(finite) if seat.unanswered:
                self._groups[seat.group].added(seat, finite)
            case m.Offer(group_id, call, stake, eager):
                group = self._open_turn(seat, group_id, message)
                layout = layout_of(call.schema)
                if stake.number > group.last.number + 1:
                    raise ProtocolError(f"Round {stake.number} cannot follow {group.last.number}.")
                nbytes = layout.nbytes if stake.contributes else 0
                seat.pending = Pending(message, Feed(nbytes, self._sizing, started=eager))
                if payload is not None:
                    seat.pending.feed.add(m.Block(0, 0), payload)
                seat.sitting_out = False
                group.report_if_ready()
            case m.SitOut(group_id, _, away):
                group = self._open_turn(seat, group_id, message)
                seat.sitting_out = away
                self.uplink.send(m.SitOut(group_id, seat.number, away))
                group.report_if_ready()
            case m.Leave(clean):
                if own := self._groups.get(seat.group):
                    own.results.users.discard(seat.number)
                self._remove(seat, "it left" if clean else "it left with an error", clean=clean)
                self.outbox.append(Close(seat.peer))
            case _:
                raise unexpected(message)

    def _open_turn(self, seat: Seat, group_id: int, message: m.Message) -> HostGroup:
        """The rank is between rounds, so it has finished reading the last result."""
        if seat.rank is None or seat.pending or group_id != seat.group:
            raise unexpected(message)
        group = self._groups[group_id]
        group.results.users.discard(seat.number)
        return group

    def _from_controller(self, message: m.Message, payload: Bytes | None, now: float) -> None:
        match message:
            case m.Start(plan):
                self._start(plan)
            case m.Decided(outcome):
                if group := self._group_of(outcome):
                    group.decide(outcome)
            case m.Admitted(number):
                if (seat := self.seats.get(number)) and seat.rank is None:
                    self._admit(seat, message)
            case m.Missed(number, last):
                seat = self.seats.get(number)
                seat = seat.branches.get(last.group) if seat and last.group != WORLD else seat
                if seat and seat.pending and seat.pending.offer.stake.number <= last.number:
                    seat.pending = None
                    self.outbox.send(seat.peer, message)
            case m.Dismiss(number, failure):
                if seat := self.seats.get(number):
                    self._dismiss(seat, failure, failure.text)
            case m.Welcome():
                self.welcome = message
                self.outbox.log("info", "controller connected")
            case m.Refused(failure):
                self.outbox.append(Close(self.uplink.peer))
                self.closed(self.uplink.peer, failure.text, now)
            case m.Directory():
                self.peers.learn(message, self._listens, now)
            case m.Sound(helpers):
                self._sound(helpers, now)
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
                    group.take_chunk(message, payload)
            case m.Probe():
                self._sounder.answer(peer, message)
            case m.Echo():
                if found := self._sounder.echoed(peer, message, now):
                    self.uplink.send(m.Sounded(found))
            case _:
                raise unexpected(message)

    def _sound(self, helpers: tuple[str, ...], now: float) -> None:
        links = self.peers.by_host | {CONTROLLER: [self.uplink.peer]}
        if all(host in links for host in helpers):
            self._sounder.begin([links[host][-1] for host in helpers], now)
        else:
            self.uplink.send(m.Sounded(None))

    def _post(self, host: str, message: m.Message, payload: Bytes | None) -> None:
        if host == CONTROLLER:
            self.uplink.send(message, payload)
        else:
            self.peers.send(host, message, payload)

    def _group_of(self, outcome: Outcome) -> HostGroup | None:
        group = self._groups.get(outcome.group)
        return group if group and group.last.run == outcome.run else None

    def _admit(self, seat: Seat, admitted: m.Admitted) -> None:
        rank, last = admitted.rank, admitted.last
        group = self._group_of(last)
        if group is None:
            group = HostGroup(self.host, last, self._post, self.outbox, self.memory, self._sizing)
            self._groups[last.group] = group
        group.decide(last)
        seat.rank = rank
        group.seats[rank] = seat
        self.outbox.send(seat.peer, admitted)

    def _start(self, plan: Plan) -> None:
        if group := self._group_of(plan.outcome):
            try:
                group.start(plan)
            except MemoryError:
                for seat in [seat for seat in group.seats.values() if seat.pending]:
                    self._evict(seat, "its relay has no memory for the result or error feedback")

    def _chase_the_late(self, group: HostGroup, now: float) -> None:
        """The controller chases missing offers. Only the relay sees a rank stall in mid-payload."""
        attempt = group.attempt
        if not (attempt and attempt.host_fold and (late := attempt.starved_by())):
            return
        place = (attempt.plan.id, attempt.host_fold.progress)
        if self._starved[0] != place:
            self._starved = (place, now)
        since = self._starved[1]
        limit_s = self.welcome.max_wait_s if self.welcome else None
        if limit_s is not None and now - since >= limit_s:
            for seat in late:
                self._evict(seat, f"it stalled a round for over {limit_s:g} s (--max-wait)")
        elif self._nagger.due(since, now):
            ranks = [seat.rank for seat in late]
            self.outbox.log(
                "warning", "waiting for late ranks", ranks=ranks, seconds=round(now - since)
            )

    def _evict(self, seat: Seat, reason: str) -> None:
        self.outbox.log("warning", "rank evicted", rank=seat.rank, why=reason)
        self._dismiss(seat, Failure.evicted(reason), reason)

    def _dismiss(self, seat: Seat, failure: Failure, reason: str) -> None:
        self._remove(seat, reason, failure=failure)
        self.outbox.send(seat.peer, m.Refused(failure))
        self.outbox.append(Close(seat.peer))

    def _remove(
        self, seat: Seat, reason: str, *, clean: bool = False, failure: Failure = _PARENT_CLOSED
    ) -> None:
        """`failure` is for the rank's subgroups, which end with it."""
        if seat.branch:
            parent, news = self.seats[seat.number], m.Quit(seat.group, seat.number, clean)
            del parent.branches[seat.group]
            parent.quits.append(news)
            self.uplink.send(news)
        else:
            del self.seats[seat.number]
            if clean:
                self._left_cleanly.append(seat.number)
            self.uplink.send(m.Left(seat.number, clean, reason))
        self._unseat(seat)
        for branch in seat.branches.values():
            self._unseat(branch)
            self.outbox.send(branch.peer, m.Refused(failure))
            self.outbox.append(Close(branch.peer))

    def _unseat(self, seat: Seat) -> None:
        del self._by_peer[seat.peer]
        group = self._groups.get(seat.group)
        if group and seat.rank is not None and group.seats.get(seat.rank) is seat:
            group.remove(seat.rank)
            if not group.seats:
                del self._groups[seat.group]  # and its result buffer with it
