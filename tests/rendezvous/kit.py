"""What the tests of launchers share."""

import contextlib
import json
import secrets
import socket
import sys
from pathlib import Path

import psutil
import pytest

from flodl_py._rendezvous.slurm import controller_port
from tests.harness.forkserver import FRESH
from tests.harness.namespaces import namespaces_work
from tests.harness.processes import FLODL, Process, is_gone, wait_until
from tests.harness.remote import Remote, RemoteError

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TRAINS = Path(__file__).with_name("trains.py")
LONGEST_S = 240
SUM = "g.all_reduce([x := np.array(g.rank + 1)]); g.rank, x"

# torch's store, and the controller of several nodes, listen on every interface.
needs_namespaces = pytest.mark.skipif(not namespaces_work(), reason="needs root and iproute2")


def processes_of(folder):
    """All that a launch started, wherever they have been reparented."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("LAUNCHED_FOR") == str(folder) and not is_gone(process):
                found.append(process)
    return found


class Launch:
    """The processes of one test. Closing it checks that they leave none behind."""

    def __init__(self, folder):
        self.salt = {"FLODL_SALT": secrets.token_hex(16)}
        self._folder = folder
        self._env = {"LAUNCHED_FOR": str(folder), "OMP_NUM_THREADS": "1"}
        self._stack = contextlib.ExitStack()
        self._started = []

    def rank(self, env, prefix=()):
        rank = Remote(self._env | env, prefix, FRESH)  # so that `processes_of` finds it
        self._started.append(self._stack.enter_context(rank))
        return self._started[-1]

    def start(self, command, env=None):
        process = self._stack.enter_context(Process(command, self._env | (env or {})))
        self._stack.callback(process.popen.wait, LONGEST_S)
        self._stack.callback(process.popen.terminate)  # which, unlike a kill, ends its ranks too
        self._started.append(process)
        return process

    def controller(self, size, host="127.0.0.1", prefix=()):
        """Returns the variables that name it."""
        flags = ["--world-size", size, "--listen", f"{host}:0"]
        process = self.start([*prefix, *FLODL, "controller", *flags], self.salt)
        return self.salt | {"FLODL_CONTROLLER": process.wait_for("listening")["address"]}

    def host_daemons(self):
        found = []
        for process in processes_of(self._folder):
            with contextlib.suppress(psutil.Error):
                found += [process] * ("flodl_py._daemon.host_daemon" in process.cmdline())
        return found

    def close(self):
        self._stack.close()
        wait_until(lambda: not processes_of(self._folder), "nothing is left of the launch", 20)
        for process in self._started:
            text = "\n".join(process.lines)
            assert self.salt["FLODL_SALT"] not in text and "_daemon/host_daemon.py" not in text, (
                text
            )


def succeed(*processes):
    for process in processes:
        assert process.wait(LONGEST_S) == 0, "\n".join(process.lines)


def errors_of(ranks, code="flodl_py.connect()"):
    for rank in ranks:
        rank.begin(code)
    errors = []
    for rank in ranks:
        with pytest.raises(RemoteError) as caught:
            rank.finish()
        errors.append(str(caught.value))
    return errors


def listening(process):
    return [x.laddr for x in process.net_connections() if x.status == psutil.CONN_LISTEN]


def free_job():
    """The id of a Slurm job whose first step's port is free."""
    while True:
        job = secrets.randbelow(10**6)
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", controller_port(job, 0))).close()
            return job


def task(job, rank, size, nodes="n1", node=0):
    """The variables that srun gives a task."""
    values = {"JOB_ID": job, "STEP_ID": 0, "PROCID": rank, "NODEID": node, "STEP_NODELIST": nodes}
    values |= {"NTASKS": size, "STEP_NUM_TASKS": size}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def results(*processes):
    """What each process of `trains.py` said at its end, in the order of the ranks."""
    found = [record for process in processes for record in process.events("trained")]
    assert len({json.dumps(record["weights"]) for record in found}) == 1
    assert sum(found[0]["weights"]) == pytest.approx(4, abs=0.5)
    return sorted(found, key=lambda record: record["rank"])
