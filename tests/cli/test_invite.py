"""`flodl invite` and `flodl accept`, and the salts that they store."""

import base64
import os
import re
import shlex
import socket
import stat

import pytest

import flodl_py
from flodl_py._base.salt import Salt, read_salt
from flodl_py._cli.invitation import accept
from flodl_py._net.address import Address, parse_address
from flodl_py._protocol import invitation
from flodl_py._protocol.invitation import Invitations, parse_code, redeem
from flodl_py._protocol.parsing import Feeder, read
from flodl_py._rendezvous.stored_salts import _path, salt_for, store_own_salt, store_salt
from flodl_py.errors import AuthenticationError, ConfigError
from tests.harness.forkserver import NO_TORCH
from tests.harness.processes import FLODL, Process, flodl
from tests.harness.proxy import Proxy

SALT = Salt.generate()


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config"


def exchange(invitations, code, alter=bytes):
    """The salt that a guest gets, with no socket between."""
    request, answer, received = bytearray(), bytearray(), []

    def guest():
        received.append((yield from redeem(request.extend, parse_code(code))))
        yield from read(1)

    def controller():
        yield from read(len(invitation.MAGIC))
        yield from invitations.answer(answer.extend)
        yield from read(1)

    feeder = Feeder(guest())
    Feeder(controller()).feed(request)
    feeder.feed(alter(answer))
    return received[0]


def test_a_code_works_once_and_for_ten_minutes():
    now = 0
    invitations = Invitations(SALT, lambda: now)
    first, second = invitations.issue(), invitations.issue()
    now = 599
    assert exchange(invitations, first) == SALT
    with pytest.raises(AuthenticationError, match="has been used"):
        exchange(invitations, first)
    now = 600
    with pytest.raises(AuthenticationError, match="has expired"):
        exchange(invitations, second)
    with pytest.raises(AuthenticationError, match="does not know this code"):
        exchange(Invitations(SALT, lambda: 0), second)


def test_an_altered_answer_gives_no_salt():
    invitations = Invitations(SALT, lambda: 0)
    for place in (5, 40, 60, -1):  # the key, the salt, the tag and the MAC

        def flip(answer, place=place):
            answer[place] ^= 1
            return answer

        with pytest.raises(AuthenticationError, match="altered"):
            exchange(invitations, invitations.issue(), flip)


def test_open_codes_are_bounded_and_none_is_dropped_for_a_new_one():
    invitations = Invitations(SALT, lambda: 0)
    codes = [invitations.issue() for _ in range(invitation.MAX_INVITATIONS)]
    with pytest.raises(ConfigError, match="256 codes are open"):
        invitations.issue()
    exchange(invitations, codes[7])
    assert exchange(invitations, invitations.issue()) == exchange(invitations, codes[0]) == SALT


def test_a_code_may_be_typed_as_people_type_it():
    code = "aboi23-cdefgh-jklmnp-qrst77"
    assert len(parse_code(code)) * 8 == 120
    spaced, misread = code.replace("-", " "), code.replace("o", "0").replace("l", "1")
    for typed in (code.upper(), f" {spaced}\r\n", misread, f"`{code}`.".replace("-", "\u2011")):
        assert parse_code(typed) == parse_code(code)
    for bad, cause in ((code[:-1], "has 23"), (code[:-1] + "é", "other characters")):
        with pytest.raises(ConfigError, match=cause):
            parse_code(bad)


def test_one_pasted_line_lets_commands_in_and_shows_no_secret_on_the_wire(cluster, config):
    daemons = cluster([1])
    proxy = daemons.own(Proxy(daemons.address))
    before = flodl("status", "--controller", proxy.address)
    assert (before.returncode, "flodl invite" in before.stderr) == (2, True)

    invited = flodl("invite", "--controller", proxy.address, env=daemons.env)
    code = re.fullmatch(rf"flodl accept {proxy.address} (\S+)\n", invited.stdout)[1]
    assert "only through a tunnel" in invited.stderr
    line = shlex.split(invited.stdout)[1:]
    accepted = flodl(*shlex.split(invited.stdout.replace("-", " "))[1:])
    assert accepted.returncode == 0, accepted.stderr
    assert flodl("status", "--controller", proxy.address).returncode == 0
    for path in (config / "flodl" / "salts", *config.glob("flodl/salts/*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)

    again = flodl(*line)
    assert (again.returncode, "has been used" in again.stderr) == (1, True)
    daemons.controller.wait_for("invitation refused", code="used")
    said = "".join([*daemons.controller.lines, accepted.stdout, again.stderr]).encode()
    for secret in (bytes.fromhex(daemons.salt), parse_code(code)):
        for form in (secret, secret.hex().encode(), base64.b32encode(secret), code.encode()):
            assert form not in proxy.up.seen + proxy.down.seen + said


def test_a_controllers_own_machine_needs_no_variable_and_a_failure_spends_no_code(
    tmp_path, monkeypatch
):
    serve = ["controller", "--world-size", 1, "--listen", "127.0.0.1:0", "--status", "off"]
    with Process([*FLODL, *serve, "--state", tmp_path], server=NO_TORCH) as controller:
        address = controller.wait_for("listening")["address"]
        assert f"invite --controller {address}" in controller.wait_for_text("on each machine")
        code = flodl("invite", "--controller", address).stdout.split()[-1]
        address = parse_address(address, "it")

        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "salt"))  # a file
        with pytest.raises(ConfigError, match="Cannot store the salt"):
            accept([address], code)
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "guest"))
        monkeypatch.setenv("FLODL_SALT", SALT.secret.hex())
        hangs_up = Proxy(None)
        report = accept([parse_address(hangs_up.address, "it"), address], code)
        hangs_up.close()
    assert f"flodl run --controller {address}" in report
    assert "Unset FLODL_SALT" in report
    assert salt_for(address) == SALT
    monkeypatch.delenv("FLODL_SALT")
    assert salt_for(address).secret.hex() == (tmp_path / "salt").read_text().strip()


