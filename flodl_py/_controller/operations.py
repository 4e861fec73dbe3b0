"""What an operator asks of a running controller: its status, and that ranks leave."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from flodl_py._base.deadlines import Deadlines
from flodl_py._controller.machine import Controller
from flodl_py._controller.roster import SessionId
from flodl_py._net.driver import Driver
from flodl_py._protocol.overview import Overview
from flodl_py.errors import ConfigError

_NAMED_HOSTS = 20


@dataclass(frozen=True)
class Operations:
    machine: Controller
    driver: Driver
    overview: Callable[[], Overview]
    deadlines: Deadlines

    async def drain(self, name: str | None) -> tuple[int, int, int]:
        """How many ranks left, remain, and are turned away. Cancelling calls none back."""
        names = sorted({host.name for host in self.machine.hosts.by_id.values()})
        if name is not None and name not in names:
            known = ", ".join(map(repr, names[:_NAMED_HOSTS])) or "none"
            more = ", and more in `flodl status`" * (len(names) > _NAMED_HOSTS)
            raise ConfigError(f"The controller knows no host {name!r}. It knows {known}{more}.")
        asked: set[SessionId] = set()
        turned_away = self.machine.drain_launchers(name)
        # Again and again, to catch a rank or a host that comes in meanwhile.
        while sessions := self.machine.drain(name, self.driver.now()):
            asked.update(sessions)
            self.driver.flush()
            await asyncio.sleep(self.deadlines.heartbeat_s)
        self.driver.flush()
        return len(asked), len(self.machine.roster.members), turned_away
