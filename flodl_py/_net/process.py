"""Telling a rank that is busy from one that is stopped or dead, without its help."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Literal, TypeAlias

import psutil

from flodl_py._base.system import IS_LINUX
from flodl_py._net.address import Address
from flodl_py._protocol.records import ProcessId

State: TypeAlias = Literal["running", "stopped", "dead"]


def namespace(kind: Literal["pid", "net"]) -> str | None:
    """The same text for processes that share one, and another on any other machine."""
    if not IS_LINUX:  # the machine is the only one
        return f"{socket.gethostname()} {psutil.boot_time()}"
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        if kind == "pid" and Path("/proc/self").readlink() != Path(str(os.getpid())):
            return None  # this /proc shows another namespace's numbers
        return f"{boot} {Path('/proc/self/ns', kind).readlink()}"
    except OSError:
        return None


def this_process() -> ProcessId | None:
    return ProcessId(found, os.getpid()) if (found := namespace("pid")) else None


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
