"""Which of a program's collectives one rank could run alone, and which need a transport."""

from collections import Counter
from dataclasses import dataclass

from flodl_py.program._lowering import needs_transport
from flodl_py.program._nodes import AllGather, AllReduce, Broadcast, Collective, ReduceScatter
from flodl_py.program._program import Program, check_program
from flodl_py.program._walk import walk


@dataclass(frozen=True)
class OpCounts:
    """Nodes as they are written: both branches of an If count, and a Loop's body counts once."""

    all_reduce: int = 0
    all_gather: int = 0
    reduce_scatter: int = 0
    broadcast: int = 0

    @property
    def total(self) -> int:
        return self.all_reduce + self.all_gather + self.reduce_scatter + self.broadcast


@dataclass(frozen=True)
class TransportPlan:
    """A program's collectives, split by whether `lower_single_rank` accepts them."""

    local_ops: OpCounts
    transport_ops: OpCounts

    @property
    def requires_transport(self) -> bool:
        """Whether some collective cannot run in a world of one."""
        return self.transport_ops.total > 0

    @property
    def is_empty(self) -> bool:
        """Whether the program has no collective at all."""
        return self.local_ops.total + self.transport_ops.total == 0


def transport_plan(program: Program) -> TransportPlan:
    """Count the collectives. This takes no group, and says nothing of the real world's size."""
    check_program(program)
    local: Counter[type] = Counter()
    transport: Counter[type] = Counter()
    for visit in walk(program.body):
        if isinstance(node := visit.node, Collective):
            (transport if needs_transport(node) else local)[type(node)] += 1
    return TransportPlan(_counts(local), _counts(transport))


def _counts(seen: Counter[type]) -> OpCounts:
    return OpCounts(seen[AllReduce], seen[AllGather], seen[ReduceScatter], seen[Broadcast])
