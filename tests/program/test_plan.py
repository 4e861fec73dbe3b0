import random
from collections import Counter

import pytest

from flodl_py import ConfigError
from flodl_py.program import (
    AllGather,
    AllReduce,
    Block,
    Broadcast,
    Copy,
    If,
    Loop,
    OpCounts,
    Program,
    ReduceScatter,
    Region,
    lower_single_rank,
    transport_plan,
)


def test_a_block_of_mixed_collectives_is_split_by_need_and_by_operation():
    mixed = [AllGather("a", "b"), Broadcast("b", root=5), ReduceScatter("a", "b", group=3)]
    plan = transport_plan(Program([Block(mixed)]))
    assert plan.local_ops == OpCounts(all_gather=1)
    assert plan.transport_ops == OpCounts(reduce_scatter=1, broadcast=1)
    assert (plan.local_ops.total, plan.transport_ops.total) == (1, 2)
    assert plan.requires_transport
    assert not plan.is_empty


def test_both_branches_count_and_a_loop_counts_once():
    branch = If(False, [AllReduce("a")], [AllReduce("b"), AllReduce("c", group=1)])
    plan = transport_plan(Program([Loop(50, [branch]), Loop(0, [Region("r", [Broadcast("a")])])]))
    assert plan.local_ops == OpCounts(all_reduce=2, broadcast=1)
    assert plan.transport_ops == OpCounts(all_reduce=1)


@pytest.mark.parametrize("body", [[], [Loop(2, [Copy("a", "b"), Block([])])]])
def test_a_program_without_collectives_has_an_empty_plan(body):
    plan = transport_plan(Program(body))
    assert plan.is_empty
    assert not plan.requires_transport


def test_generated_programs_are_counted_as_they_were_built():
    leaves = [
        (AllReduce("a", "xor"), "all_reduce", False),
        (AllGather("a", "b"), "all_gather", False),
        (ReduceScatter("a", "b", "min"), "reduce_scatter", False),
        (Broadcast("a"), "broadcast", False),
        (AllReduce("a", group=1), "all_reduce", True),
        (AllGather("a", "b", group=2**32 - 1), "all_gather", True),
        (ReduceScatter("a", "b", group=77), "reduce_scatter", True),
        (Broadcast("a", root=6), "broadcast", True),
        (Broadcast("a", group=4), "broadcast", True),
        (Broadcast("a", root=1, group=4), "broadcast", True),
    ]
    wrappers = [
        Block,
        lambda body: Region("r", body),
        lambda body: Loop("n", body),
        lambda body: If("c", body[:1], body[1:]),
    ]
    for case in range(4096):
        draw = random.Random(case)
        expected, body = {False: Counter(), True: Counter()}, []
        for node, name, remote in draw.choices(leaves[: draw.choice([4, 10])], k=16):
            expected[remote][name] += 1
            body.append(node)
            if draw.random() < 0.2:
                first = draw.randrange(len(body))
                body[first:] = [draw.choice(wrappers)(body[first:])]
        plan = transport_plan(Program(body))
        assert plan.local_ops == OpCounts(**expected[False]), case
        assert plan.transport_ops == OpCounts(**expected[True]), case
        assert plan.local_ops.total == expected[False].total(), case
        assert plan.transport_ops.total == expected[True].total(), case
        assert plan.requires_transport == bool(expected[True]), case


@pytest.mark.parametrize("function", [transport_plan, lower_single_rank])
def test_a_bare_node_is_not_a_program(function):
    with pytest.raises(ConfigError, match=r"Expected a Program, but got Block\. Wrap"):
        function(Block([]))
