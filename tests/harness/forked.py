"""Daemons forked from a process that has imported them, since importing is most of a short test.

They are processes like any other. Benchmarks and the tests of `flodl run` start theirs afresh.
Not multiprocessing's fork server: there is only one, and the backend's tests load torch into it.
"""

import contextlib
import functools
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback

_NUMBER = struct.Struct("i")
_lock = threading.Lock()


@functools.cache
def _server():
    """It ends when this process does, with its socket."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        return ours, subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs)


class ForkedFlodl:
    """As much of `Popen` as `Process` uses, for `flodl ARGUMENTS`."""

    stdin = None

    def __init__(self, arguments, env):
        (output, their_output), (news, their_news) = os.pipe(), os.pipe()
        with _lock:
            order = json.dumps([arguments, env]).encode()
            socket.send_fds(_server()[0], [order], [their_output, their_news])
        os.close(their_output)
        os.close(their_news)
        self.stdout, self._news, self._status = os.fdopen(output), os.fdopen(news, "rb", 0), None
        (self.pid,) = _NUMBER.unpack(self._news.read(_NUMBER.size))

    def poll(self, timeout=0):
        if self._status is None:
            ready = select.poll()
            ready.register(self._news, select.POLLIN)
            if ready.poll(None if timeout is None else timeout * 1e3):
                with self._news:
                    (self._status,) = _NUMBER.unpack(self._news.read(_NUMBER.size))
        return self._status

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("flodl", timeout)
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # its status is on the way
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    from flodl_py.cli.main import _keep_blas_on_one_thread, main

    _keep_blas_on_one_thread()
    import structlog  # noqa: F401

    import flodl_py.cli.daemons  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    orders = socket.socket(fileno=0)
    while (order := socket.recv_fds(orders, 1 << 20, 2))[0]:
        if not os.fork():
            try:
                _start_and_watch(main, *json.loads(order[0]), *order[1])
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        for descriptor in order[1]:
            os.close(descriptor)


def _start_and_watch(main, arguments, env, output, news):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if pid := os.fork():
        os.close(output)
        os.write(news, _NUMBER.pack(pid))
        os.write(news, _NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        return
    os.close(news)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1) for descriptor in (1, 2))
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["flodl", *arguments]
    try:
        main()
    except SystemExit as ending:
        sys.stdout.flush()
        os._exit(ending.code or 0)


if __name__ == "__main__":
    _serve()
