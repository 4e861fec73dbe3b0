"""The network interface that a script for gloo has named."""

import socket

import psutil

from flodl_py._base.variables import variable
from flodl_py._net.address import is_loopback
from flodl_py.errors import ConfigError


def named_address() -> str | None:
    """Of the first in GLOO_SOCKET_IFNAME. Not loopback, which one host's ranks use in any case."""
    if not (name := variable("GLOO_SOCKET_IFNAME").partition(",")[0].strip()):
        return None
    addresses: dict[str, str] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for interface, entries in psutil.net_if_addrs().items():
            for entry in entries:
                if entry.family == family and "%" not in entry.address:  # which is link-local
                    addresses.setdefault(interface, entry.address)
    if name not in addresses:
        raise ConfigError(
            f"GLOO_SOCKET_IFNAME names {name!r}, but this host's interfaces with an address are "
            f"{', '.join(addresses)}. Name one of those, or unset it."
        )
    return None if is_loopback(addresses[name]) else addresses[name]
