"""What the groups of a controller share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from flodl_py._base.limits import Sizing
from flodl_py._controller.hosts import Hosts
from flodl_py._controller.roster import Roster
from flodl_py._controller.routing import Router
from flodl_py._protocol.actions import Outbox


@dataclass
class Context:
    roster: Roster
    hosts: Hosts
    outbox: Outbox
    sizing: Sizing
    router: Router
    incarnation: int
    store: Callable[[], None]
    is_unstored: bool = False  # who is in a group has changed since
    checkpoint_due: bool = False
    is_probing: bool = False  # so large rounds wait: each would slow the other
    stopped: set[int] = field(default_factory=set)  # ranks whose processes are

    @property
    def has_news(self) -> bool:
        """For the ranks, which read it in a round's outcome."""
        return bool(self.roster.waiting or self.checkpoint_due or self.hosts.draining)
