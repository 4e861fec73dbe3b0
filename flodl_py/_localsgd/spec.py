"""What a rank must have in common with the run that it joins."""

import math
from dataclasses import dataclass

from msgspec import Struct

from flodl_py._localsgd.interval import Policy
from flodl_py._localsgd.outer_step import Automatic, Outer
from flodl_py._localsgd.sampling import Sampling
from flodl_py._reduce.wires import Wire
from flodl_py.errors import ConfigError, SchemaMismatchError


class Description(Struct, frozen=True, array_like=True):
    """What the ranks of a run must agree on, for one tensor. Stored in checkpoints."""

    dtype: str
    shape: tuple[int, ...]
    tied_to: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        tie = f" tied to {self.tied_to!r}" if self.tied_to else ""
        return f"{self.dtype}{list(self.shape)}{tie}"


@dataclass(frozen=True)
class TrainingOptions:
    policy: Policy
    outer: Outer | Automatic
    wire: Wire | None  # None leaves it to the planner
    gamma: float

    @property
    def is_planned(self) -> bool:
        return self.policy in ("exact", "auto")

    def described(self) -> dict[str, str]:
        values = {"outer": self.outer or "average", "wire": self.wire or "automatic"}
        return {name: str(value) for name, value in (vars(self) | values).items()}


class RunSpec(Struct, frozen=True):
    """Stored in checkpoints."""

    run: str
    tensors: dict[str, Description]
    sampling: Sampling
    optimizer: str
    scheduler: str
    options: dict[str, str]  # a resume may change these


def check_spec(ours: RunSpec, theirs: RunSpec, source: str, advice: str) -> None:
    for name in {**theirs.tensors, **ours.tensors}:
        here, there = ours.tensors.get(name, "missing"), theirs.tensors.get(name, "missing")
        if here != there:
            raise SchemaMismatchError(
                f"The tensor {name!r} is {here} in this rank's model, but {there} in {source}. "
                f"{advice}"
            )
    if list(ours.tensors) != list(theirs.tensors):
        name = next(a for a, b in zip(ours.tensors, theirs.tensors, strict=True) if a != b)
        raise SchemaMismatchError(
            f"The tensor {name!r} has another place in this rank's model than in {source}. {advice}"
        )
    facts = {
        "run name": (repr(ours.run), repr(theirs.run)),
        "data": (ours.sampling.as_told_by(theirs.sampling), theirs.sampling),
        "optimizer": (ours.optimizer, theirs.optimizer),
        "scheduler": (ours.scheduler, theirs.scheduler),
        **{name: (ours.options[name], value) for name, value in theirs.options.items()},
    }
    for what, (mine, other) in facts.items():
        if mine != other:
            raise ConfigError(f"This rank's {what} is {mine}, but {source} has {other}. {advice}")
