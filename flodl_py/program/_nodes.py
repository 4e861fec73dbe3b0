"""The steps of a program, and the nodes that nest them. All are immutable."""

import inspect
import reprlib
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import TypeAlias, final

from flodl_py._reduce.ops import ReduceOp
from flodl_py.errors import ConfigError
from flodl_py.program._settings import CHECKS
from flodl_py.program._tree import Tree

WORLD = 0  # the id of the group that a program is run on
_BODY_NAMES = ("body", "then", "otherwise")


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


class _Checked(Tree):
    """A field's name says how it is checked, and a node with a `group` is a collective."""

    def __init_subclass__(cls) -> None:
        if _Checked not in cls.__bases__:  # a user's subclass inherits its node's tables
            return
        names = inspect.get_annotations(cls)
        cls._SETTINGS = {name: CHECKS[name] for name in names if name not in _BODY_NAMES}
        cls._BODIES = {name: checked_body for name in names if name in _BODY_NAMES}
        cls._IS_COLLECTIVE = "group" in names


@final
@dataclass(frozen=True, eq=False, repr=False)
class AllReduce(_Checked):
    """Replace `buffer` by its reduction over the group's ranks."""

    buffer: str
    op: ReduceOp = "sum"
    group: int = WORLD


@final
@dataclass(frozen=True, eq=False, repr=False)
class AllGather(_Checked):
    """Fill `output` with every rank's `input`, from the lowest rank to the highest."""

    input: str
    output: str
    group: int = WORLD


@final
@dataclass(frozen=True, eq=False, repr=False)
class ReduceScatter(_Checked):
    """Reduce `input` over the group's ranks, and put this rank's slice of axis 0 in `output`."""

    input: str
    output: str
    op: ReduceOp = "sum"
    group: int = WORLD


@final
@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(_Checked):
    """Replace `buffer` by the root's. `root` is a rank's number in the run, in any group."""

    buffer: str
    root: int = 0
    group: int = WORLD


@final
@dataclass(frozen=True, eq=False, repr=False)
class Copy(_Checked):
    """Fill `output` with the elements of `input`, on each rank by itself."""

    input: str
    output: str


@final
@dataclass(frozen=True, eq=False, repr=False)
class Block(_Checked):
    """Run `body` in order."""

    body: Sequence["Node"]


@final
@dataclass(frozen=True, eq=False, repr=False)
class Region(_Checked):
    """A block with a name, which errors about the nodes inside it give."""

    name: str
    body: Sequence["Node"]


@final
@dataclass(frozen=True, eq=False, repr=False)
class Loop(_Checked):
    """Run `body` `count` times. A name stands for that buffer's one integer, read on entry."""

    count: int | str
    body: Sequence["Node"]


@final
@dataclass(frozen=True, eq=False, repr=False)
class If(_Checked):
    """Run `then` or `otherwise`. A name stands for whether that buffer's one element is not 0."""

    condition: bool | str
    then: Sequence["Node"]
    otherwise: Sequence["Node"] = ()


Collective: TypeAlias = AllReduce | AllGather | ReduceScatter | Broadcast
Node: TypeAlias = Collective | Copy | Block | Region | Loop | If


class Body(_Checked):
    """A `Program`, as the modules that it imports see it."""

    body: Sequence[Node]
