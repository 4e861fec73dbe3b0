"""Checks one rank's buffers and subgroups against a program, before any of it runs."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from flodl_py._base.arguments import checked_rank
from flodl_py._client.tensors import Tensor, is_torch
from flodl_py._reduce.dtypes import INTEGERS
from flodl_py._reduce.layout import Layout, Spec
from flodl_py._reduce.ops import ReduceOp, check_domain
from flodl_py.errors import ConfigError
from flodl_py.program import _nodes as nodes
from flodl_py.program._settings import checked_natural
from flodl_py.program._tensors import checked_spec
from flodl_py.program._walk import walk

Ranks: TypeAlias = tuple[int, ...]  # sorted


class Fit:
    """What `check` learns of one run on one rank."""

    def __init__(self, rank: int, world: Ranks, buffers: Mapping[str, Tensor]) -> None:
        self.rank = rank
        self.groups = {nodes.WORLD: world}
        self.sent: dict[tuple[int, str], Spec] = {}  # by group id and buffer
        self.written: dict[str, Tensor] = {}
        self.buffers = buffers

    def check(self, program: nodes.Body, subgroups: Mapping[int, Iterable[int]]) -> None:
        """Covers every node that this rank could reach, whichever branches it then takes."""
        if not isinstance(self.buffers, Mapping):
            raise ConfigError(
                f"buffers must map names to tensors, but is a {type(self.buffers).__name__}."
            )
        if not isinstance(subgroups, Mapping):
            raise ConfigError(
                f"subgroups must map group ids to ranks, but is a {type(subgroups).__name__}."
            )
        for group, ranks in subgroups.items():
            self._add_subgroup(checked_natural(group, "A subgroup's id"), ranks)
        for visit in walk(program.body):
            try:
                self._check_node(visit.node)
            except ConfigError as error:
                raise ConfigError(f"{visit}: {error}") from None

    def _add_subgroup(self, group: int, listed: Iterable[int]) -> None:
        world = self.groups[nodes.WORLD]
        if group == nodes.WORLD:
            raise ConfigError("Group 0 is the group that the program runs on. Use ids from 1.")
        if not isinstance(listed, Iterable):
            raise ConfigError(f"Subgroup {group} must be a list of ranks, but is {listed!r}.")
        ranks = sorted(checked_rank(rank, f"A rank of subgroup {group}") for rank in listed)
        if not ranks or len(set(ranks)) < len(ranks) or not set(ranks) <= set(world):
            raise ConfigError(
                f"Subgroup {group} must list one or more of the ranks {list(world)}, each once, "
                f"but lists {ranks}."
            )
        self.groups[group] = tuple(ranks)

    def _check_node(self, node: nodes.Node) -> None:
        if isinstance(node, nodes.Collective):
            self._check_collective(node)
        elif isinstance(node, nodes.Copy):
            self._check_output(node, self._spec(node.input).shape)
        elif isinstance(node, nodes.If) and isinstance(node.condition, str):
            if math.prod((spec := self._spec(node.condition)).shape) != 1:
                raise ConfigError(f"A condition must hold one element, but this is {spec}.")
        elif isinstance(node, nodes.Loop) and isinstance(node.count, str):
            spec = self._spec(node.count)
            if math.prod(spec.shape) != 1 or spec.dtype not in INTEGERS:
                raise ConfigError(f"A count must hold one integer, but this is {spec}.")

    def _check_collective(self, node: nodes.Collective) -> None:
        if (ranks := self.groups.get(node.group)) is None:
            raise ConfigError(
                f"Group {node.group} has no ranks. Pass subgroups={{{node.group}: [...]}} to run()."
            )
        if isinstance(node, nodes.Broadcast) and node.root not in ranks:
            raise ConfigError(f"The root must be one of {list(ranks)}, but is {node.root}.")
        if self.rank not in ranks:
            return
        match node:
            case nodes.AllReduce():
                _check_op(node.op, node.buffer, self._send(node.group, node.buffer, written=True))
            case nodes.Broadcast():
                self._send(node.group, node.buffer, written=self.rank != node.root)
            case nodes.AllGather():
                self._check_output(node, (len(ranks), *self._send(node.group, node.input).shape))
            case nodes.ReduceScatter():
                spec = self._send(node.group, node.input)
                _check_op(node.op, node.input, spec)
                if not spec.shape or spec.shape[0] % len(ranks):
                    raise ConfigError(
                        f"Axis 0 of buffer {node.input!r} must divide among {len(ranks)} ranks, "
                        f"but the buffer is {spec}. Pad it."
                    )
                self._check_output(node, (spec.shape[0] // len(ranks), *spec.shape[1:]))

    def _check_output(
        self, node: nodes.AllGather | nodes.ReduceScatter | nodes.Copy, shape: tuple[int, ...]
    ) -> None:
        needed = Spec(self._spec(node.input).dtype, shape)
        found = self._spec(node.output, written=True)
        if found.dtype != needed.dtype or math.prod(found.shape) != math.prod(shape):
            raise ConfigError(
                f"Buffer {node.output!r} must be {needed}, or another shape of as many elements, "
                f"but is {found}."
            )
        if is_torch(self.buffers[node.input]) != is_torch(self.buffers[node.output]):
            raise ConfigError(
                f"Buffers {node.input!r} and {node.output!r} must both be numpy arrays or both be "
                "torch tensors."
            )

    def _send(self, group: int, name: str, *, written: bool = False) -> Spec:
        spec = self.sent[group, name] = self._spec(name, written=written)
        return spec

    def _spec(self, name: str, *, written: bool = False) -> Spec:
        if name not in self.buffers:
            raise ConfigError(f"There is no buffer {name!r}. Pass a tensor under that name.")
        tensor = self.buffers[name]
        if written:
            self.written[name] = tensor
        return checked_spec(name, tensor, written=written)


def _check_op(op: ReduceOp, name: str, spec: Spec) -> None:
    try:
        check_domain(op, Layout([spec]))
    except ConfigError as error:
        raise ConfigError(str(error).replace("tensor 0", f"buffer {name!r}", 1)) from None
