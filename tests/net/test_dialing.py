import socket
import struct

import pytest

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.logs import get_logger
from flodl_py._base.salt import parse_salt
from flodl_py._net import dialing
from flodl_py._net.address import local_address
from flodl_py._protocol.handshake import Service
from flodl_py.errors import ConnectionLostError


async def test_a_reset_straight_after_connecting_does_not_wait_for_the_deadline(monkeypatch):
    """As from a daemon that is being killed."""

    async def connect_and_be_reset(address):
        sock = socket.create_connection(address)
        with server.accept()[0] as theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return sock

    monkeypatch.setattr(dialing, "_connect", connect_and_be_reset)
    dialer = dialing.Dialer(parse_salt("5a" * 16, "salt"), Deadlines(), get_logger("relay"))
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(ConnectionLostError):
        await dialer.dial(Service.CONTROLLER, local_address(server), lambda _: iter(()))
