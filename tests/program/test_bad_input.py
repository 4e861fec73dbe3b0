"""A world of one refuses what a larger one would, though it never runs a collective."""

import re

import numpy as np
import pytest

import flodl_py
from flodl_py import ConfigError, ConnectionLostError
from flodl_py.program import (
    AllGather,
    AllReduce,
    Broadcast,
    Copy,
    If,
    Loop,
    Program,
    ReduceScatter,
    Region,
)

BUFFERS = {
    "floats": np.ones(4),
    "integers": np.ones(4, int),
    "longer": np.ones(5),
    "scalar": np.array(1.0),
    "frozen": np.broadcast_to(1.0, 4),
    "list": [1.0],
    "text": np.array(["a"]),
}


def assert_refused(message, body=(), buffers=BUFFERS, **options):
    with flodl_py.connect() as group, pytest.raises(ConfigError, match=re.escape(message)):
        Program(body).run(group, buffers, **options)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Region("r", [AllReduce("absent")]), "in region 'r': There is no buffer 'absent'"),
        (If(True, [], [Copy("floats", "absent")]), "There is no buffer 'absent'"),
        (AllReduce("list"), "Buffer 'list' must be a numpy array or a torch tensor, not list"),
        (AllReduce("text"), "Buffer 'text' has dtype <U1"),
        (AllReduce("frozen"), "Buffer 'frozen' is read-only"),
        (AllReduce("floats", "xor"), "integer or boolean tensors, but buffer 'floats' is float64"),
        (AllGather("floats", "longer"), "'longer' must be float64[1, 4], or"),
        (AllGather("longer", "floats"), "'floats' must be float64[1, 5], or"),
        (Copy("floats", "integers"), "but is int64[4]"),
        (Copy("floats", "frozen"), "Buffer 'frozen' is read-only"),
        (ReduceScatter("scalar", "scalar"), "Axis 0 of buffer 'scalar'"),
        (If("floats", []), "A condition must hold one element, but this is float64[4]"),
        (Loop("scalar", []), "A count must hold one integer, but this is float64[]"),
        (Loop("integers", []), "A count must hold one integer, but this is int64[4]"),
        (Broadcast("floats", root=1), "cannot be lowered to a single rank"),
        (AllReduce("floats", group=1), "cannot be lowered to a single rank"),
    ],
)
def test_a_node_that_cannot_run_is_named_with_the_cause(node, message):
    assert_refused(message, [node])


@pytest.mark.parametrize(
    ("subgroups", "message"),
    [
        ([[0]], "subgroups must map group ids to ranks"),
        ({0: [0]}, "Use ids from 1"),
        ({"left": [0]}, "A subgroup's id must be a whole number"),
        ({1: 0}, "Subgroup 1 must be a list of ranks"),
        ({1: [0.5]}, "A rank of subgroup 1 must be a whole number"),
        ({1: []}, "but lists []"),
        ({1: [0, 0]}, "but lists [0, 0]"),
        ({1: [1]}, "ranks [0], each once, but lists [1]"),
    ],
)
def test_bad_subgroups_are_refused(subgroups, message):
    assert_refused(message, subgroups=subgroups)


def test_buffers_need_names():
    assert_refused("buffers must map names to tensors, but is a list", buffers=[np.ones(1)])


def test_torch_tensors_that_cannot_be_written_are_refused():
    torch = pytest.importorskip("torch")
    buffers = BUFFERS | {"expanded": torch.ones(1).expand(4), "torch": torch.ones(4).double()}
    assert_refused("Buffer 'expanded' is expanded", [AllReduce("expanded")], buffers)
    assert_refused("both be numpy arrays or both be torch", [Copy("floats", "torch")], buffers)


def test_a_run_needs_an_open_group():
    with pytest.raises(ConfigError, match=r"runs on a Group .* not on NoneType"):
        Program([]).run(None, {})
    with flodl_py.connect() as group:
        group.close()
        with pytest.raises(ConnectionLostError, match="closed"):
            Program([]).run(group, {})
