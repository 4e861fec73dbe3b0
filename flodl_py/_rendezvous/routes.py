"""Which of this host's addresses leads to another host."""

import contextlib
import socket

from flodl_py._net.address import is_loopback, local_address

LOOPBACK = "127.0.0.1"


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


def address_towards(host: str) -> str | None:
    route = _route_to(host)
    return route[0] if route else None


def is_here(host: str) -> bool:
    route = _route_to(host)
    return route is not None and (route[0] == route[1] or is_loopback(route[0]))
