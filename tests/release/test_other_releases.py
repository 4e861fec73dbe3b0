"""A host of another release may be refused, but then each end can name both protocol versions.

The release reads 32 bytes from its peer, and names the version in them if it is not its own.
"""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import flodl_py
from tests.release.processes import ANY_PORT, PATIENCE_S, SALT, controller, flodl, relay

# What the release sent first, as it dialled each kind of daemon.
GREETINGS = {
    "controller": bytes.fromhex("464c50590100010197fd864163f141e948ba2f7b037864edf2340cb81e64f2d4"),
    "relay": bytes.fromhex("464c505901000200236514db361d983b8784c6a5d87ca3705ea43d5205d8a555"),
}
RELEASED, FUTURE = 1, 40_000


def greeting(role, version):
    return GREETINGS[role][:4] + version.to_bytes(2, "little") + GREETINGS[role][6:]


def exchange_greetings(connection, ours, *, dials):
    """Returns the other end's version, as the release reads it."""
    connection.settimeout(PATIENCE_S)
    with connection, connection.makefile("rb") as stream:
        if dials:
            connection.sendall(ours)
        theirs = stream.read(len(ours))
        if not dials:
            connection.sendall(ours)
    assert (theirs[:4], len(theirs)) == (b"FLPY", len(ours))
    return int.from_bytes(theirs[4:6], "little")


def dial(daemon, ours):
    """Returns its version, and the address from which it was dialled."""
    host, port = daemon.address.split(":")
    connection = socket.create_connection((host, port))
    source = "{}:{}".format(*connection.getsockname())
    return exchange_greetings(connection, ours, dials=True), source


def assert_names_both(text, *versions):
    numbers = re.findall(r"(?<![\w.:])\d+(?!\w|[.:]\d)", text)  # not those of an address
    assert "version" in text and set(numbers) >= set(map(str, versions)), text


@pytest.fixture(scope="module")
def daemons():
    with controller() as center, relay(center) as host:
        yield {"controller": center, "relay": host}


@pytest.fixture(scope="module")
def other(daemons):
    """The release's version once the protocol has moved on from it, and until then a later one."""
    present, _ = dial(daemons["controller"], greeting("controller", FUTURE))
    return FUTURE if present == RELEASED else RELEASED


@pytest.mark.parametrize("role", GREETINGS)
def test_a_daemon_answers_another_version_and_logs_both(daemons, role, other):
    present, source = dial(daemons[role], greeting(role, other))
    assert_names_both(str(daemons[role].wait_for(f'"{source}"')), present, other)


def meet(role, version, dialer):
    """Listens as a `role` of that version. Returns the dialer's version, and what it said."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        server.settimeout(PATIENCE_S)
        ours = greeting(role, version)
        heard = pool.submit(lambda: exchange_greetings(server.accept()[0], ours, dials=False))
        said = dialer(f"127.0.0.1:{server.getsockname()[1]}")
        return heard.result(), said


@pytest.mark.parametrize("command", [["relay", "--listen", ANY_PORT], ["run", __file__]])
def test_a_command_that_dials_another_version_fails_and_names_both(command, other):
    present, result = meet("controller", other, lambda to: flodl(*command, FLODL_CONTROLLER=to))
    assert result.returncode == 1
    assert_names_both(result.stderr.splitlines()[-1], present, other)


def test_a_rank_that_dials_another_version_fails_and_names_both(other):
    def connect(address):
        with pytest.raises(flodl_py.ProtocolError) as raised:
            flodl_py.connect(address, salt=SALT)
        return str(raised.value)

    present, message = meet("relay", other, connect)
    assert_names_both(message, present, other)
