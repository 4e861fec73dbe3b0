"""Rewrites a program for a world of one, so that no collective is left in it."""

from typing import cast

from flodl_py.errors import ConfigError
from flodl_py.program import _nodes as nodes
from flodl_py.program._tree import Tree, bottom_up, pop_bodies
from flodl_py.program._walk import walk


def needs_transport(node: nodes.Collective) -> bool:
    return node.group != nodes.WORLD or (isinstance(node, nodes.Broadcast) and node.root != 0)


def lower(program: nodes.Body) -> nodes.Body:
    _refuse_other_ranks(program)
    lowered: list[Tree | None] = []  # None holds the place of a node that was dropped
    for tree in bottom_up(program):
        bodies = pop_bodies(lowered, tree._lengths())
        if not tree._communicates:
            lowered.append(tree)
        elif isinstance(tree, nodes.AllGather | nodes.ReduceScatter):
            lowered.append(nodes.Copy(tree.input, tree.output))
        elif isinstance(tree, nodes.Collective):
            lowered.append(None)
        else:
            kept = [[node for node in body if node is not None] for body in bodies]
            lowered.append(type(tree)(*tree._settings(), *kept))
    return cast(nodes.Body, lowered[0])


def _refuse_other_ranks(program: nodes.Body) -> None:
    for visit in walk(program.body):
        if isinstance(node := visit.node, nodes.Collective) and needs_transport(node):
            setting = "root" if node.group == nodes.WORLD else "group"
            raise ConfigError(
                f"{visit} cannot be lowered to a single rank, which has only {setting} 0, not "
                f"{setting} {getattr(node, setting)}. Use {setting}=0, or give the program a "
                "multi-rank transport: call Program.run on several ranks."
            )
