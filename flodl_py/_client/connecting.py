"""Finds out from arguments and the environment which run to join, and joins it."""

import shlex
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

from flodl_py._base.arguments import checked_rank
from flodl_py._base.logs import get_logger
from flodl_py._base.salt import Salt, require_salt
from flodl_py._base.variables import choice, integer, variable
from flodl_py._client.group import Group
from flodl_py._client.session import RelaySession, Session
from flodl_py._client.solo import SoloSession
from flodl_py._net.address import Address, parse_address
from flodl_py._protocol.records import JoinRequest
from flodl_py._rendezvous import detect
from flodl_py._rendezvous.detection import is_torchrun
from flodl_py._rendezvous.finding import named_relay, relay_of_launch, relay_of_replicas
from flodl_py._rendezvous.relays import GivenRelay, RelaySource
from flodl_py.errors import ConfigError


def connect(
    relay: str | None = None,
    rank: int | None = None,
    salt: str | bytes | None = None,
    strict: bool = False,
) -> Group:
    """Join a run. Returns when it has formed, or when its members call `admit()`.

    What is not given comes from FLODL_RELAY, RANK (else the lowest free rank), and FLODL_SALT or
    FLODL_SALT_FILE. With no relay, ranks of torchrun or Slurm find or start their own, and any
    other process is a world of one. If any rank is `strict`, every collective fails while a rank
    is missing.
    """
    session = make_session(relay, rank, salt, strict)
    session.open()
    return Group(session)


@dataclass(frozen=True)
class Destination:
    """All that it takes to connect, and to connect again."""

    source: RelaySource
    request: JoinRequest
    share_memory: bool

    @property
    def relay(self) -> Address:
        """Where it is now. Like `session`, this replaces a host daemon that has died."""
        return self.source.locate().address

    @property
    def salt(self) -> Salt:
        return self.source.salt

    def session(self) -> RelaySession:
        return _GuardedSession(self)


class _GuardedSession(RelaySession):
    """If a host daemon holds its relay and fails, `open` raises that failure at once."""

    def __init__(self, to: Destination) -> None:
        relay, self._handle = to.source.locate()
        super().__init__(relay, to.salt, to.request, share_memory=to.share_memory)

    def open(self, waiting: Callable[[], None] | None = None) -> None:
        with self._handle.guarding(self.interrupt) if self._handle else nullcontext():
            super().open(waiting)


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
    *,
    trains: bool = False,
) -> Destination | None:
    """None for a world of one. It may wait for the launcher's other ranks."""
    found = detect()
    launcher, share_memory = found.launcher, _shares_memory()
    # Several launches may join one run, and each counts from 0.
    flexible = rank is None and trains and is_torchrun()
    if rank is None:
        rank = integer("RANK")
    if rank is None and launcher and launcher.size > 1:
        rank, flexible = launcher.rank, True
    if rank is not None:
        rank = checked_rank(rank, "The rank")
    request = JoinRequest(rank, bool(strict), _is_restarted(), trains=trains, flexible=flexible)
    source: RelaySource | None = None
    if relay is not None:
        source = GivenRelay(parse_address(relay, "relay"), require_salt(salt))
    elif found.is_rank:
        source = named_relay(found, salt) or (relay_of_launch(launcher, salt) if launcher else None)
    if source is None and rank:
        raise ConfigError(f"Rank {rank} needs a relay to join others. Set FLODL_RELAY.")
    if source is None:
        _say_alone(found.controller, variable("FLODL_FROM") if trains else "", trains)
    return Destination(source, request, share_memory) if source else None


@cache  # a callback asks several times
def _say_alone(controller: str, origin: str, trains: bool) -> None:
    """For a process whose variables suggest a run that it is no part of."""
    script = shlex.quote(sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else "train.py")
    if controller:
        get_logger("training" if trains else "client").warning(
            f"this process is {'training' if trains else 'running'} alone",
            why="FLODL_CONTROLLER is set, but no launcher started it",
            advice=f"To join that run, start it with `flodl run --controller "
            f"{shlex.quote(controller)} {script}`, or with torchrun or srun.",
        )
    if origin:
        get_logger("training").warning(
            "this process is training alone, so FLODL_FROM has no effect",
            advice=f"Start it with `flodl run --state DIR --run NEW {script}`.",
        )


def find_training_destination() -> Destination | None:
    """For `join`. None if the script trains alone."""
    return find_destination(trains=True)


def find_replica_destination(*, connects: bool) -> Destination | None:
    """For `join(inner_group=)`. Every process calls it, and each that `connects` gets one."""
    request, share_memory = JoinRequest(restarted=_is_restarted(), trains=True), _shares_memory()
    source = named_relay(detect()) or relay_of_replicas(connects=connects)
    return Destination(source, request, share_memory) if connects else None


def strict_destination(source: RelaySource, rank: int) -> Destination:
    """For the torch.distributed backend, whose ranks are torch's."""
    return Destination(source, JoinRequest(rank, True, _is_restarted()), _shares_memory())


def _shares_memory() -> bool:
    return choice("FLODL_TRANSPORT", ("auto", "socket"), "auto") == "auto"


def _is_restarted() -> bool:
    return bool(integer("FLODL_RESTARTS"))
