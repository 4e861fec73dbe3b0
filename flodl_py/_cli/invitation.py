"""What a controller that starts tells its user to run on the other machines."""

import contextlib
import ipaddress
import socket
from pathlib import Path

import psutil

from flodl_py._net.address import Address


def invitation(listening: Address, salt_file: Path | None) -> dict[str, str]:
    """The fields of a log line. The salt itself is never among them."""
    is_everywhere = ipaddress.ip_address(listening.host).is_unspecified
    address = Address(_own_address() if is_everywhere else listening.host, listening.port)
    where = f"'{address}'" if ":" in address.host else str(address)  # a shell would expand [...]
    command = f"flodl run --controller {where} train.py"
    if salt_file is None:
        return {"command": command, "after": "setting FLODL_SALT as it is here"}
    return {"command": f"FLODL_SALT_FILE=salt {command}", "after": f"copying {salt_file} there"}


def _own_address() -> str:
    """Not the host's name, which other machines often cannot resolve."""
    preferred, states = _default_interfaces(), psutil.net_if_stats()
    candidates = [
        (name not in preferred, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not each.address.startswith("127.")
        if name in states and states[name].isup
    ]
    return min(candidates, key=lambda each: each[0])[1] if candidates else socket.gethostname()


def _default_interfaces() -> set[str]:
    with contextlib.suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return {route[0] for route in routes if route[1:2] == ["00000000"]}
    return set()
