"""A list of nodes that every rank runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast, final

from flodl_py._client.group import Group
from flodl_py._client.tensors import Tensor
from flodl_py.errors import ConfigError
from flodl_py.program._lowering import lower
from flodl_py.program._nodes import Body, Node
from flodl_py.program._runner import run


@final
@dataclass(frozen=True, eq=False, repr=False)
class Program(Body):
    """Collectives on named buffers. It is immutable, and equal to any program written alike."""

    body: Sequence[Node]

    def run(
        self,
        group: Group,
        buffers: Mapping[str, Tensor],
        *,
        subgroups: Mapping[int, Iterable[int]] | None = None,
    ) -> None:
        """Run on every member of `group`, and leave the results in the tensors of `buffers`.

        `subgroups` gives the ranks of each group id other than 0. The ranks first check that
        they hold the same program and buffers that fit it. After an error, which all of them
        raise, the buffers are as they were.
        """
        run(self, group, buffers, {} if subgroups is None else subgroups)


def lower_single_rank(program: Program) -> Program:
    """Drop each AllReduce and Broadcast, and turn each AllGather and ReduceScatter into a Copy.

    The result is right only in a world of one, which this cannot check. A program without
    collectives is returned itself. Raises ConfigError for a group or a root other than 0.
    """
    check_program(program)
    return cast(Program, lower(program))


def check_program(value: object) -> None:
    if not isinstance(value, Program):
        raise ConfigError(
            f"Expected a Program, but got {type(value).__name__}. Wrap nodes in Program([...])."
        )
