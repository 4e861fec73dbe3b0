"""All of a training's state, in the one form in which it is sent to a newcomer and stored."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field

from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.spec import RunSpec
from flodl_py._reduce.dtypes import Array

# How the names of the arrays begin.
MODEL, ANCHOR, MOMENTUM, OPTIMIZER = "model/", "anchor/", "momentum/", "optimizer"


class Header(Struct, frozen=True):
    """Stored in checkpoints. Each `Any` is the driver's, and its tensors are among the arrays."""

    spec: RunSpec = field(name="terms")
    replicated: ReplicatedState = field(name="progress")
    settings: Any  # of the optimizer's groups
    schedule: Any
    extra: Any
    optimizer: Any  # None if nobody asked for it
    in_epoch: bool = False  # the script has run what it does at this epoch's start
    keys: dict[str, str] = {}  # in the model's `state_dict`, of the tensors that it names otherwise
    trained: tuple[str, ...] = ()  # the tensors that a window has ever sent
    parts: tuple[str, ...] = ()  # the names of the modules in `extra_state`


@dataclass
class TrainingSnapshot:
    header: Header
    arrays: dict[str, Array]
