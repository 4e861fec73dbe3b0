"""Where a rank's relay is, each time that it connects."""

import contextlib
import threading
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import msgspec

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address, default_relay_address
from flodl_py._net.control_client import Visit
from flodl_py._rendezvous.daemon_handle import Lifeline
from flodl_py._rendezvous.daemon_spec import Plan
from flodl_py._rendezvous.election import find_or_start_keeper
from flodl_py._rendezvous.routes import LOOPBACK
from flodl_py.errors import FlodlError


class Located(NamedTuple):
    address: Address
    lifeline: Lifeline | None = None  # if a keeper holds it


class RelaySource(Protocol):
    @property
    def salt(self) -> Salt: ...
    def locate(self) -> Located: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class GivenRelay:
    address: Address
    salt: Salt = field(repr=False)

    def locate(self) -> Located:
        return Located(self.address)

    def close(self) -> None:
        """Whoever started it ends it."""


class KeptRelay:
    """In a keeper, which is started whenever a rank finds none."""

    def __init__(self, plan: Plan, salt: Salt) -> None:
        self.plan = plan
        self.salt = salt
        self._lifeline: Lifeline | None = None
        self._lock = threading.Lock()  # a training stores its checkpoints from another thread

    def locate(self) -> Located:
        with self._lock:
            if self._lifeline is None or not self._lifeline.holds:
                self.close()
                if standing := self._standing_relay():
                    return Located(standing)
                self._lifeline = find_or_start_keeper(self.plan, self.salt)
                # Other hosts would not find a new controller at another port.
                where = self.plan.controller._replace(port=self._lifeline.ready.controller_port)
                self.plan = msgspec.structs.replace(self.plan, controller=where)
            return Located(Address(LOOPBACK, self._lifeline.ready.relay_port), self._lifeline)

    def _standing_relay(self) -> Address | None:
        return None

    def close(self) -> None:
        lifeline, self._lifeline = self._lifeline, None
        if lifeline:
            lifeline.close()


class RelayOfController(KeptRelay):
    """For a controller that the user runs, who may run a relay on the default port too."""

    def __init__(self, controller: Address, salt: Salt) -> None:
        super().__init__(Plan(f"controller {controller}", controller), salt)

    def _standing_relay(self) -> Address | None:
        one_try = replace(Deadlines.from_environment(), connect_s=0)
        with contextlib.suppress(FlodlError):  # nothing is there, or not this run's relay
            address = default_relay_address(self.plan.controller)
            with Visit(address, self.salt, one_try):
                return address
        return None
