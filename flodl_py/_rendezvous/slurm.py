"""The tasks of an srun step work out where their controller is, without talking to each other."""

import itertools
import re
import socket
from collections.abc import Iterator

from flodl_py._base.salt import Salt
from flodl_py._base.variables import integer, variable
from flodl_py._net.address import Address
from flodl_py._rendezvous.daemon_spec import Extras, HostDaemonSpec, Lead
from flodl_py._rendezvous.relays import ManagedRelay
from flodl_py._rendezvous.routes import LOOPBACK, address_towards, is_here
from flodl_py.errors import ConfigError

_FIRST_PORT, _PORTS = 20_000, 9_000  # under torchrun's ports and the kernel's ephemeral ones
_JOB_STRIDE = 101  # so that the early steps of neighbouring jobs never share a port
_RANGES = r"\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
_NAME = rf"(?:[\w.-]|{_RANGES})+"


def hosts_in(text: str) -> Iterator[str]:
    """In order, for a list such as `login,rack[1-2]n[08-10,12]`."""
    if not re.fullmatch(rf"{_NAME}(?:,{_NAME})*", text, re.ASCII):
        raise ConfigError(
            f"SLURM_STEP_NODELIST must be a list such as node[01-04,07], but is {text!r}. Start "
            "the script with `srun`, or set FLODL_CONTROLLER."
        )
    return itertools.chain.from_iterable(map(_expand, re.findall(_NAME, text)))


def _expand(name: str) -> Iterator[str]:
    prefix, bracket, rest = name.partition("[")
    if not bracket:
        yield name
        return
    ranges, _, suffix = rest.partition("]")
    for low, _, high in (each.partition("-") for each in ranges.split(",")):
        if int(high or low) < int(low):
            raise ConfigError(f"A range in SLURM_STEP_NODELIST runs backwards: {low}-{high}.")
        for number in range(int(low), int(high or low) + 1):
            yield from (f"{prefix}{number:0{len(low)}}{tail}" for tail in _expand(suffix))


def controller_port(job: int, step: int) -> int:
    return _FIRST_PORT + (job * _JOB_STRIDE + step) % _PORTS


def relay_of_step(size: int, salt: Salt | None, extras: Extras) -> ManagedRelay:
    if salt is None:
        raise ConfigError(
            f"The {size} tasks of this Slurm step need one salt, but none is set. Put "
            "`export FLODL_SALT=$(openssl rand -hex 16)` before `srun`."
        )
    job, step = integer("SLURM_JOB_ID"), integer("SLURM_STEP_ID")
    if job is None or step is None:
        raise ConfigError(
            f"This Slurm step has {size} tasks, but SLURM_JOB_ID or SLURM_STEP_ID is not set. "
            "Pass on srun's variables, or set FLODL_CONTROLLER."
        )
    first, *second = itertools.islice(hosts_in(variable("SLURM_STEP_NODELIST")), 2)
    label, port = f"step {job}.{step}", controller_port(job, step)
    if second and not _is_this_node(first):
        return ManagedRelay(HostDaemonSpec(label, Address(first, port)), salt)
    # Other relays dial this one at the address from which it reaches the controller.
    own = (address_towards(second[0]) if second else None) or LOOPBACK
    lead = Lead(size, not second, extras)
    return ManagedRelay(HostDaemonSpec(label, Address(own, port), lead), salt)


def _is_this_node(name: str) -> bool:
    if own := variable("SLURMD_NODENAME"):
        return own == name
    if (number := integer("SLURM_NODEID")) is not None:
        return number == 0
    return name == socket.gethostname() or is_here(name)
