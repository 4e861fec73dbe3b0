"""All of a training's state, in the one form in which it is sent to a newcomer and stored."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from flodl_py._localsgd.inventory import is_outside
from flodl_py._localsgd.lazy_array import Values
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.spec import Description, RunSpec

# How the names of the arrays begin.
MODEL, ANCHOR, MOMENTUM, OPTIMIZER = "model/", "anchor/", "momentum/", "optimizer"
EXTRA, UNLISTED, RANDOM = "extra_state", "unlisted", "random_state"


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
    trainable: dict[str, bool] = {}  # for the weights that were frozen or thawed since `join`
    unlisted: Any = None  # the buffers that are no part of the `state_dict`
    random_state: Any = None  # of the script, outside its loader's loop

    @property
    def tensors(self) -> dict[str, Description]:
        """As they are now. The spec has them as of `join`."""
        return (self.replicated.inventory or self.spec).tensors

    def spec_for(self, theirs: RunSpec) -> RunSpec:
        """To check a newcomer's against. Its model may be as the run's was, or as it is now."""
        now, given = (
            {name: each for name, each in tensors.items() if not is_outside(name)}
            for tensors in (self.tensors, theirs.tensors)
        )
        is_as_now = self.replicated.inventory and now == given
        return replace(self.spec, tensors=theirs.tensors) if is_as_now else self.spec


@dataclass
class TrainingSnapshot:
    header: Header
    arrays: dict[str, Values]  # which may be the script's own memory, good until it goes on
