"""`HOST:PORT` as users write it, and listening on one."""

import errno
import ipaddress
import re
import socket
from typing import NamedTuple

from flodl_py.errors import ConfigError

CONTROLLER_PORT = 1337
_RELAY_PORT_OFFSET = 4
_MAX_PORT = 65_535
_MAX_NAME_LENGTH = 255
_FORM = re.compile(r"(?:\[(?P<v6>[0-9A-Za-z:.%_-]+)\]|(?P<name>[\w.-]+)):(?P<port>[0-9]{1,5})")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


ANY_LOOPBACK_PORT = Address("127.0.0.1", 0)


def parse_address(text: str, setting: str, *, listening: bool = False) -> Address:
    """Port 0, which asks for any free port, is allowed only when `listening`."""
    match = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
    if match and (0 if listening else 1) <= int(match["port"]) <= _MAX_PORT:
        host = match["v6"] or match["name"]
        try:
            host.encode("idna")
        except UnicodeError:
            pass
        else:
            return Address(host, int(match["port"]))
    raise ConfigError(
        f"{setting} must be HOST:PORT, such as node1:1337, 10.0.0.5:1337 or [::1]:1337, "
        f"but is {text!r}."
    )


def parse_status(text: str, setting: str) -> Address | None:
    """Where to serve the status, or None for "off"."""
    return None if text.strip().lower() == "off" else parse_address(text, setting, listening=True)


def default_relay_address(controller: Address) -> Address:
    if controller.port + _RELAY_PORT_OFFSET > _MAX_PORT:
        raise ConfigError(
            f"The relay's default port is the controller's plus {_RELAY_PORT_OFFSET}, which is "
            f"past {_MAX_PORT}. Give the relay --listen, and its ranks FLODL_RELAY."
        )
    return Address("127.0.0.1", controller.port + _RELAY_PORT_OFFSET)


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_hopeless(error: OSError) -> bool:
    """Whether dialling again cannot help, because this host lacks the address family."""
    return error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


def listen(address: Address, flag: str) -> socket.socket:
    try:
        choices = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        family, _, _, _, where = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        return socket.create_server(
            where, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address.host == "::"
        )
    except (OSError, ValueError) as error:
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        cause = f"port {address.port} is already in use" if taken else str(error)
        raise ConfigError(
            f"Cannot listen on {address}: {cause}. Choose another address with {flag}."
        ) from None


def local_address(sock: socket.socket) -> Address:
    return Address(*sock.getsockname()[:2])


def host_name(name: str) -> str:
    if len(name) > _MAX_NAME_LENGTH:
        raise ConfigError(f"A relay's name holds {_MAX_NAME_LENGTH} characters, not {len(name)}.")
    return name.encode(errors="replace").decode()  # the system's bytes need not be UTF-8
