"""A launcher's ranks with FLODL_CONTROLLER, which find or start their host's relay."""

import contextlib
import os
import socket
import sys

import pytest

from flodl_py import ConfigError
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address
from flodl_py._rendezvous.daemon_spec import HostDaemonSpec
from flodl_py._rendezvous.election import daemon_name, find_or_start_daemon
from tests.harness.processes import FLODL
from tests.harness.remote import everywhere
from tests.rendezvous.kit import SUM, TRAINS, errors_of, needs_namespaces, results, succeed, task

NOBODY = 65534


@needs_namespaces  # so that nothing else is at the relay's default port
def test_two_steps_share_a_host_daemon_and_replace_it_when_it_is_killed(launch, network):
    here = network.on(0)
    env = launch.controller(3, prefix=here)
    tasks = [task(7, 0, 2), task(7, 1, 2), task(8, 0, 1)]
    ranks = [launch.rank(env | own, here) for own in tasks]
    everywhere(ranks, "g = flodl_py.connect()")
    assert everywhere(ranks, SUM) == [[0, 6], [1, 6], [2, 6]]
    (daemon,) = launch.host_daemons()
    daemon.kill()
    daemon.wait(60)  # a zombie's other threads may still hold its sockets
    assert all("ConnectionLostError" in text for text in errors_of(ranks, "g.barrier()"))
    everywhere(ranks, "g = flodl_py.connect()")
    assert sorted(everywhere(ranks, SUM)) == [[0, 6], [1, 6], [2, 6]]

    (daemon,) = launch.host_daemons()
    (starter,) = [rank for rank in ranks if rank.pid == daemon.ppid()]
    starter.kill()
    assert everywhere(set(ranks) - {starter}, "len(g.all_reduce([]).ranks)") == [2, 2]


@pytest.mark.slow
@needs_namespaces
def test_a_relay_on_the_default_port_is_used_and_a_wrong_salt_is_named(launch, network):
    here = network.on(0)
    env = launch.controller(1, prefix=here) | task(7, 0, 1)
    relay = launch.start([*here, *FLODL, "relay"], env)
    rank, stranger = launch.rank(env, here), launch.rank(env | {"FLODL_SALT": "1" * 32}, here)
    relay.wait_for("controller connected")
    assert rank.do("flodl_py.connect().members") == [0] and not launch.host_daemons()
    assert not [record for record in relay.records if record["level"] == "error"]
    (text,) = errors_of([stranger])
    assert text.startswith("AuthenticationError") and "controller" in text


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_name_that_another_user_holds_is_not_trusted():
    spec, salt = HostDaemonSpec("test", Address("127.0.0.1", 9)), Salt.generate()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(daemon_name(spec, salt))
        with contextlib.ExitStack() as stack:
            os.seteuid(NOBODY)
            stack.callback(os.seteuid, 0)
            listener.listen()  # which is when the kernel notes the user
        with pytest.raises(ConfigError, match="Another user's process"):
            find_or_start_daemon(spec, salt)


@pytest.mark.slow
@needs_namespaces
def test_a_training_goes_on_when_its_host_daemon_is_killed(launch, network, tmp_path):
    here = network.on(0)
    env = launch.controller(2, prefix=here) | {"GATE": str(tmp_path / "gate")}
    ranks = [launch.start([*here, sys.executable, TRAINS], env | task(7, n, 2)) for n in range(2)]
    for rank in ranks:
        rank.wait_for("at the gate")
    (daemon,) = launch.host_daemons()
    daemon.kill()
    (tmp_path / "gate").touch()
    succeed(*ranks)
    assert len(results(*ranks)) == 2
