"""Whether this process is a rank, and which launcher started it, as its variables show."""

import sys
from dataclasses import dataclass, replace
from typing import Literal

from flodl_py._base.variables import integer, variable
from flodl_py._rendezvous.daemon_spec import Extras
from flodl_py.errors import ConfigError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's ids for a batch script, or the shell of salloc


@dataclass(frozen=True)
class Launcher:
    size: int
    rank: int | None
    shown_by: str  # what gave the size
    meets_by: Literal["store", "step"] | None = None  # how its ranks can find each other

    def cannot_meet(self) -> ConfigError:
        if self.shown_by == "SLURM_NTASKS":
            how = "This is the job's own process, so start the script with `srun`"
        else:
            how = "Start the script with `flodl run`, `torchrun` or `srun`"
        return ConfigError(
            f"{self.shown_by} is {self.size}, but no relay or controller is set, so each rank "
            f"would train alone. {how}, or start `flodl controller` and set FLODL_CONTROLLER. "
            "To run alone, set WORLD_SIZE=1."
        )


@dataclass(frozen=True)
class Detected:
    relay: str  # as FLODL_RELAY and FLODL_CONTROLLER name them, or empty
    controller: str

    @property
    def launcher(self) -> Launcher | None:
        """Read on demand, since a bad variable raises, and torch's own ranks need none."""
        return _find_launcher()

    @property
    def is_rank(self) -> bool:
        """Whether `connect` and `join` take part in a run. If not, it is a world of one."""
        if self.relay or not (launcher := self.launcher):
            return bool(self.relay)
        return launcher.size > 1 or bool(self.controller) or Extras.from_environment() != Extras()


def detect() -> Detected:
    return Detected(variable("FLODL_RELAY"), variable("FLODL_CONTROLLER"))


def is_torchrun() -> bool:
    return bool(variable("TORCHELASTIC_RUN_ID"))


def default_group() -> Launcher | None:
    """torch's, if the script has made it."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return Launcher(dist.get_world_size(), dist.get_rank(), "torch's world size", "store")
    return None


def _find_launcher() -> Launcher | None:
    """The innermost one: torchrun and mpirun are often started by Slurm, and keep its variables."""
    if (group := default_group()) and group.size > 1:
        return group
    size = integer("WORLD_SIZE")
    if size and all(map(variable, ("RANK", "MASTER_ADDR", "MASTER_PORT"))):
        return Launcher(size, integer("RANK"), "WORLD_SIZE", "store")
    found = _mpirun() or _step()
    if not found and size and size > 1:
        return Launcher(size, None, "WORLD_SIZE")
    found = found or _job()
    return replace(found, size=1) if found and size == 1 else found


def _mpirun() -> Launcher | None:
    if size := integer("OMPI_COMM_WORLD_SIZE"):
        return Launcher(size, integer("OMPI_COMM_WORLD_RANK"), "OMPI_COMM_WORLD_SIZE")
    return None


def _step() -> Launcher | None:
    step = integer("SLURM_STEP_ID")
    if step is not None and not 0 <= step < _FIRST_SPECIAL_STEP:
        return None
    name = "SLURM_STEP_NUM_TASKS"
    size = integer(name) or (integer(name := "SLURM_NTASKS") if step is not None else None)
    return Launcher(size, integer("SLURM_PROCID"), name, "step") if size else None


def _job() -> Launcher | None:
    if (size := integer("SLURM_NTASKS")) or variable("SLURM_JOB_ID"):
        return Launcher(size or 1, integer("SLURM_PROCID"), "SLURM_NTASKS")
    return None
