"""What the standbys' folders hold, so that no training starts afresh while its checkpoint comes."""

from flodl_py._controller.machine import Controller
from flodl_py._protocol.histories import History


class StandbyOffers:
    def __init__(self, machine: Controller, own_host: str | None, limit_s: float) -> None:
        """A standby has `limit_s` to say what it holds. That on `own_host` has this very folder."""
        self._machine = machine
        self._own_host = own_host
        self._limit_s = limit_s
        self._held: dict[str, dict[str, History]] = {}  # by host, and then by run
        self._awaited_since: dict[str, float] = {}

    def note(self, host: str, held: dict[str, History]) -> None:
        """The caller empties `held` once the standby has sent all that it will."""
        known = self._machine.hosts.by_id
        self._held = {each: self._held[each] for each in self._held if each in known} | {host: held}

    def awaited(self, run: str, stored: History | None, now: float) -> list[str]:
        """The names of the hosts that are to send more of the run's work, or may yet offer to."""
        machine, since = self._machine, self._awaited_since
        standbys = machine.replication.standby_hosts() - {self._own_host}
        hosts = [host for host in machine.hosts.by_id.values() if host.id in standbys]
        self._awaited_since = {host.id: since.get(host.id, now) for host in hosts}

        def is_awaited(host: str) -> bool:
            if host not in self._held:
                return now - self._awaited_since[host] < self._limit_s
            held = self._held[host].get(run)
            return held is not None and (stored is None or held.outranks(stored))

        return [] if stored and stored.finished else [h.name for h in hosts if is_awaited(h.id)]
