"""Visits each node of a program once, in the order in which it is written."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flodl_py.program._nodes import Block, If, Loop, Node, Region


class Visit(NamedTuple):
    node: Node
    depth: int = 1
    region: str | None = None  # the innermost one
    otherwise: bool = False  # whether the node stands directly in an If's second branch

    def __str__(self) -> str:
        return self.node._heading() + (f" in region {self.region!r}" if self.region else "")


def walk(body: Sequence[Node]) -> Iterator[Visit]:
    pending = [Visit(node) for node in reversed(body)]
    while pending:
        yield (visit := pending.pop())
        node, depth, region = visit.node, visit.depth + 1, visit.region
        if isinstance(node, Region):
            region = node.name
        if isinstance(node, If):
            pending += [Visit(child, depth, region, True) for child in reversed(node.otherwise)]
            pending += [Visit(child, depth, region) for child in reversed(node.then)]
        elif isinstance(node, Block | Region | Loop):
            pending += [Visit(child, depth, region) for child in reversed(node.body)]
