"""Lets a relay decide the rounds of the groups whose members are all on its host.

A round then has one result by construction. The controller can decide only a round whose offers it
has been sent, and the relay decides none of which it has sent any. So a lease is taken back with
no wait. Its time limit only stops a host that is cut off, before a new run forms without it.
"""

from collections import defaultdict
from collections.abc import Mapping

from flodl_py._base.deadlines import Deadlines
from flodl_py._controller.context import Context
from flodl_py._controller.hosts import Host
from flodl_py._controller.rounds import Rounds
from flodl_py._protocol.messages import RoundLease
from flodl_py._protocol.records import WORLD


class Leases:
    def __init__(
        self, groups: Mapping[int, Rounds], context: Context, deadlines: Deadlines
    ) -> None:
        self._groups = groups
        self._context = context
        self._hosts = context.hosts
        self._lease_s = deadlines.lease_s
        self._has_news: bool | None = None  # None if the groups have changed

    def outdate(self) -> None:
        self._has_news = None

    def update(self) -> None:
        """Call before any outcome is announced, after which a stale lease could be used."""
        has_news = self._context.has_news
        if has_news == self._has_news:
            return
        self._has_news, leased = has_news, defaultdict[str, list[int]](list)
        for group_id, group in () if has_news else self._groups.items():
            membership = group.membership
            is_broken = membership.departed and membership.strict
            if len(homes := membership.hosts()) == 1 and not is_broken:
                leased[homes.pop()].append(group_id)
        for host in self._hosts.by_id.values():
            if (own := tuple(leased.get(host.id, ()))) != host.leased:
                host.leased = own
                self._grant(host)

    def renew(self, host: Host, clock: float) -> None:
        host.clock = clock
        if host.leased:
            self._grant(host)

    def _grant(self, host: Host) -> None:
        if WORLD in host.leased:
            host.runs_alone_until = host.heard_at + self._lease_s
        self._hosts.send(host.id, RoundLease(host.leased, host.clock))
