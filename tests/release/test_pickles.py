"""What the release pickled still loads."""

import base64
import json
import pickle

import numpy as np
import pytest

import flodl_py
from flodl_py import placement, worker
from flodl_py import program as p
from tests.release.processes import SAMPLES

VALUES = {
    "Nesterov": flodl_py.Nesterov(0.9, 0.25),
    "SlowMo": flodl_py.SlowMo(1.5, 0.75),
    "Program": p.Program(
        [
            p.Block([p.AllReduce("a", "max"), p.Broadcast("a", root=0)]),
            p.Region("spread", [p.AllGather("a", "b"), p.ReduceScatter("b", "c", "min")]),
            p.Loop(2, [p.If("flag", [p.Copy("c", "d")], [p.Loop("count", [])])]),
            p.If(False, [p.Broadcast("a")]),
        ]
    ),
}
ERRORS = {
    type(error).__name__: error
    for error in (
        flodl_py.FlodlError("why"),
        flodl_py.AuthenticationError("why"),
        flodl_py.ConfigError("why"),
        flodl_py.ConnectionLostError("why"),
        flodl_py.DeadlineError("why"),
        flodl_py.EvictedError("why"),
        flodl_py.PeerFailedError("why", 3, 7),
        flodl_py.ProtocolError("why"),
        flodl_py.SchemaMismatchError("why"),
        placement.CheckpointError("why"),
        placement.CoverageError("why", ("a",), ("b",)),
        placement.PlacementError("why"),
        worker.GpuUnavailableError(worker.FallbackReason.DEVICE_UNAVAILABLE, "why"),
        worker.KernelError("why"),
    )
}
ATTRIBUTES = {
    "PeerFailedError": {"rank": 3, "step": 7},
    "CoverageError": {"missing": ("a",), "unexpected": ("b",)},
    "GpuUnavailableError": {"reason": "device_unavailable", "detail": "why"},
}


def released(name):
    pickles = json.loads((SAMPLES / "pickles.json").read_text())
    return pickle.loads(base64.b64decode(pickles[name]))


@pytest.mark.parametrize("name", VALUES)
def test_a_value_equals_one_made_today(name):
    old, new = released(name), VALUES[name]
    assert (type(old), old, hash(old), repr(old)) == (type(new), new, hash(new), repr(new))
    assert pickle.loads(pickle.dumps(old)) == new


def test_a_program_runs():
    buffers = {name: np.zeros(2) for name in "bcd"}
    buffers |= {"a": np.array([1.0, 2.0]), "flag": np.array([1]), "count": np.array([0])}
    with flodl_py.connect() as group:
        released("Program").run(group, buffers)
    assert buffers["d"].tolist() == [1.0, 2.0]


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_keeps_its_type_message_and_attributes(name):
    old, new = released(name), ERRORS[name]
    assert (type(old), str(old)) == (type(new), str(new))
    for attribute, value in ATTRIBUTES.get(name, {}).items():
        assert getattr(old, attribute) == getattr(new, attribute) == value
