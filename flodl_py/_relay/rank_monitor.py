"""Finds the local ranks whose processes are stopped, or that stall in the middle of a round."""

from collections.abc import Callable, Mapping

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.log_backoff import LogBackoff
from flodl_py._protocol.actions import Outbox
from flodl_py._protocol.messages import Stopped
from flodl_py._relay.host_group import HostGroup
from flodl_py._relay.session import RankSession
from flodl_py._relay.uplink import Uplink

_SITS_OUT_AFTER = 0.15  # of the time for which a rank may be stopped: 0.75 s of 5


class RankMonitor:
    def __init__(
        self,
        groups: Mapping[int, HostGroup],
        uplink: Uplink,
        outbox: Outbox,
        deadlines: Deadlines,
        evict: Callable[[RankSession, str], None],
    ) -> None:
        self._groups = groups
        self._uplink = uplink
        self._outbox = outbox
        self._silence_s = deadlines.silence_s
        self._evict = evict
        self._log_backoff = LogBackoff(deadlines.late_notice_s)
        self._starved_at: object = None  # which chunk
        self._starved_since = 0.0

    def watch(self, session: RankSession, watched: bool, now: float) -> None:
        """While a session is watched, the relay hears of it for as long as its process runs."""
        session.lost_at = now + self._silence_s if watched else None
        if session.is_stopped:
            session.is_stopped = False
            self._uplink.send(Stopped(session.number, False))

    def tick(self, sessions: list[RankSession], paused_s: float, now: float) -> None:
        """The relay itself did not run for `paused_s`, which is held against no rank."""
        self._starved_since += paused_s
        for session in sessions:
            if session.lost_at is None:
                continue
            session.lost_at = min(session.lost_at + paused_s, now + self._silence_s)
            if session.lost_at <= now:
                self._evict(session, f"its process was stopped for {self._silence_s:g} s")
            elif session.lost_at - now <= self._silence_s * (1 - _SITS_OUT_AFTER):
                self._report_stopped(session)

    def check_late_ranks(self, group: HostGroup, limit_s: float | None, now: float) -> None:
        """The controller chases missing offers. Only the relay sees a rank stall in mid-payload."""
        attempt = group.attempt
        if not (attempt and attempt.host_fold and (late := attempt.starved_by())):
            return
        place = (attempt.plan.id, attempt.host_fold.progress)
        if self._starved_at != place:
            self._starved_at, self._starved_since = place, now
        waited_s = now - self._starved_since
        if limit_s is not None and waited_s >= limit_s:
            for session in late:
                self._evict(session, f"it stalled a round for over {limit_s:g} s (--max-wait)")
        elif self._log_backoff.due(self._starved_since, now):
            fields = {"ranks": [session.rank for session in late], "seconds": round(waited_s)}
            self._outbox.log("warning", "waiting for late ranks", **fields)

    def _report_stopped(self, session: RankSession) -> None:
        stalled = {
            group.attempt.plan.id: group
            for group in self._groups.values()
            if group.attempt and any(s.number == session.number for s in group.attempt.starved_by())
        }
        session.is_stopped = True
        self._uplink.send(Stopped(session.number, True, tuple(stalled)))
        for group in stalled.values():
            group.hand_over()
