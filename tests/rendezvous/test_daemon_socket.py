"""Where there are no abstract sockets."""

import socket
import tempfile
from pathlib import Path

import pytest

from flodl_py._rendezvous import daemon_socket
from flodl_py._rendezvous.daemon_socket import claim, socket_address
from flodl_py.errors import ConfigError


@pytest.fixture(autouse=True)
def _not_linux(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # whose path is short enough for a socket
        monkeypatch.setattr(daemon_socket, "IS_LINUX", False)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield


def test_a_name_is_held_while_its_daemon_lives_and_free_after():
    address = socket_address("name")
    with socket.socket(socket.AF_UNIX) as first, socket.socket(socket.AF_UNIX) as second:
        assert claim(first, address)
        assert not claim(second, address)
        first.close()
        assert claim(second, address)


def test_a_folder_that_others_can_write_to_is_refused():
    Path(socket_address("name")).parent.chmod(0o777)
    with pytest.raises(ConfigError, match="only you can use"):
        socket_address("name")
