"""The variables, config keys and default addresses of the release still mean what they did."""

import json

import pytest

import flodl_py
from tests.release.processes import ANY_PORT, SALT, controller, daemon, flodl, output_of, python

# Ends the command just before it binds or dials, so that no test touches a well-known port.
FIRST_ADDRESS = """
import os, runpy, sys

def report(event, arguments):
    if event in ("socket.bind", "socket.connect"):
        print(event, *arguments[1], flush=True)
        os._exit(0)

sys.addaudithook(report)
runpy.run_module("flodl_py", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("controller --world-size 1 --status off", "socket.bind 0.0.0.0 1337"),
        ("relay --controller 127.0.0.1:5000", "socket.bind 127.0.0.1 5004"),
        ("status", "socket.connect 127.0.0.1 1337"),
    ],
)
def test_the_default_addresses(command, expected):
    assert output_of(python("-c", FIRST_ADDRESS, *command.split())).strip() == expected


def test_every_config_key_is_taken(tmp_path):
    (tmp_path / "salt").write_text(SALT)
    (tmp_path / "controller.toml").write_text(
        f'world_size = 3\nlisten = "{ANY_PORT}"\nstate = "state"\nmax_wait = 60\n'
        'checkpoint-every = 60\nroute = "mesh"\nstatus = "off"\nsalt_file = "salt"\n'
    )
    with daemon("controller", "--config", tmp_path / "controller.toml", FLODL_SALT=None) as center:
        # Any address will do to advertise, since there is no other relay to dial it.
        (tmp_path / "relay.toml").write_text(
            f'controller = "{center.address}"\nlisten = "{ANY_PORT}"\nname = "north"\n'
            f'peer_listen = "{ANY_PORT}"\nadvertise = "{center.address}"\ndial_only = false\n'
            'status = "off"\nsalt_file = "salt"\n'
        )
        with daemon("relay", "--config", tmp_path / "relay.toml", FLODL_SALT=None):
            center.wait_for("north")
            variables = {"FLODL_SALT": None, "FLODL_SALT_FILE": tmp_path / "salt"}
            asked = flodl("status", "--json", FLODL_CONTROLLER=center.address, **variables)
    status = json.loads(output_of(asked))
    assert status["world_size"] == 3
    assert [(each["name"], each["address"]) for each in status["hosts"]] == [
        ("north", center.address)
    ]
    assert (tmp_path / "state").is_dir()


def test_a_controller_keeps_the_salt_that_it_makes_where_it_did(tmp_path):
    with controller(FLODL_SALT=None, XDG_STATE_HOME=tmp_path) as center:
        file = tmp_path / "flodl" / f"salt-{center.address.split(':')[1]}"
        assert len(bytes.fromhex(file.read_text())) == 16


@pytest.mark.parametrize("name", ["FLODL_LOG_LEVEL", "FLODL_NET_TIMEOUT_SCALE"])
def test_a_daemon_reads(name):
    result = flodl("controller", "--world-size", 1, "--listen", ANY_PORT, **{name: "nonsense"})
    assert result.returncode == 2
    assert name in result.stderr


def test_a_rank_reads_its_transport(monkeypatch):
    monkeypatch.setenv("FLODL_TRANSPORT", "nonsense")
    with pytest.raises(flodl_py.ConfigError, match="FLODL_TRANSPORT"):
        flodl_py.connect()


def test_a_rank_that_starts_its_own_controller_reads_the_state_folder(tmp_path):
    script = "import flodl_py; flodl_py.connect().close()"
    output_of(python("-c", script, SLURM_JOB_ID=1, FLODL_STATE=tmp_path / "state"))
    assert (tmp_path / "state").is_dir()


def test_flodl_run_gives_a_rank_its_arguments_and_variables(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))")
    variables = {"FLODL_SALT": None, "FLODL_STATUS": "off"}
    output = output_of(flodl("run", "-n", 1, script, "-n", "own", **variables))
    arguments, given = json.loads(output.removeprefix("[rank 0] "))
    assert arguments == ["-n", "own"]
    assert given.keys() >= {"FLODL_RELAY", "FLODL_CONTROLLER", "FLODL_SALT", "OMP_NUM_THREADS"}
    expected = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "LOCAL_WORLD_SIZE": "1",
        "FLODL_RUN": "default",
        "FLODL_RESTARTS": "0",
    }
    assert {name: given.get(name) for name in expected} == expected
