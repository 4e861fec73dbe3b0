import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flodl_py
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


@given(st.integers(1, 4095), st.sampled_from([AllGather, ReduceScatter]))
def test_a_gather_or_a_scatter_becomes_a_copy_that_runs(length, kind):
    program = Program([kind("source", "target")])
    plan = transport_plan(program)
    assert (plan.local_ops.total, plan.transport_ops.total) == (1, 0)
    assert not plan.requires_transport and not plan.is_empty

    lowered = lower_single_rank(program)
    assert transport_plan(lowered).is_empty
    source, guarded = np.arange(1, length + 1, dtype="u4"), np.zeros(length + 1, "u4")
    with flodl_py.connect() as group:
        lowered.run(group, {"source": source, "target": guarded[:-1]})
    assert guarded.tolist() == [*range(1, length + 1), 0]


@given(
    st.integers(1, 2**32 - 1),
    st.sampled_from([(AllReduce, "a"), (Broadcast, "a"), (AllGather, "ab"), (ReduceScatter, "ab")]),
)
def test_another_group_is_refused_and_planned_for_a_transport(group, form):
    kind, names = form
    program = Program([kind(*names, group=group)])
    expected = rf"{kind.__name__}.* not group {group}\. Use group=0, .* multi-rank transport"
    with pytest.raises(ConfigError, match=expected):
        lower_single_rank(program)
    plan = transport_plan(program)
    assert (plan.local_ops.total, plan.transport_ops.total) == (0, 1)
    assert plan.requires_transport


@given(st.integers(1, 4095))
def test_another_root_is_refused_and_planned_for_a_transport(root):
    program = Program([Broadcast("a", root=root)])
    with pytest.raises(ConfigError, match=rf"only root 0, not root {root}\. Use root=0"):
        lower_single_rank(program)
    plan = transport_plan(program)
    assert (plan.local_ops, plan.transport_ops) == (OpCounts(), OpCounts(broadcast=1))
    assert plan.requires_transport


def test_all_four_collectives_lower():
    body = [AllReduce("a"), AllGather("a", "b"), ReduceScatter("b", "c", "max"), Broadcast("c")]
    program = Program([Block(body)])
    plan = transport_plan(program)
    assert (plan.local_ops, plan.transport_ops) == (OpCounts(1, 1, 1, 1), OpCounts())
    lowered = lower_single_rank(program)
    assert lowered == Program([Block([Copy("a", "b"), Copy("b", "c")])])
    assert transport_plan(lowered).is_empty
    assert program.body[0].body == tuple(body)


def test_lowering_keeps_the_nesting_and_each_node_in_its_branch():
    def nested(then, otherwise):
        return Program([Region("r", [Loop("n", [If("c", then, otherwise)]), Copy("x", "y")])])

    program = nested([AllReduce("a"), AllGather("a", "b")], [Copy("c", "d"), Broadcast("a")])
    assert lower_single_rank(program) == nested([Copy("a", "b")], [Copy("c", "d")])


def test_a_program_without_collectives_comes_back_itself():
    program = Program([Block([Copy("a", "b")])])
    assert lower_single_rank(program) is program


def test_the_first_refused_node_is_named_with_its_region_even_if_it_never_runs():
    dead = If(False, [Broadcast("first", root=2)])
    program = Program([Region("outer", [Region("inner", [dead]), AllReduce("second", group=1)])])
    with pytest.raises(ConfigError, match=r"^Broadcast\('first', root=2, group=0\) in region 'inn"):
        lower_single_rank(program)
