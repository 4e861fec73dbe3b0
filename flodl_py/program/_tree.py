"""What programs and their nodes share: comparing, printing and copying them at any depth.

Nothing here recurses, because generated programs nest far deeper than Python's stack allows.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, Self, TypeAlias

# For each field, a function from its value and its name to the value to keep.
Checks: TypeAlias = dict[str, Callable[[Any, str], object]]
_Record: TypeAlias = tuple[Callable[..., "Tree"], tuple[object, ...], tuple[int, ...]]


class Tree:
    """The base of frozen dataclasses whose fields are some settings, then some bodies."""

    _SETTINGS: ClassVar[Checks] = {}
    _BODIES: ClassVar[Checks] = {}
    _IS_COLLECTIVE: ClassVar[bool] = False

    # Both follow from the children's, which exist first, so neither takes a walk.
    _digest: bytes
    _communicates: bool

    def __post_init__(self) -> None:
        kind = type(self).__name__
        for name, check in (self._SETTINGS | self._BODIES).items():
            object.__setattr__(self, name, check(getattr(self, name), f"{kind}'s {name}"))
        digest = hashlib.sha256(ascii((kind, self._settings(), self._lengths())).encode())
        communicates = self._IS_COLLECTIVE
        for child in self._children():
            digest.update(child._digest)
            communicates |= child._communicates
        object.__setattr__(self, "_digest", digest.digest())
        object.__setattr__(self, "_communicates", communicates)

    def _settings(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in self._SETTINGS)

    def _bodies(self) -> list[Sequence["Tree"]]:
        return [getattr(self, name) for name in self._BODIES]

    def _lengths(self) -> tuple[int, ...]:
        return tuple(map(len, self._bodies()))

    def _children(self) -> list["Tree"]:
        return [child for body in self._bodies() for child in body]

    def _heading(self) -> str:
        """Like `repr`, with the bodies left out."""
        arguments = [*self._printed_settings(), *("[...]" for _ in self._BODIES)]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _printed_settings(self) -> list[str]:
        # An argument with a default is named; dataclasses keep defaults on the class.
        return [
            f"{name}={value!r}" if hasattr(type(self), name) else repr(value)
            for name, value in zip(self._SETTINGS, self._settings(), strict=True)
        ]

    def _pieces(self) -> Iterator["str | Tree"]:
        yield f"{type(self).__name__}({', '.join(self._printed_settings())}"
        for index, body in enumerate(self._bodies()):
            yield ", [" if index or self._SETTINGS else "["
            for position, child in enumerate(body):
                yield from (", ", child) if position else (child,)
            yield "]"
        yield ")"

    def __repr__(self) -> str:
        text: list[str] = []
        pending: list[str | Tree] = [self]
        while pending:
            if isinstance(piece := pending.pop(), str):
                text.append(piece)
            else:
                pending.extend(reversed(list(piece._pieces())))
        return "".join(text)

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, Tree) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # nothing in it can change

    def __reduce__(self) -> tuple[Callable[[list[_Record]], "Tree"], tuple[list[_Record]]]:
        trees = bottom_up(self)
        return _from_records, ([(type(t), t._settings(), t._lengths()) for t in trees],)


def bottom_up(root: Tree) -> list[Tree]:
    """`root` and all inside it, in program order but with each tree after its children."""
    order, pending = [], [root]
    while pending:
        order.append(pending.pop())
        pending.extend(order[-1]._children())
    return order[::-1]


def pop_bodies(built: list[Any], lengths: Sequence[int]) -> list[list[Any]]:
    """Take a tree's children off the stack of those that were rebuilt bottom up."""
    first = len(built) - sum(lengths)
    children = iter(built[first:])
    del built[first:]
    return [list(islice(children, length)) for length in lengths]


def _from_records(records: list[_Record]) -> Tree:
    built: list[Tree] = []
    for kind, settings, lengths in records:
        built.append(kind(*settings, *pop_bodies(built, lengths)))
    return built[0]