def test_the_salt_serves_every_address_in_the_line_but_another_controllers(cluster):
    daemons = cluster([1])
    code = flodl("invite", "--controller", daemons.address, env=daemons.env).stdout.split()[-1]
    answering = parse_address(daemons.address, "it")
    new, outdated, anothers = (Address(f"127.0.0.{n}", answering.port) for n in (2, 3, 4))
    store_salt(answering, Salt.generate(), aliases=[outdated])
    store_salt(Address("127.0.0.1", 7001), SALT, aliases=[anothers])
    accept([answering, new, outdated, anothers], code)
    stored = [read_salt(_path(*each), "").secret.hex() for each in (new, outdated, anothers)]
    assert stored == [daemons.salt, daemons.salt, SALT.secret.hex()]


def test_a_line_whose_address_does_not_answer_blames_no_flag():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        line = ["accept", f"127.0.0.1:{closed.getsockname()[1]}", "aboi23-cdefgh-jklmnp-qrst77"]
        refused = flodl(*line, env={"FLODL_NET_TIMEOUT_SCALE": "0.1"})
    assert (refused.returncode, "check the address in the line" in refused.stderr) == (1, True)


def test_a_stored_salt_serves_each_name_of_its_controller_and_no_other():
    store_salt(Address("LocalHost", 7001), SALT)
    assert salt_for(Address("127.0.0.1", 7001)) == salt_for(Address("localhost", 7001)) == SALT
    with pytest.raises(ConfigError, match="No salt is set"):
        salt_for(Address("localhost", 7002))
    store_own_salt(7002, own := Salt.generate())
    assert salt_for(Address("127.0.0.1", 7002)) == own
    assert salt_for(Address(socket.gethostname(), 7002)) == own


def test_a_stored_salt_may_be_saved_again_by_an_editor_and_an_empty_one_is_replaced():
    path = store_salt(controller := Address("127.0.0.1", 7001), SALT)
    for other in set(path.parent.iterdir()) - {path}:
        other.unlink()
    path.write_text(f"{SALT.secret.hex().upper()}\r\n", "utf-16")
    assert salt_for(controller) == SALT
    path.write_text("")
    with pytest.raises(ConfigError, match=r"has 0 characters\. Paste a new line"):
        salt_for(controller)
    store_salt(controller, SALT)
    assert salt_for(controller) == SALT


def test_a_user_with_no_home_gets_no_salt_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 7)  # of no user, as in a container
    with pytest.raises(ConfigError, match="Set XDG_CONFIG_HOME"):
        store_salt(Address("localhost", 7001), SALT)
    with pytest.raises(ConfigError, match="No salt is set"):
        salt_for(Address("localhost", 7001))
    assert not list(tmp_path.iterdir())


def test_a_rank_that_names_its_controller_needs_no_variable_for_the_salt(cluster, monkeypatch):
    daemons = cluster([1])
    store_salt(parse_address(daemons.address, "it"), Salt(bytes.fromhex(daemons.salt)))
    monkeypatch.setenv("FLODL_RELAY", daemons.relay_of(0))
    with pytest.raises(ConfigError, match="set FLODL_CONTROLLER"):
        flodl_py.connect()
    monkeypatch.setenv("FLODL_CONTROLLER", daemons.address)
    with flodl_py.connect() as group:
        assert group.members == (0,)


@pytest.mark.slow
def test_after_a_take_over_the_line_names_the_new_controller_and_doctor_finds_it(cluster, tmp_path):
    states = {0: tmp_path / "standby"}
    daemons = cluster([1, 1], flags=["--state", tmp_path / "first"], states=states, scale=0.4)
    daemons.controller.wait_for("relay stands by")
    daemons.connect_all()
    daemons.controller.kill()
    new = daemons.relays[0].wait_for("taking over as the controller")["address"]
    line = flodl("invite", "--controller", daemons.address, env=daemons.env).stdout.split()
    assert line[2] == new
    assert flodl(*line[1:]).returncode == 0
    env = daemons.env | {"FLODL_RELAY": daemons.relay_addresses[0]}
    examined = flodl("doctor", "--controller", daemons.address, env=env)
    assert (examined.returncode, f"{new} answers" in examined.stdout) == (0, True)
