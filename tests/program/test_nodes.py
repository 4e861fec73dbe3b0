import copy
import dataclasses
import enum
import pickle
import subprocess
import sys

import numpy as np
import pytest

import flodl_py.program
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
from tests.harness.processes import ROOT
from tests.program.kit import DEPTH, buried

STEP = AllReduce("a")
ALL_DIFFERENT = [
    STEP,
    AllReduce("b"),
    AllReduce("a", "max"),
    AllReduce("a", group=1),
    Broadcast("a"),
    Broadcast("a", root=1),
    Broadcast("a", group=1),
    AllGather("a", "b"),
    AllGather("b", "a"),
    ReduceScatter("a", "b"),
    Copy("a", "b"),
    Block([]),
    Block([STEP]),
    Block([Block([]), STEP]),
    Block([Block([STEP])]),
    Program([STEP]),
    Region("it's\n", [STEP]),
    Loop(1, [STEP]),
    Loop("1", [STEP]),
    If(True, [STEP]),
    If("c", [STEP]),
    If("c", [], [STEP]),
]


def test_every_difference_counts_in_a_comparison():
    for index, node in enumerate(ALL_DIFFERENT):
        assert [i for i, other in enumerate(ALL_DIFFERENT) if other == node] == [index]
    assert STEP != "a"


def test_printing_pickling_and_copying_give_an_equal_node():
    for node in ALL_DIFFERENT:
        printed = eval(repr(node), dict(vars(flodl_py.program)))
        assert {node, printed, pickle.loads(pickle.dumps(node)), copy.deepcopy(node)} == {node}


def test_numpy_scalars_and_enums_mean_what_plain_values_do():
    name = enum.Enum("Name", {"GRADS": "grads"}, type=str).GRADS
    assert Broadcast(name, np.int64(2), np.uint8(1)) == Broadcast("grads", 2, 1)
    assert If(np.True_, iter([STEP])) == If(True, [STEP])


def test_a_node_cannot_be_changed_but_can_be_replaced():
    body = [STEP]
    block = Block(body)
    body.clear()
    assert block.body == (STEP,)
    with pytest.raises(dataclasses.FrozenInstanceError):
        STEP.op = "max"
    assert dataclasses.replace(STEP, op="max") == AllReduce("a", "max")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AllReduce(np.ones(2)), "AllReduce's buffer must be a name"),
        (lambda: AllReduce("a", op="mean"), "op must be one of sum, min.*'mean'"),
        (lambda: AllReduce("a", group=-1), "group must be from 0"),
        (lambda: AllGather("a", ""), "AllGather's output must be a name"),
        (lambda: ReduceScatter("a", "b", group="left"), "group must be a whole number"),
        (lambda: Broadcast("a", root=-1), "root must be from 0 to 4095"),
        (lambda: Region(None, []), "Region's name must be a name"),
        (lambda: Loop(-1, []), "count must be from 0"),
        (lambda: Loop(1.5, []), "count must be a whole number"),
        (lambda: If(lambda: True, []), "condition must be a buffer's name or a bool"),
        (lambda: If("c", [], None), "If's otherwise must be a list of nodes, not NoneType"),
        (lambda: Block(STEP), "Block's body must be a list of nodes, not AllReduce"),
        (lambda: Block({STEP}), "must be a list of nodes, not set"),
        (lambda: Program([STEP, [STEP]]), "must hold nodes .* item 1 is"),
        (lambda: Program([Program([])]), "must hold nodes .* item 0 is Program"),
    ],
)
def test_a_bad_argument_is_named(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@pytest.fixture(scope="module")
def deep():
    assert sys.getrecursionlimit() < DEPTH
    return buried(AllGather("a", "b"))


def test_a_deep_program_is_planned_and_lowered(deep):
    plan = transport_plan(deep)
    assert (plan.local_ops, plan.transport_ops) == (OpCounts(all_gather=1), OpCounts())
    assert not plan.requires_transport
    assert lower_single_rank(deep) == buried(Copy("a", "b"))
    with pytest.raises(ConfigError, match="root 0"):
        lower_single_rank(buried(Broadcast("a", root=1)))


def test_a_deep_program_is_compared_printed_and_copied(deep):
    assert {deep, pickle.loads(pickle.dumps(deep)), copy.deepcopy(deep), copy.copy(deep)} == {deep}
    assert deep != buried(AllGather("a", "c"))
    assert repr(deep).count("Block([") == DEPTH // 4
    assert "[AllGather('a', 'b', group=0)]" in str(deep)


def test_a_deep_program_is_freed_on_a_small_stack_and_nothing_imports_torch():
    script = f"""
import sys, threading, numpy as np, flodl_py
from flodl_py.program import AllGather, Block, Program

def work():
    node = AllGather("a", "b")
    for _ in range({DEPTH}):
        node = Block([node])
    Program([node]).run(flodl_py.connect(), buffers := {{"a": np.ones(1), "b": np.zeros(1)}})
    del node
    print(buffers["b"], "torch" in sys.modules)

threading.stack_size(1 << 20)
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"[1.] False\n"


def test_a_subclass_keeps_its_parents_fields_and_checks():
    class Named(flodl_py.program.Program):
        name: str = "step"

    assert repr(Named([STEP])).endswith(repr(flodl_py.program.Program([STEP]))[len("Program") :])
    with pytest.raises(ConfigError, match="must be a list of nodes"):
        Named("text")
