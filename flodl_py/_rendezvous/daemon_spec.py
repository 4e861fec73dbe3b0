"""What ranks and their host daemon tell each other. None of it is secret."""

from pathlib import Path

from msgspec import Struct

from flodl_py._base.variables import variable
from flodl_py._net.address import Address, parse_status
from flodl_py._protocol.records import Failure


class Extras(Struct, frozen=True):
    """What a controller does beyond rounds."""

    state: str | None = None
    status: Address | None = None

    @staticmethod
    def from_environment() -> "Extras":
        state, status = variable("FLODL_STATE"), variable("FLODL_STATUS")
        return Extras(
            str(Path(state).absolute()) if state else None,
            parse_status(status, "FLODL_STATUS") if status else None,
        )


class Lead(Struct, frozen=True):
    """For the host daemon that holds the controller too."""

    world_size: int
    alone: bool  # there is no other host, so nothing listens beyond loopback
    extras: Extras


class HostDaemonSpec(Struct, frozen=True):
    label: str  # with the user and the salt, it says which ranks of a host share a host daemon
    controller: Address  # where the relay dials it; a lead takes a free port for 0
    lead: Lead | None = None


class DaemonPorts(Struct, frozen=True):
    relay_port: int
    controller_port: int


class Notice(Struct, frozen=True):
    """From the host daemon, to a rank's handle. It holds one or the other."""

    ready: DaemonPorts | None = None
    failure: Failure | None = None
