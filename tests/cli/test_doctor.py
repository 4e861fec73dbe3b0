"""`flodl doctor`."""

import re
import socket

import pytest

from flodl_py._cli import doctor
from flodl_py._net.address import parse_address
from flodl_py._protocol import handshake
from tests.harness.namespaces import Network, namespaces_work
from tests.harness.processes import FLODL, Process


def report(lines):
    return {line[6:20].strip(): (line[:5].strip(), line[21:]) for line in lines}


@pytest.fixture
def examine(monkeypatch, capsys):
    """In this process, and as if torch were missing, which spares its import."""
    monkeypatch.setattr(doctor, "find_spec", lambda name: None)

    def run(address, env, parameters=1000, training=None):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        is_well = doctor.examine(parse_address(address, "it"), parameters, training)
        found = report(capsys.readouterr().out.splitlines())
        failed = {subject: text for subject, (verdict, text) in found.items() if verdict == "FAIL"}
        assert is_well == (not failed)
        return found, failed

    return run


def test_each_fault_is_named_and_nothing_else_is_blamed(cluster, examine, monkeypatch):
    daemons = cluster([1, 1], reach=["direct", "nowhere"])
    address, env = daemons.address, daemons.env | {"FLODL_RELAY": daemons.relay_addresses[0]}
    group, _ = daemons.connect_all()
    found, failed = examine(address, env, parameters=10**12)
    assert not failed
    assert found["other hosts"][1].startswith("cannot dial 'h1'")
    assert "slower socket" in found["shared memory"][1]

    for salt, cause in (("0" * 32, "different salt"), ("", "No salt"), ("abc", "32 hex digits")):
        found, failed = examine(address, env | {"FLODL_SALT": salt})
        assert (list(failed), found["controller"][0]) == (["salt"], "ok")
        assert cause in failed["salt"]

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert list(examine(nowhere, env)[1]) == ["controller"]
        assert list(examine(address, env | {"FLODL_RELAY": nowhere})[1]) == ["relay"]
    assert "mixed up" in examine(daemons.relay_addresses[0], env)[1]["protocol"]

    monkeypatch.setattr(doctor, "installed_version", lambda: "9.9")
    assert list(examine(address, env)[1]) == ["version"]
    monkeypatch.setattr(handshake, "VERSION", 7)
    assert "Expected protocol version 7" in examine(address, env)[1]["protocol"]
    assert not daemons.controller.events("rank lost")
    assert group.members == (0, 1)


@pytest.mark.skipif(not namespaces_work(), reason="needs network namespaces")
@pytest.mark.slow
def test_it_measures_a_shaped_link():
    env = {"FLODL_SALT": "5a" * 16}
    with Network(2, mbit_per_s=20) as network:
        serve = [*network.on(0), *FLODL, "controller", "--world-size", 2]
        with Process(serve, env) as controller:
            command = controller.wait_for("run this on each machine")["command"].split()
            assert command[2:4] == ["--controller", f"{network.addresses[0]}:1337"]
            ask = [*network.on(1), *FLODL, "doctor", *command[2:4], "--parameters", 10**7]
            with Process(ask, env) as asking:
                assert asking.wait() == 0, asking.lines
    found = report(asking.lines)
    assert found["accelerator"][0] != "FAIL"
    mbit_per_s = float(found["link"][1].split()[0])
    assert 2 < mbit_per_s < 30  # a busy machine can only lower it
    seconds = float(re.search(r"([\d.]+) s as f32", found["sync time"][1])[1])
    assert seconds == pytest.approx(10**7 * 32 / (mbit_per_s * 1e6), rel=0.1)
