"""How ranks come into a run and go out of it, and what their relays are told."""

from collections.abc import Callable

from msgspec.structs import replace

from flodl_py._controller.context import Context
from flodl_py._controller.hosts import Host
from flodl_py._controller.roster import Departure, SessionId
from flodl_py._controller.rounds import Rounds
from flodl_py._controller.subgroups import Subgroups
from flodl_py._protocol import messages as m
from flodl_py._protocol.records import WORLD, Failure, JoinRequest, Outcome

_DRAINED = Failure("drained", "This rank was told to leave, by `flodl drain` or `flodl stop`.")


class Admission:
    def __init__(
        self,
        groups: dict[int, Rounds],
        subgroups: Subgroups,
        context: Context,
        new_run_id: Callable[[], str],
    ) -> None:
        self.arrivals: dict[SessionId, JoinRequest] = {}  # until every host has been heard
        self._groups = groups
        self._subgroups = subgroups
        self._context = context
        self._roster, self._hosts, self._outbox = context.roster, context.hosts, context.outbox
        self._new_run_id = new_run_id

    def sessions_on(self, host: Host) -> list[SessionId]:
        return self._roster.sessions_on(host.id) + [s for s in self.arrivals if s.host == host.id]

    def reconcile_sessions(self, host: Host, hello: m.HostHello) -> None:
        for session in self.sessions_on(host):
            if session.number not in hello.sessions:
                clean = session.number in hello.left_cleanly
                self.remove(session, Departure(clean, "it left" if clean else "its relay lost it"))
        for number, report in hello.sessions.items():
            session = SessionId(host.id, number)
            rank = self._roster.rank_of(session)
            if rank is not None:
                self._context.stopped.discard(rank)  # its relay says so again if it still is
                self._subgroups.forget_quits(rank)  # and these too
                if not report.admitted:
                    self._hosts.send(host.id, m.Admitted(number, rank, self._groups[WORLD].last))
            elif report.admitted:
                reason = (
                    "its host was out of reach for too long, or the controller restarted "
                    "without its --state"
                )
                self._hosts.send(host.id, m.Dismiss(number, Failure.evicted(reason)))
            elif session not in self._roster.waiting:
                self.arrivals[session] = report.request

    def queue_arrivals(self) -> None:
        for session, request in self.arrivals.items():
            if self._roster.is_drained(request):
                self._hosts.send(session.host, m.Dismiss(session.number, _DRAINED))
            elif failure := self._roster.enqueue(session, request):
                self._outbox.log("warning", "rank refused", why=failure.text)
                self._hosts.send(session.host, m.Dismiss(session.number, failure))
            elif self._groups:
                event = "rank waits to join" if request.trains else "rank waits for admit()"
                self._outbox.log("info", event, rank=request.rank)
        self.arrivals.clear()

    def try_to_form(self) -> None:
        for session in self._roster.stranded():
            self.evict(session, "the run finished before it was admitted again")
        if not self._roster.can_form():
            return
        admitted = self._roster.form()
        start = Outcome(self._new_run_id(), WORLD, 0, tuple(sorted(admitted)))
        self._groups[WORLD] = Rounds(start, self._roster, self._context)
        self._context.store()
        self._outbox.log("info", "run formed", ranks=list(start.members))
        for rank, session in admitted.items():
            self._hosts.send(session.host, m.Admitted(session.number, rank, start))

    def remove(self, session: SessionId, departure: Departure) -> None:
        self.arrivals.pop(session, None)
        host = self._hosts.by_id[session.host].name
        rank = self._roster.remove(session, replace(departure, host=host))
        if rank is None:
            return
        self._context.is_unstored = True
        self._context.stopped.discard(rank)
        if departure.clean:
            self._outbox.log("info", "rank left", rank=rank, host=host)
        else:
            self._outbox.log("warning", "rank lost", rank=rank, host=host, why=departure.reason)
        self._groups[WORLD].lose(rank)
        self._subgroups.lose(rank, departure)

    def evict(self, session: SessionId, reason: str) -> None:
        self._dismiss(session, Departure(False, reason), Failure.evicted(reason))

    def empty_draining_hosts(self) -> None:
        """A training rank reads of it in a round's outcome. No other has work to finish."""
        for host in [self._hosts.by_id[host_id] for host_id in sorted(self._hosts.draining)]:
            for session in self.sessions_on(host):
                rank = self._roster.rank_of(session)
                if rank is None or not self._roster.members[rank].trains:
                    self._dismiss(session, Departure(True, "it was drained"), _DRAINED)
            if not self.sessions_on(host):
                self._hosts.draining.remove(host.id)

    def _dismiss(self, session: SessionId, departure: Departure, failure: Failure) -> None:
        self.remove(session, departure)
        self._context.store()  # before the rank can act on it
        self._hosts.send(session.host, m.Dismiss(session.number, failure))
