"""Where a rank's relay is, each time that it connects."""

import contextlib
import threading
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import msgspec

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address, default_relay_address
from flodl_py._net.control_client import ControlClient
from flodl_py._rendezvous.daemon_handle import DaemonHandle
from flodl_py._rendezvous.daemon_spec import HostDaemonSpec
from flodl_py._rendezvous.election import find_or_start_daemon
from flodl_py._rendezvous.routes import LOOPBACK
from flodl_py.errors import FlodlError


class Located(NamedTuple):
    address: Address
    handle: DaemonHandle | None = None  # if a host daemon holds it


@dataclass(frozen=True)
class GivenRelay:
    address: Address
    salt: Salt = field(repr=False)

    def locate(self) -> Located:
        return Located(self.address)

    def close(self) -> None:
        """Whoever started it ends it."""


class ManagedRelay:
    """In a host daemon, which is started whenever a rank finds none."""

    def __init__(self, spec: HostDaemonSpec, salt: Salt) -> None:
        self.spec = spec
        self.salt = salt
        self._handle: DaemonHandle | None = None
        self._lock = threading.Lock()  # a training stores its checkpoints from another thread

    def locate(self) -> Located:
        with self._lock:
            if self._handle is None or not self._handle.holds:
                self.close()
                if existing := self._existing_relay():
                    return Located(existing)
                self._handle = find_or_start_daemon(self.spec, self.salt)
                # Other hosts would not find a new controller at another port.
                where = self.spec.controller._replace(port=self._handle.ready.controller_port)
                self.spec = msgspec.structs.replace(self.spec, controller=where)
            return Located(Address(LOOPBACK, self._handle.ready.relay_port), self._handle)

    def _existing_relay(self) -> Address | None:
        return None

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            handle.close()


class RelayOfController(ManagedRelay):
    """For a controller that the user runs, who may run a relay on the default port too."""

    def __init__(self, controller: Address, salt: Salt) -> None:
        super().__init__(HostDaemonSpec(f"controller {controller}", controller), salt)

    def _existing_relay(self) -> Address | None:
        one_try = replace(Deadlines.from_environment(), connect_s=0)
        with contextlib.suppress(FlodlError):  # nothing is there, or not this run's relay
            address = default_relay_address(self.spec.controller)
            with ControlClient(address, self.salt, one_try):
                return address
        return None


RelaySource: TypeAlias = GivenRelay | ManagedRelay
