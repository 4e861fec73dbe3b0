"""What must hold on a GPU. These need no pytest, so that they run wherever torch does."""

import tempfile
from functools import partial
from pathlib import Path
from typing import get_args
from unittest import SkipTest

import numpy as np

from flodl_py._base.text import name_ranks
from flodl_py._localsgd.interval import Policy
from flodl_py._reduce.wires import Wire
from tests.harness.processes import ROOT, flodl

CHECKS = {}  # by name; each takes a `Pair`
_CHECKSUMS = 2 * 6  # each rank's, after three early steps and before the next
_LEARNT = 0.2  # of the first loss; one process comes to a tenth of that


def check(*cases):
    """One check for each of the cases, or else just one."""

    def register(function):
        for case in cases:
            CHECKS[f"{function.__name__}[{case}]"] = partial(_call, function, case)
        if not cases:
            CHECKS[function.__name__] = function
        return function

    return register


def _call(function, case, pair):
    function(pair, case)


def _need_a_gpu(pair):
    if pair.device != "cuda":
        raise SkipTest("nothing stands in for this")


def _train(pair, policy, **options):
    first, second = results = pair.run("train", policy=policy, **options)
    assert first["digest"] == second["digest"], "the ranks end with different weights"
    assert first["loss"] < _LEARNT, first["loss"]
    if policy == "exact":
        alone, _ = pair.run("train", **options)
        tolerance = 0.02 if options.get("scales") else 1e-3
        np.testing.assert_allclose(first["weights"], alone["weights"], atol=tolerance)
    return results


@check(*get_args(Policy))
def a_policy_trains(pair, policy):
    _train(pair, policy)


@check(*get_args(Wire))
def a_wire_trains(pair, wire):
    results = _train(pair, "cadence", wire=wire, epochs=8)
    assert all(each["batches"] for each in results)


@check(*get_args(Policy))
def autocast_and_gradscaler_train(pair, policy):
    results = _train(pair, policy, scales=True)
    assert any(each["scale"] < 1 and each["steps"] < each["batches"] for each in results), results


@check(*get_args(Policy))
def a_fused_optimizer_leaves_out_overflows_itself(pair, policy):
    results = _train(pair, policy, scales=True, fused=True)
    assert any(each["scale"] < 1 for each in results)


def _train_compiled(pair, policy, compiles):
    for each in _train(pair, policy, compiles=compiles):
        most = each["kinds_of_step"] if compiles == "step" else 4
        assert each["steps"] == each["batches"], "a step went unseen"
        assert not (compiles == "reduce-overhead" and each["uncaptured"]), "it made no CUDA graph"
        assert bool(each["batches"]) <= each["graphs"] <= most, each["graphs"]


@check(*get_args(Policy))
def a_compiled_model_trains(pair, policy):
    _train_compiled(pair, policy, "model")


@check(*get_args(Policy))
def a_compiled_step_trains(pair, policy):
    _train_compiled(pair, policy, "step")


@check("reduce-overhead", "graphed callable")
def a_graph_that_torch_replays_trains(pair, kind):
    _need_a_gpu(pair)
    _train_compiled(pair, "cadence", kind)


_CAPTURES = {  # when, under which policy, and the refusal's words
    "before the loop": ("before the loop", "cadence", "replays a"),
    "in the loop": ("in the loop", "cadence", "captures optimizer.step() in a"),
    "in an exact step": ("in the loop", "exact", "captures backward() in a"),
}


@check(*_CAPTURES)
def a_graph_of_a_step_is_refused(pair, case):
    captures, policy, words = _CAPTURES[case]
    messages = pair.run("refusal_of_a_graph", captures=captures, policy=policy)
    assert all(f"{words} CUDA graph" in message for message in messages), messages


@check("cadence", "async", "exact")
def a_step_is_timed_on_the_device(pair, policy):
    """Two ranks take turns on a real one, so a step may take twice as long."""
    results = pair.run("time_steps", policy=policy, step_s=0.04, steps=60)
    assert all(0.03 < each["step_s"] < 0.2 for each in results), results
    waited = [step for each in results for step in each["waited"]]
    assert policy == "exact" or sum(waited) <= _CHECKSUMS, f"steps wait for the device: {results}"
    assert policy != "cadence" or len(waited) > _CHECKSUMS, "too few steps were between windows"


@check()
def ranks_that_share_a_gpu_are_told(pair):
    event = "ranks share a GPU, so they only take turns on it"
    before = len(pair.logged(event))
    pair.run("train", policy="sync", epochs=1)
    assert [each["sharing"] for each in pair.logged(event)[before:]] == [name_ranks([0, 1])]


_WHICH_GPU = """
import os, torch, flodl_py.distributed
print("is on its own:", torch.zeros(1).to("cuda").device.index == int(os.environ["LOCAL_RANK"]))
"""


@check()
def each_rank_gets_its_own_gpu(pair):
    _need_a_gpu(pair)
    if (gpus := pair.run("count_gpus")[0]) < 2:
        raise SkipTest("needs two GPUs")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "which.py")).write_text(_WHICH_GPU)
        done = flodl("run", script, env={"PYTHONPATH": str(ROOT)})
    assert done.stdout.count("is on its own: True") == gpus, done


@check()
def the_backend_takes_a_device_id(pair):
    assert pair.run("use_the_backend") == [[[1, 1], [2, 2], [2, 2]], [[1, 1], [0, 0], [2, 2]]]


@check()
def staging_is_pinned_and_takes_what_was_counted(pair):
    _need_a_gpu(pair)
    if None in (results := pair.run("pin", nbytes=(32 << 20) + 1)):
        raise SkipTest("this torch does not say what it has pinned")
    for is_pinned, taken, counted in results:
        assert is_pinned and taken == counted == 64 << 20, (is_pinned, taken, counted)
