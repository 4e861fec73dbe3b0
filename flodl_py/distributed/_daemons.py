"""Starts a controller, and a relay on each host, for ranks whose launcher started neither.

The lowest rank on each host starts a keeper process, and every rank there holds a lifeline to it.
No part needs torch.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

import flodl_py
from flodl_py.client.forks import disown_in_children
from flodl_py.distributed._meeting import Attendee, Board, Card
from flodl_py.errors import ConnectionLostError
from flodl_py.wire.address import Address, is_loopback, listen, local_address
from flodl_py.wire.salt import Salt

_LOOPBACK = "127.0.0.1"
_KEEPER = Path(__file__).with_name("_keeper.py")


class _Door(msgspec.Struct):
    """How the ranks of a host reach its keeper."""

    relay_port: int
    lifeline: str  # a name in the abstract namespace of Unix sockets, so no file is left behind


class Daemons:
    """One rank's hold on its host's daemons. They end when every hold is closed, or has died."""

    def __init__(self, door: _Door, salt: Salt) -> None:
        self.relay = Address(_LOOPBACK, door.relay_port)
        self.salt = salt
        self._lifeline = socket.socket(socket.AF_UNIX)
        try:
            self._lifeline.connect(f"\0{door.lifeline}")
        except OSError as error:
            self.close()
            raise ConnectionLostError(
                f"This host's relay ended as it started: {error.strerror}. See the log of the "
                "lowest rank on this host."
            ) from None
        disown_in_children(self)

    def close(self) -> None:
        self._lifeline.close()

    disown = close


def start_daemons(board: Board, rank: int, size: int) -> Daemons:
    """Every rank calls this. It returns once the relay can be dialled."""
    attendee = Attendee(board, rank, _address_towards(board.host or socket.gethostname()))
    if rank == 0:
        return _lead(board, attendee, size)
    orders, salt = attendee.await_orders()
    key = f"{orders.meeting}/door/{orders.starter}"
    if orders.starter != rank:
        return Daemons(board.wait(orders.starter, lambda: board.peek(key, _Door)), salt)
    host = orders.controller_host or board.host or socket.gethostname()
    return _start_keeper(board, key, salt, Address(host, orders.controller_port))


def _lead(board: Board, attendee: Attendee, size: int) -> Daemons:
    cards = attendee.collect_cards(size)
    remote = [card for card in cards if card.host != cards[0].host]
    own = _own_address(board, cards[0], remote) if remote else _LOOPBACK
    if own is None:
        attendee.refuse(
            cards,
            "The ranks are on several hosts, but rank 0 knows no address of its own that the "
            "others can reach. Set MASTER_ADDR to one on every host.",
        )
    everywhere = "::" if ":" in own else "0.0.0.0"
    with listen(Address(everywhere if remote else own, 0), "FLODL_RELAY") as sock:
        port = local_address(sock).port
        # The name by which the others reach the store works through NAT too, unlike `own`.
        hosts_the_store = board.host is not None and _is_here(board.host)
        salt = attendee.give_orders(cards, None if hosts_the_store else own, port)
        key = f"{attendee.meeting}/door/0"
        return _start_keeper(board, key, salt, Address(own, port), (sock, size), alone=not remote)


def _own_address(board: Board, own: Card, remote: list[Card]) -> str | None:
    """One that other hosts can dial. A host's own name often stands for loopback."""
    if own.address and not is_loopback(own.address):
        return own.address
    for card in remote:
        if card.address and (found := _address_towards(card.address)) and not is_loopback(found):
            return found
    # If all reach one store over loopback, they are only other users or containers of this host.
    return own.address if board.host else None


def _route_to(host: str) -> tuple[str, str] | None:
    """The local and the far address. Connecting a datagram socket sends nothing."""
    try:
        choices = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, where in sorted(choices, key=lambda x: x[0] != socket.AF_INET):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(where)
            return local_address(probe).host, str(where[0])
    return None


def _address_towards(host: str) -> str | None:
    route = _route_to(host)
    return route[0] if route else None


def _is_here(host: str) -> bool:
    route = _route_to(host)
    return route is not None and (route[0] == route[1] or is_loopback(route[0]))


def _start_keeper(
    board: Board,
    key: str,
    salt: Salt,
    controller: Address,
    lead: tuple[socket.socket, int] | None = None,
    *,
    alone: bool = False,
) -> Daemons:
    """`lead` is the controller's socket and the world size. Ranks can dial before it is up."""
    with (
        listen(Address(_LOOPBACK, 0), "FLODL_RELAY") as relay,
        socket.socket(socket.AF_UNIX) as lifelines,
        contextlib.ExitStack() as on_error,
    ):
        door = _Door(local_address(relay).port, f"flodl-{secrets.token_hex(16)}")
        lifelines.bind(f"\0{door.lifeline}")
        lifelines.listen(socket.SOMAXCONN)
        daemons = on_error.enter_context(contextlib.closing(Daemons(door, salt)))
        sockets = {"lifelines": lifelines.fileno(), "relay": relay.fileno()}
        arguments = ["--controller", str(controller), *(["--dial-only"] if alone else [])]
        if lead:
            sockets["controller"] = lead[0].fileno()
            arguments += ["--world-size", str(lead[1])]
        arguments += [f"--{name}-fd={descriptor}" for name, descriptor in sockets.items()]
        keeper = subprocess.Popen(
            [sys.executable, "-P", _KEEPER, *arguments],  # `-m` would import torch on the way
            env=_keeper_environment(salt),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=list(sockets.values()),
            start_new_session=True,  # a signal to this rank's group must not end the others' relay
        )
        threading.Thread(target=keeper.wait, name="flodl keeper", daemon=True).start()
        board.post(key, door)
        on_error.pop_all()
    return daemons


def _keeper_environment(salt: Salt) -> dict[str, str]:
    # The script may have found this package through a path of its own.
    paths = [*sys.path, str(Path(flodl_py.__file__).parents[1])]
    return {"FLODL_LOG_LEVEL": "warning", **os.environ} | {
        "FLODL_SALT": salt.secret.hex(),
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(path for path in paths if path and isinstance(path, str)),
    }
