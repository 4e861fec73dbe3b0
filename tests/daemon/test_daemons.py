import signal
import socket
import stat

import numpy as np
import psutil
import pytest

import flodl_py
from flodl_py import ConfigError, ConnectionLostError, DeadlineError
from flodl_py._cli.settings import controller_settings, relay_settings
from tests.harness.cluster import in_background
from tests.harness.forkserver import FRESH, NO_TORCH
from tests.harness.processes import FLODL, Process, flodl

SALT = {"FLODL_SALT": "ab" * 16}
ANY_PORT = ["--listen", "127.0.0.1:0"]


@pytest.fixture
def start():
    started = []

    def start(*flags, env=SALT, server=NO_TORCH):
        started.append(Process([*FLODL, *flags], env, server))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return f"127.0.0.1:{sock.getsockname()[1]}"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_both_daemons_exit_0_on_a_signal_and_restart_at_once_on_their_ports(cluster, number):
    started = cluster([1])
    group = started.connect(0)
    for daemon in (started.relays[0], started.controller):
        daemon.signal(number)
        assert daemon.wait() == 0
        assert len(daemon.records) == len(daemon.lines)  # nothing but structured logs
        assert not any(started.salt in line for line in daemon.lines)
    with pytest.raises(ConnectionLostError, match="shut down"):
        group.barrier()
    started.start()
    assert started.connect(0).average([np.ones(1)]).number == 1


def test_daemons_that_start_afresh_serve_a_round_without_torch(start):
    controller = start("controller", "--world-size", 1, *ANY_PORT, server=FRESH)
    address = controller.wait_for("listening")["address"]
    relay = start("relay", "--controller", address, *ANY_PORT, server=FRESH)
    with flodl_py.connect(relay.wait_for("listening")["address"], salt=SALT["FLODL_SALT"]) as group:
        group.average([np.ones(1)])
    forked = start("relay", "--controller", address, *ANY_PORT)
    forked.wait_for("controller connected")
    for daemon in (controller, relay, forked):
        libraries = " ".join(region.path for region in psutil.Process(daemon.pid).memory_maps())
        assert "numpy" in libraries and "libtorch" not in libraries


def test_a_rank_then_a_relay_then_the_controller_can_start_in_that_order(start):
    controller, relay = unused_address(), unused_address()
    joining = in_background(flodl_py.connect, relay, salt=SALT["FLODL_SALT"])
    start("relay", "--controller", controller, "--listen", relay).wait_for("listening")
    start("controller", "--world-size", 1, "--listen", controller)
    with joining.result(60) as group:
        assert group.members == (0,)


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6 on loopback")
def test_ipv6_names_and_spaces_round_an_address(start):
    address = start("controller", "--world-size", 1, "--listen", "[::1]:0").wait_for("listening")
    relay = start("relay", "--controller", f" {address['address']} ", "--listen", "localhost:0")
    port = relay.wait_for("listening")["address"].rpartition(":")[2]
    with flodl_py.connect(f" localhost:{port}\n", salt=SALT["FLODL_SALT"]) as group:
        assert group.average([np.ones(1)]).ranks == (0,)


def test_a_rank_that_finds_no_relay_says_what_to_try(monkeypatch):
    monkeypatch.setenv("FLODL_NET_TIMEOUT_SCALE", "0.1")
    with pytest.raises(DeadlineError, match="Start `flodl relay`"):
        flodl_py.connect(unused_address(), salt=bytes(16))


def test_a_port_that_is_taken_is_named_with_its_flag():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = flodl("controller", "--world-size", 1, "--listen", f"127.0.0.1:{port}", env=SALT)
    (line,) = result.stderr.splitlines()
    assert f"port {port} is already in use" in line
    assert "--listen" in line


def test_a_controller_without_a_salt_makes_a_private_one_that_works(start, tmp_path):
    controller = start(
        "controller", "--world-size", 1, *ANY_PORT, env={"XDG_STATE_HOME": str(tmp_path)}
    )
    address = controller.wait_for("listening")["address"]
    (path,) = tmp_path.glob("flodl/salt-*")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert str(path) in controller.lines[0]
    assert path.read_text().strip() not in "".join(controller.lines)
    start("relay", "--controller", address, *ANY_PORT, env={"FLODL_SALT_FILE": str(path)})
    controller.wait_for("relay connected")


def test_a_relays_name_stays_text_in_the_console_log(start):
    console = SALT | {"FLODL_LOG_FORMAT": "console"}
    controller = start("controller", "--world-size", 1, *ANY_PORT, env=console)
    address = controller.wait_for_text("listening").split("'")[-2]
    start("relay", "--controller", address, *ANY_PORT, "--name", "a\nb\x1b[2J")
    assert controller.wait_for_text("relay connected").endswith(r"'a\nb\x1b[2J'")


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "relay.toml"
    config.write_bytes('controller = "file:1000"\r\nsalt-file = "salt"\r\n'.encode("utf-8-sig"))
    from_file = relay_settings(config)
    assert (from_file.controller, from_file.listen) == (("file", 1000), ("127.0.0.1", 1004))
    assert from_file.salt_file == tmp_path / "salt"
    monkeypatch.setenv("FLODL_CONTROLLER", "variable:2000")
    assert relay_settings(config).controller == ("variable", 2000)
    assert relay_settings(config, controller="flag:3000").controller == ("flag", 3000)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("world_size = 2\nwrold = 1", "unknown key 'wrold'"),
        ('world_size = "two"', "world_size"),
        ('world_size = 2\nstate = ""', "leaves state empty"),
        ("world_size = 0", "from 1 to 4096"),
        ("world_size = 2\nmax_wait = -1", "positive"),
        ('world_size = 2\nlisten = "1337"', "listen in .* must be HOST:PORT"),
        ("world_size =", "not a valid config"),
        ("", "--world-size"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        controller_settings(tmp_path / "c.toml")
