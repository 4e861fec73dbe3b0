"""The Slurm script, with a mock srun and network namespaces for nodes."""

import contextlib
import os
import re
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest

from tests.deploy.files import SBATCH
from tests.harness.namespaces import Network, can_unshare, namespaces_work
from tests.harness.processes import Process

pytestmark = pytest.mark.skipif(
    not (namespaces_work() and can_unshare("--pid", "--fork")),
    reason="needs root, to make namespaces",
)

AVERAGE = """
import os, sys, numpy as np, flodl_py
if os.environ["FLODL_RESTARTS"] != "0":
    sys.exit(int(sys.argv[1]))
with flodl_py.connect() as group:
    values = np.full(3, float(group.rank))
    group.average([values])
print("mean", values[0])
sys.exit(int(sys.argv[1]))
"""
TRAIN_FOR_EVER = """
import torch, flodl_py
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
run = flodl_py.join(model, optimizer, torch.utils.data.DataLoader(torch.ones(256, 4), 4))
for epoch in run.epochs(10**6):
    for inputs in run.loader:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    print("finished an epoch")
"""


def directive(name):
    return re.search(rf"^#SBATCH --{name}=(.*)", SBATCH.read_text(), re.M)[1]


@pytest.fixture
def sbatch(tmp_path):
    nodes = int(directive("nodes"))
    srun = tmp_path / "srun"
    srun.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tests.deploy.srun "$@"\n')
    srun.chmod(0o755)
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network(nodes))
        allocation = {
            "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "MOCK_NODES": " ".join(network.on(node)[-1] for node in range(nodes)),
            "SLURM_JOB_ID": "71234",
            "SLURM_JOB_NUM_NODES": str(nodes),
            "SLURM_NTASKS": str(nodes),
            "SLURM_CPUS_PER_TASK": directive("cpus-per-task"),
            "SLURMD_NODENAME": network.addresses[0],
        }

        def submit(script, *arguments):
            (tmp_path / "script.py").write_text(script)
            # As in Slurm, no process outlives the job.
            job = ["unshare", "--pid", "--mount-proc", "--kill-child", "--wd", tmp_path, SBATCH]
            command = [*network.on(0), *job, "script.py", *arguments]
            return stack.enter_context(Process(command, allocation))

        yield submit


def test_a_job_makes_a_private_salt_and_averages_across_its_nodes(sbatch, tmp_path):
    job = sbatch(AVERAGE, 0)
    assert job.wait() == 0, job.lines
    assert {"[rank 0] mean 0.5", "[rank 1] mean 0.5"} <= set(job.lines)
    assert job.events("stopped")
    salt = tmp_path / "flodl-state" / "salt"
    assert stat.S_IMODE(salt.stat().st_mode) == 0o600
    assert "".join(salt.read_text().split()) not in "".join(job.lines)


@pytest.mark.slow
def test_a_job_has_the_status_of_ranks_that_keep_failing(sbatch):
    job = sbatch(AVERAGE, 7)
    assert job.wait() == 7, job.lines


@pytest.mark.slow
def test_a_job_stops_before_its_time_limit_and_the_next_resumes(sbatch):
    warning = signal.Signals["SIG" + re.fullmatch(r"B:(\w+)@\d+", directive("signal"))[1]]
    for resumes in (False, True):
        job = sbatch(TRAIN_FOR_EVER)
        job.wait_for_text("finished an epoch")
        (shell,) = psutil.Process(job.pid).children()
        shell.send_signal(warning)
        assert job.wait() == 0, job.lines[-40:]
        assert job.events("checkpoint stored", finished=False)
        assert any("resumed from a checkpoint" in line for line in job.lines) == resumes
