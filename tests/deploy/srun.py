"""A mock of srun: one task in each network namespace that MOCK_NODES names."""

import argparse
import os
import subprocess
import sys

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--no-kill", action="store_true")
for option in ("--kill-on-bad-exit", "--wait", "--cpus-per-task"):
    parser.add_argument(option, type=int)
parser.add_argument("command", nargs=argparse.REMAINDER)
command = parser.parse_args().command

nodes = os.environ["MOCK_NODES"].split()
tasks = [
    subprocess.Popen(
        ["ip", "netns", "exec", node, *command],
        env=os.environ
        | {"SLURM_PROCID": str(index), "SLURM_NODEID": str(index), "SLURM_LOCALID": "0"}
        | {"SLURM_STEP_NUM_TASKS": str(len(nodes)), "SLURMD_NODENAME": node},
    )
    for index, node in enumerate(nodes)
]
sys.exit(max(task.wait() for task in tasks))
