"""A model that the host has no memory for is refused at `join`."""

import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._training import memory_check
from flodl_py._training.user_objects import UserObjects
from tests.training.kit import fit, regression

WEIGHT_BYTES = 4 * 1024 * 1024
# A gradient, two moments, the anchor, its momentum, a change, four for a round's buffers, and half
# of one for the relay's rounding errors.
COPIES = 10.5


@pytest.fixture
def memory(world, monkeypatch):
    """Call it with what the host has, in copies of the model."""

    def limit(free, total=1000, swap=0):
        for name, copies in (("available", free), ("total", total), ("spare_swap", swap)):
            monkeypatch.setattr(memory_check, f"{name}_bytes", lambda n=copies: n * WEIGHT_BYTES)

    world(1)
    return limit


def train(*, is_frozen=False, **options):
    """Returns whether the model has changed."""
    model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 1))
    model[1].requires_grad_(not is_frozen)
    before, optimizer = model[0].weight.clone(), torch.optim.AdamW(model.parameters())
    run = flodl_py.join(model, optimizer, DataLoader(regression(4), 4), **options)
    for _ in run.epochs(1):
        for batch in run.loader:
            fit(model, optimizer, batch)
    return not torch.equal(model[0].weight, before)


def test_the_refusal_has_the_figures_and_its_advice_works(memory):
    memory(free=COPIES - 0.5)
    with pytest.raises(flodl_py.ConfigError) as refusal:
        train()
    need, free, *parts = map(float, re.findall(r"([\d.]+) GiB", str(refusal.value)))
    assert need == pytest.approx(COPIES * WEIGHT_BYTES / 2**30, rel=0.05)
    assert free < need == pytest.approx(sum(parts), rel=0.05)
    assert train(outer="average")
    assert train(is_frozen=True)


def test_swap_counts_as_memory(memory):
    memory(free=1, swap=COPIES)
    assert train()


def test_the_ranks_of_a_host_must_all_fit(memory, monkeypatch):
    memory(free=2 * COPIES, total=2.5 * COPIES)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(flodl_py.ConfigError, match="for 3 such ranks"):
        train()


def test_ranks_that_fit_only_if_some_have_started_already_are_warned(memory, monkeypatch, capsys):
    memory(free=2 * COPIES)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert train()
    assert "3 ranks need" in capsys.readouterr().err


def test_an_inner_group_counts_as_one_rank(memory, monkeypatch):
    memory(free=2 * COPIES, total=2.5 * COPIES)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(UserObjects, "members", 4)
    assert train()
