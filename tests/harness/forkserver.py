"""Python processes forked from one that has done their imports, which are most of a short test.

A fork is a process like any other, except that /proc shows the server's command line and
environment. Not multiprocessing's fork server: there is only one, and daemons must not hold torch.
"""

import contextlib
import gc
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]
NOT_LINUX = ROOT / "tests" / "harness" / "not_linux"  # passed on, if this process has it
PYTHONPATH = os.pathsep.join([str(ROOT), *[str(NOT_LINUX)] * (str(NOT_LINUX) in sys.path)])
_NUMBER = struct.Struct("i")


class ForkServer:
    """It starts when first used, and ends when this process does, with its socket."""

    _env = None

    @classmethod
    def enable(cls):
        """Servers get the environment as it is now. Until then, every process starts afresh."""
        one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # pools do not fork
        cls._env = os.environ | one_thread | {"PYTHONPATH": PYTHONPATH}

    def __init__(self, preload, parent=None):
        """`preload` is the code that imports. It adds to what `parent` has loaded."""
        self._preload, self._parent = preload, parent
        self._orders = None
        self._lock = threading.Lock()

    def popen(self, command, env, stdin, stdout, stderr, cwd=None):
        """As `Popen`, with descriptors. What a fork cannot stand in for is started afresh."""
        is_alike = self._env and _read_at_start(env) == _read_at_start(self._env)
        if not is_alike or command[0] != sys.executable:
            return FRESH.popen(command, env, stdin, stdout, stderr, cwd)
        order = json.dumps([command[1:], dict(env), str(cwd or Path.cwd())]).encode()
        news, their_news = os.pipe()
        with self._lock:
            self._orders = self._orders or self._start()
            socket.send_fds(self._orders, [order], [their_news, stdin, stdout, stderr])
        os.close(their_news)
        return _Fork(command, os.fdopen(news, "rb", 0))

    def _start(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-m", __name__, self._preload]
        with theirs:
            parent = self._parent or FRESH
            self._process = parent.popen(command, self._env, theirs.fileno(), 2, 2, ROOT)
        return ours


def _read_at_start(env):
    variables = {"PYTHONPATH": PYTHONPATH, **env}
    return {
        name: variables[name] for name in variables if name.startswith(("PYTHON", "LC_", "LANG"))
    }


class _Fresh:
    def popen(self, command, env, stdin, stdout, stderr, cwd=None):
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        return subprocess.Popen(command, env=env, cwd=cwd, **streams)


FRESH = _Fresh()
NO_TORCH = ForkServer(
    "import structlog, flodl_py._cli.commands, flodl_py._cli.daemons, flodl_py._status.server\n"
    "import encodings.idna, numpy.ma\n"
    "from flodl_py import connect\n"
    # Typer imports more as it first converts a flag's value.
    "import typer; command = typer.main.get_command(flodl_py._cli.commands.app)\n"
    "command.commands['controller'].make_context('', ['--world-size', '1', '--listen', ':1'])"
)
TORCH = ForkServer("from tests.training.kit import warm_up; warm_up()", NO_TORCH)


class _Fork:
    """As much of `Popen` as the tests use."""

    def __init__(self, command, news):
        self._command, self._news, self._status = command, news, None
        self.pid = self._read_number()

    def _read_number(self):
        data = self._news.read(_NUMBER.size)
        assert data, "The fork server has died. See its traceback in the captured stderr."
        return _NUMBER.unpack(data)[0]

    def poll(self, timeout=0):
        if self._status is None:
            ready = select.poll()
            ready.register(self._news, select.POLLIN)
            if ready.poll(None if timeout is None else timeout * 1e3):
                with self._news:
                    self._status = self._read_number()
        return self._status

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self._command, timeout)
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # its status is on the way
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    """Returns only in a new process, with that process's order."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as orders:
        while True:
            order, descriptors, *_ = socket.recv_fds(orders, 1 << 20, 4)
            if not order:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    news, *streams = descriptors
    if pid := os.fork():  # only a parent can learn its exit status
        for descriptor in (0, *streams):
            os.close(descriptor)
        with contextlib.suppress(BrokenPipeError):
            os.write(news, _NUMBER.pack(pid))
            os.write(news, _NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        os._exit(0)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for descriptor in descriptors:
        os.close(descriptor)
    return json.loads(order)


def _run(arguments, env, cwd):
    """Does what `python ARGUMENTS` would."""
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for name in ("numpy.random", "torch"):  # or all ranks would draw the same weights
        if name in sys.modules:
            sys.modules[name].seed()
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(code, vars(main))
        case [script, *_]:
            sys.argv = arguments
            sys.path.insert(0, str(Path(script).parent))
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    gc.disable()  # imports make little garbage, and a pass over them copies every page of a fork
    exec(sys.argv[1], {})
    sys.stdout.flush()
    gc.freeze()
    gc.enable()
    _run(*_serve())
