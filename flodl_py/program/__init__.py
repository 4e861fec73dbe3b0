"""Collectives as data: plan them, lower them to one rank, or run them on a group."""

from flodl_py.program._nodes import (
    AllGather,
    AllReduce,
    Block,
    Broadcast,
    Copy,
    If,
    Loop,
    Node,
    ReduceScatter,
    Region,
)
from flodl_py.program._plan import OpCounts, TransportPlan, transport_plan
from flodl_py.program._program import Program, lower_single_rank

__all__ = [
    "AllGather",
    "AllReduce",
    "Block",
    "Broadcast",
    "Copy",
    "If",
    "Loop",
    "Node",
    "OpCounts",
    "Program",
    "ReduceScatter",
    "Region",
    "TransportPlan",
    "lower_single_rank",
    "transport_plan",
]
