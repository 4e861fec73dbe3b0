"""`flodl doctor`."""

import re
import socket

import pytest

from flodl_py._cli import doctor
from flodl_py._cli.prediction import Training
from flodl_py._cli.settings import controller_addresses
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
        is_well = doctor.examine(controller_addresses(address), parameters, training)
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


def test_it_predicts_the_gain_from_a_step_time(cluster, examine):
    daemons = cluster([1, 1, 1])
    env = daemons.env | {"FLODL_RELAY": daemons.relay_addresses[0]}

    def predicted(*steps_s, parameters=1000):
        training = Training(steps_s, 64, 2000) if steps_s else None
        found, failed = examine(daemons.address, env, parameters, training)
        assert not failed
        return found

    found = predicted()
    assert "--step-time" in found["gain"][1]
    assert "run this on another machine" in found["link"][1]

    found = predicted(60)  # for each of the controller's hosts
    gain = re.match(r"estimated for 2000 steps with batches of 64: ([\d.]+)x", found["gain"][1])
    assert 2 < float(gain[1]) <= 3
    assert "exact, on 3 ranks" in found["strategy"][1]
    assert found["machine"][1].startswith("each of 3 machines at 60 s a step adds 0.")

    found = predicted(1, 10_000)
    assert "on 2 hosts" in found["sync time"][1]
    assert found["machine"][1].startswith("a machine at 10000 s a step would rest")
    for hopeless in (found, predicted(0.001, parameters=10**12)):
        assert hopeless["gain"][0] == "note"
        assert hopeless["gain"][1].endswith("none, so train on the fastest alone")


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
            ask += ["--step-time", 60, "--step-time", 60, "--batch-size", 8, "--steps", 500]
            with Process(ask, env) as asking:
                assert asking.wait() == 0, asking.lines
    found = report(asking.lines)
    assert found["accelerator"][0] != "FAIL"
    assert found["link"][0] == "ok"
    assert found["gain"][1].startswith("estimated for 500 steps with batches of 8: 1.")
    mbit_per_s = float(found["link"][1].split()[0])
    assert 2 < mbit_per_s < 30  # a busy machine can only lower it
    seconds = float(re.search(r"([\d.]+) s as f32", found["sync time"][1])[1])
    assert seconds == pytest.approx(10**7 * 32 / (mbit_per_s * 1e6), rel=0.1)
