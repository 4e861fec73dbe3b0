import contextlib
import socket

from flodl_py._rendezvous.daemon_handle import DaemonHandle
from flodl_py._rendezvous.daemon_spec import DaemonPorts


def test_a_dead_daemon_is_not_held_even_before_the_watching_thread_wakes(monkeypatch):
    monkeypatch.setattr(DaemonHandle, "_watch", lambda _: None)
    ours, daemons = socket.socketpair()
    with contextlib.closing(DaemonHandle(ours, DaemonPorts(1, 2))) as handle:
        with daemons:
            assert handle.holds
        assert not handle.holds
