"""`join` with no relay, and what it refuses before it connects."""

import copy
from collections import Counter

import msgspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._training import state_codec
from tests.harness.remote import RemoteError
from tests.training.kit import assert_identical, fit, mlp, regression


def test_a_script_alone_trains_exactly_as_it_would_without_join():
    joined = mlp()
    plain = copy.deepcopy(joined)
    for model in (joined, plain):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW(model.parameters())
        loader, epochs = DataLoader(regression(), 8, shuffle=True), range(2)
        if model is joined:
            run = flodl_py.join(model, optimizer, loader)
            loader, epochs = run.loader, run.epochs(2)
        for _ in epochs:
            for batch in loader:
                with run.busy():
                    run.log(loss=fit(model, optimizer, batch))
    assert_identical([joined, plain])
    assert (run.rank, run.is_leader) == (0, True)
    with pytest.raises(flodl_py.ConfigError, match="called before"):
        run.epochs(1)
    with pytest.raises(flodl_py.ConfigError, match="'loss' must be one number"):
        run.log(loss=torch.ones(2))


def join(**changes):
    model = changes.pop("model", None) or mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return flodl_py.join(model, optimizer, **{"loader": DataLoader(range(8))} | changes)


EIGHT = range(8)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"loader": [1, 2]}, "must be a torch.utils.data.DataLoader"),
        ({"policy": "fast"}, "policy must be one of"),
        ({"outer": "adam"}, "outer must be"),
        ({"wire": "f16"}, "wire must be one of"),
        ({"gamma": -1}, "gamma must be from"),
        ({"extra_state": 3}, "extra_state must be"),
        ({"scheduler_period": 1}, "given no scheduler"),
        *(
            ({"scheduler": object(), "scheduler_period": bad}, "scheduler_period must be")
            for bad in (0, 2.5, True, "step")
        ),
    ],
)
def test_bad_arguments_are_refused_even_alone(changes, words):
    with pytest.raises(flodl_py.ConfigError, match=words):
        join(**changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": nn.Sequential(nn.LazyLinear(2))}, "'0.weight' has no values yet"),
        ({"scheduler": object()}, "scheduler must be one of"),
        ({"extra_state": {"file": [object()]}}, "extra_state/file/0 is a object"),
    ],
)
def test_what_cannot_be_shared_is_refused_before_connecting(monkeypatch, changes, words):
    monkeypatch.setenv("FLODL_RELAY", "127.0.0.1:1")
    monkeypatch.setenv("FLODL_SALT", "0" * 32)
    with pytest.raises(flodl_py.ConfigError, match=words):
        join(**changes)


def test_a_sharded_model_is_refused_by_tensor_name(host, group_of_one):
    host(1)
    rank = group_of_one()
    rank.do(
        "from torch.distributed.fsdp import fully_shard; from tests.training.test_alone import *"
    )
    rank.do('model = mlp(); fully_shard(model[2], mesh=dist.init_device_mesh("cpu", (1,)))')
    with pytest.raises(RemoteError, match=r"ConfigError: .*'2\.weight' is a DTensor"):
        rank.do("join(model=model)")


@pytest.mark.parametrize("arguments", [(0, 0.5), (1, 1), (1, -0.1), (float("nan"), 0), ("1", 0)])
def test_an_outer_step_that_cannot_converge_is_refused(arguments):
    with pytest.raises(flodl_py.ConfigError, match="The outer"):
        flodl_py.SlowMo(*arguments)


def test_the_loader_needs_an_epoch(world):
    world(1)
    run = join()
    assert (len(run.loader), run.loader.dataset) == (8, EIGHT)
    with pytest.raises(flodl_py.ConfigError, match=r"inside `for epoch in run.epochs"):
        list(run.loader)
    assert list(run.epochs(0)) == []


def test_a_tree_comes_back_with_its_types():
    plain = {1: (None, True, 2**80, -float("inf"), b"\0"), "c": Counter([3, 3]), (1, 2): [{"é"}]}
    tensors = {"t": torch.ones(2, 3, dtype=torch.bfloat16).T, "a": np.eye(2), "s": np.float32(2)}
    arrays = {}
    text = msgspec.json.encode(state_codec.flatten([plain, tensors], "x", arrays))
    got_plain, got_tensors = state_codec.rebuild(msgspec.json.decode(text), arrays)
    assert repr(got_plain) == repr(plain)
    assert repr(got_tensors) == repr(tensors)
