"""A real Slurm, with each node in namespaces of its own. Needs root, and uses no cgroups."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.namespaces import Network, can_unshare, namespaces_work
from tests.harness.processes import PATIENCE_S, ROOT, Process, wait_until

NODES = ("n1", "n2")
_HOSTS = ("head", *NODES)
_SETTINGS = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its credential to expire.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={logs}/head.log
SlurmdLogFile={logs}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=n[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def slurm_works():
    programs = all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged")))
    return programs and namespaces_work() and can_unshare("--pid", "--uts", "--fork")


class Slurm:
    def __init__(self, folder):
        """Jobs start in `folder`, which all nodes share."""
        self._folder = folder
        self._stack = contextlib.ExitStack()
        self._env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "FLODL_LOG_FORMAT": "json",
            "FLODL_RESCUE_DIR": "",  # as a user has it
            "OMP_NUM_THREADS": "1",
        }

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        # Not under `folder`, whose path is too long for the sockets.
        own = self._own = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._network = self._stack.enter_context(Network(len(_HOSTS)))
        self._env["SLURM_CONF"] = str(own / "slurm.conf")
        (own / "state").mkdir()
        (own / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # unused, but then not sought
        (own / "slurm.conf").write_text(_SETTINGS.format(folder=own, logs=self._folder))
        addresses = zip(self._network.addresses, _HOSTS, strict=True)
        (own / "hosts").write_text("".join(f"{address} {name}\n" for address, name in addresses))
        subprocess.run(["mungekey", "--create", "--keyfile", own / "munge.key"], check=True)
        files = ("key-file", "socket", "pid-file", "seed-file")
        flags = [f"--{name}={own}/munge.{name.removesuffix('-file')}" for name in files]
        self._serve("head", "munged", "--foreground", "--force", *flags)
        wait_until((own / "munge.socket").exists, "munge listens")
        self._serve("head", "slurmctld", "-D")
        self._nodes = {node: self._serve(node, "slurmd", "-D") for node in NODES}
        wait_until(self._is_idle, "both nodes are up")

    def _is_idle(self):
        for daemon in self._nodes.values():
            assert daemon.popen.poll() is None, daemon.lines
        return self.run("sinfo", "--noheader", "--format=%D %t") == f"{len(NODES)} idle"

    def _on(self, host):
        """The shell is process 1, so it reaps orphans, and nothing outlives it."""
        enter = f'hostname {host} && mount --bind "$0" /etc/hosts && "$@"; exit $?'
        unshare = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        shell = ["bash", "-c", enter, self._own / "hosts"]
        return [*self._network.on(_HOSTS.index(host)), *unshare, *shell]

    def _serve(self, host, *command):
        return self._stack.enter_context(Process([*self._on(host), *command], self._env))

    def lose(self, node):
        """As when its power fails: no process ends in good order, and no peer is told."""
        self._network.plug(_HOSTS.index(node), False)
        self._nodes[node].kill()

    def run(self, *command):
        result = subprocess.run(
            [*self._on("head"), *map(str, command)],
            env=os.environ | self._env,
            cwd=self._folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", *arguments)

    def state(self, job):
        return self.run("squeue", "--states=all", "--noheader", "--format=%T", f"--job={job}")

    def output(self, job):
        path = self._folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""
