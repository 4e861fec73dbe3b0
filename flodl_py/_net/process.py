"""Telling a rank that is busy from one that is stopped or dead, without its help."""

import contextlib
import os
from pathlib import Path
from typing import Literal, TypeAlias

import psutil

from flodl_py._net.address import Address
from flodl_py._protocol.records import ProcessId

State: TypeAlias = Literal["running", "stopped", "dead"]


def this_process() -> ProcessId | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = Path("/proc/self/ns/pid").readlink()
        if Path("/proc/self").readlink() != Path(str(os.getpid())):
            return None  # this /proc shows another namespace's numbers
    except OSError:
        return None
    return ProcessId(f"{boot} {namespace}", os.getpid())


def find_process(identity: ProcessId | None) -> psutil.Process | None:
    """The process, if its state can be read from here."""
    here = this_process()
    if identity is None or here is None or identity.namespace != here.namespace:
        return None
    try:
        process = psutil.Process(identity.pid)
        process.status()
    except psutil.Error:
        return None
    return process


def owner_of_socket(local: Address, remote: Address) -> psutil.Process | None:
    """Slow, since it reads every process's descriptors."""
    with contextlib.suppress(psutil.Error, OSError):
        for found in psutil.net_connections("tcp"):
            if found.pid and (*found.laddr, *found.raddr) == (*local, *remote):
                return psutil.Process(found.pid)
    return None


def state_of(process: psutil.Process) -> State:
    try:
        status = process.status()
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) or not process.is_running():
            return "dead"
    except psutil.NoSuchProcess:
        return "dead"
    stopped = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return "stopped" if stopped else "running"
