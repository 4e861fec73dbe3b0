"""The steps of a program, and the nodes that nest them. All are immutable."""

import reprlib
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import ClassVar, TypeAlias, final

from flodl_py._base.arguments import checked_rank
from flodl_py._reduce.ops import ReduceOp
from flodl_py.errors import ConfigError
from flodl_py.program import _settings as settings
from flodl_py.program._tree import Checks, Tree

WORLD = 0  # the id of the group that a program is run on


def checked_body(value: object, what: str) -> tuple["Node", ...]:
    # A set's order differs from process to process.
    if not isinstance(value, Iterable) or isinstance(value, str | Set):
        raise ConfigError(f"{what} must be a list of nodes, not {type(value).__name__}.")
    body = tuple(value)
    for index, item in enumerate(body):
        if not isinstance(item, Node):
            raise ConfigError(
                f"{what} must hold nodes such as AllReduce or Block, but item {index} is "
                f"{reprlib.repr(item)}."
            )
    return body


@final
@dataclass(frozen=True, eq=False, repr=False)
class AllReduce(Tree):
    """Replace `buffer` by its reduction over the group's ranks."""

    buffer: str
    op: ReduceOp = "sum"
    group: int = WORLD

    _IS_COLLECTIVE = True
    _SETTINGS: ClassVar[Checks] = {
        "buffer": settings.checked_name,
        "op": settings.checked_op,
        "group": settings.checked_natural,
    }


@final
@dataclass(frozen=True, eq=False, repr=False)
class AllGather(Tree):
    """Fill `output` with every rank's `input`, from the lowest rank to the highest."""

    input: str
    output: str
    group: int = WORLD

    _IS_COLLECTIVE = True
    _SETTINGS: ClassVar[Checks] = {
        "input": settings.checked_name,
        "output": settings.checked_name,
        "group": settings.checked_natural,
    }


@final
@dataclass(frozen=True, eq=False, repr=False)
class ReduceScatter(Tree):
    """Reduce `input` over the group's ranks, and put this rank's slice of axis 0 in `output`."""

    input: str
    output: str
    op: ReduceOp = "sum"
    group: int = WORLD

    _IS_COLLECTIVE = True
    _SETTINGS: ClassVar[Checks] = {
        "input": settings.checked_name,
        "output": settings.checked_name,
        "op": settings.checked_op,
        "group": settings.checked_natural,
    }


@final
@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(Tree):
    """Replace `buffer` by the root's. `root` is a rank's number in the run, in any group."""

    buffer: str
    root: int = 0
    group: int = WORLD

    _IS_COLLECTIVE = True
    _SETTINGS: ClassVar[Checks] = {
        "buffer": settings.checked_name,
        "root": checked_rank,
        "group": settings.checked_natural,
    }


@final
@dataclass(frozen=True, eq=False, repr=False)
class Copy(Tree):
    """Fill `output` with the elements of `input`, on each rank by itself."""

    input: str
    output: str

    _SETTINGS: ClassVar[Checks] = {"input": settings.checked_name, "output": settings.checked_name}


@final
@dataclass(frozen=True, eq=False, repr=False)
class Block(Tree):
    """Run `body` in order."""

    body: Sequence["Node"]

    _BODIES: ClassVar[Checks] = {"body": checked_body}


@final
@dataclass(frozen=True, eq=False, repr=False)
class Region(Tree):
    """A block with a name, which errors about the nodes inside it give."""

    name: str
    body: Sequence["Node"]

    _SETTINGS: ClassVar[Checks] = {"name": settings.checked_name}
    _BODIES: ClassVar[Checks] = {"body": checked_body}


@final
@dataclass(frozen=True, eq=False, repr=False)
class Loop(Tree):
    """Run `body` `count` times. A name stands for that buffer's one integer, read on entry."""

    count: int | str
    body: Sequence["Node"]

    _SETTINGS: ClassVar[Checks] = {"count": settings.checked_count}
    _BODIES: ClassVar[Checks] = {"body": checked_body}


@final
@dataclass(frozen=True, eq=False, repr=False)
class If(Tree):
    """Run `then` or `otherwise`. A name stands for whether that buffer's one element is not 0."""

    condition: bool | str
    then: Sequence["Node"]
    otherwise: Sequence["Node"] = ()

    _SETTINGS: ClassVar[Checks] = {"condition": settings.checked_condition}
    _BODIES: ClassVar[Checks] = {"then": checked_body, "otherwise": checked_body}


Collective: TypeAlias = AllReduce | AllGather | ReduceScatter | Broadcast
Node: TypeAlias = Collective | Copy | Block | Region | Loop | If


class Body(Tree):
    """A `Program`, as the modules that it imports see it."""

    body: Sequence[Node]
