"""Finds out from arguments and the environment which run to join, and joins it."""

import os
from dataclasses import dataclass, replace

import msgspec

from flodl_py.client.arguments import checked_rank
from flodl_py.client.group import Group
from flodl_py.client.session import RelaySession, Session
from flodl_py.client.solo import SoloSession
from flodl_py.errors import ConfigError
from flodl_py.wire.address import Address, default_relay_address, parse_address
from flodl_py.wire.records import Claim
from flodl_py.wire.salt import Salt, require_salt

_WORLD_SIZE_VARIABLES = (
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_NTASKS",
    "OMPI_COMM_WORLD_SIZE",
)


def connect(
    relay: str | None = None,
    rank: int | None = None,
    salt: str | bytes | None = None,
    strict: bool = False,
) -> Group:
    """Join a run. Returns when it has formed, or when its members call `admit()`.

    What is not given comes from FLODL_RELAY, RANK (else the lowest free rank), and FLODL_SALT or
    FLODL_SALT_FILE. With no relay the group is a world of one. If any rank is `strict`, every
    collective fails while a rank is missing.
    """
    session = make_session(relay, rank, salt, strict)
    session.open()
    return Group(session)


@dataclass(frozen=True)
class Destination:
    """All that it takes to connect, and to connect again."""

    relay: Address
    salt: Salt
    claim: Claim
    share_memory: bool

    def session(self) -> RelaySession:
        return RelaySession(self.relay, self.salt, self.claim, share_memory=self.share_memory)


def make_session(
    relay: str | None, rank: int | None, salt: str | bytes | None, strict: bool
) -> Session:
    destination = find_destination(relay, rank, salt, strict)
    return destination.session() if destination else SoloSession()


def find_destination(
    relay: str | None = None,
    rank: int | None = None,
    salt: str | bytes | None = None,
    strict: bool = False,
) -> Destination | None:
    """None for a world of one."""
    address = _find_relay(relay)
    if rank is None:
        rank = _integer("RANK")
    if address is None:
        if rank:
            raise ConfigError(f"Rank {rank} needs a relay to join others. Set FLODL_RELAY.")
        return None
    transport = _variable("FLODL_TRANSPORT").lower() or "auto"
    if transport not in ("auto", "socket"):
        raise ConfigError(f"FLODL_TRANSPORT must be auto or socket, but is {transport!r}.")
    claim = Claim(
        None if rank is None else checked_rank(rank, "The rank"),
        strict=bool(strict),
        restarted=bool(_integer("FLODL_RESTARTS")),
    )
    return Destination(address, require_salt(salt), claim, transport == "auto")


def find_training_destination() -> Destination | None:
    """For `join`. None if the script trains alone."""
    if (found := find_destination()) is None:
        return None
    return replace(found, claim=msgspec.structs.replace(found.claim, trains=True))


def find_replica_destination(*, speaks: bool) -> Destination | None:
    """For `join(inner_group=)`. Every process calls it, and each that `speaks` gets one."""
    if not speaks:
        return None
    if (found := find_training_destination()) is None:
        raise ConfigError("A replica needs a relay. Set FLODL_RELAY.")
    return replace(found, claim=msgspec.structs.replace(found.claim, rank=None))


def _find_relay(given: str | None) -> Address | None:
    if given is not None:
        return parse_address(given, "relay")
    if text := _variable("FLODL_RELAY"):
        return parse_address(text, "FLODL_RELAY")
    name = next((name for name in _WORLD_SIZE_VARIABLES if _variable(name)), None)
    if name is None or (size := _integer(name) or 0) <= 1:
        return None
    if text := _variable("FLODL_CONTROLLER"):
        return default_relay_address(parse_address(text, "FLODL_CONTROLLER"))
    raise ConfigError(
        f"{name} is {size}, but no relay is set, so each rank would train alone. Start the script "
        "with `flodl run`, or start `flodl relay` on this host and set FLODL_RELAY."
    )


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _integer(name: str) -> int | None:
    text = _variable(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"{name} must be a whole number, but is {text!r}.") from None
