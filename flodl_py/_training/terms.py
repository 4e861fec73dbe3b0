"""What a rank must have in common with the run that it joins."""

from msgspec import Struct

from flodl_py._training.inventory import Description
from flodl_py._training.order import Sampling
from flodl_py.errors import ConfigError, SchemaMismatchError


class Terms(Struct, frozen=True):
    """Stored in checkpoints."""

    run: str
    tensors: dict[str, Description]
    sampling: Sampling
    optimizer: str
    scheduler: str
    options: dict[str, str]  # a resume may change these


def check_terms(ours: Terms, theirs: Terms, source: str, advice: str) -> None:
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
