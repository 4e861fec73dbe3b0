"""The addresses at which other machines may reach this one. Only they can tell which works."""

import contextlib
import ipaddress
import platform
import socket
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import psutil

from flodl_py._net.address import Address

_TAILSCALE = ipaddress.ip_network("100.64.0.0/10")
_WSL_NAT = ipaddress.ip_network("172.16.0.0/12")
_BRIDGES = ("docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni", "vmnet", "vboxnet")


class _Reach(IntEnum):
    """The likeliest first."""

    DEFAULT_ROUTE = 0
    TAILSCALE = 1
    OTHER = 2
    WINDOWS = 3
    GUESTS = 4  # only this machine's containers and virtual machines


class Candidate(NamedTuple):
    address: Address
    via: str


def candidates(listening: Address) -> list[Candidate]:
    """The likeliest first, and at least one."""
    if not ipaddress.ip_address(listening.host).is_unspecified:
        return [Candidate(listening, "--listen")]
    found = [_judge(*each, listening.port) for each in _interfaces()]
    found.sort(key=lambda each: each[0])
    outward = [candidate for reach, candidate in found if reach is not _Reach.GUESTS]
    by_name = Candidate(Address(socket.gethostname(), listening.port), "this machine's name")
    return outward or [candidate for _, candidate in found] or [by_name]


def _judge(interface: str, host: str, is_default: bool, port: int) -> tuple[_Reach, Candidate]:
    address, number = Address(host, port), ipaddress.ip_address(host)
    if number in _TAILSCALE and interface.startswith(("tailscale", "utun")):
        return _Reach.TAILSCALE, Candidate(address, "Tailscale")
    if interface.startswith(_BRIDGES) and not is_default:
        return _Reach.GUESTS, Candidate(address, interface)
    if number in _WSL_NAT and "microsoft-standard" in platform.release():
        # Only Windows reaches this address. WSL takes its host name from Windows.
        forward = f"netsh interface portproxy add v4tov4 {port} {host} {port}"
        via = f"Windows, after `{forward}` there and a rule in its firewall"
        return _Reach.WINDOWS, Candidate(Address(socket.gethostname(), port), via)
    return _Reach.DEFAULT_ROUTE if is_default else _Reach.OTHER, Candidate(address, interface)


def _interfaces() -> list[tuple[str, str, bool]]:
    """The name, an IPv4 address, and whether the default route leaves by it."""
    default, states = _default_interfaces(), psutil.net_if_stats()
    return [
        (name, each.address, name in default)
        for name, addresses in psutil.net_if_addrs().items()
        if name in states and states[name].isup and name not in ("lo", "lo0")
        for each in addresses
        if each.family == socket.AF_INET and not each.address.startswith("169.254.")
    ]


def _default_interfaces() -> set[str]:
    with contextlib.suppress(OSError):  # elsewhere than on Linux, the system's order stands
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return {route[0] for route in routes if route[1:2] == ["00000000"]}
    return set()
