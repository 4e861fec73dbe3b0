"""Which GPUs the ranks can use, by the worker's report. The launcher itself never loads torch."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from flodl_py._base.logs import get_logger

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm, WSL
_REPORT = "from flodl_py.worker._capabilities import probe; print(list(probe().usable_devices))"


def usable_gpus() -> list[str]:
    """Their names for CUDA_VISIBLE_DEVICES."""
    if not (find_spec("torch") and any(Path(node).exists() for node in _DRIVER_NODES)):
        return []  # and no seconds spent on importing torch
    report = subprocess.run([sys.executable, "-c", _REPORT], capture_output=True, text=True)
    if report.returncode:
        get_logger("launcher").warning("cannot ask torch for GPUs", exit_status=report.returncode)
        return []
    indices: list[int] = json.loads(report.stdout.splitlines()[-1])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible.split(",")[index].strip() if visible else str(index) for index in indices]
