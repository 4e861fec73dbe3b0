"""Where the status is served, when the user has left the port open."""

import contextlib
import os
import socket
import zlib
from pathlib import Path

from flodl_py._net.address import Address, listen
from flodl_py.errors import ConfigError

# Below the ports that kernels hand out, so no passing connection is likely to hold one.
_PORTS = range(21_000, 27_000)
_TRIES = 16


def listen_for_status(address: Address, identity: Path | int) -> socket.socket:
    """Port 0 takes a free one, and the same again for the same folder or controller's port.

    So a page that is open finds a controller that has restarted.
    """
    if address.port == 0:
        name = identity.resolve() if isinstance(identity, Path) else str(identity)
        start = zlib.crc32(os.fsencode(name))
        for index in range(start, start + _TRIES):
            with contextlib.suppress(ConfigError):
                return listen(address._replace(port=_PORTS[index % len(_PORTS)]), "--status")
    return listen(address, "--status")
