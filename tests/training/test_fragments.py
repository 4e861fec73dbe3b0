"""Windows that send one fragment of the model, or a sparse selection, between two hosts."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import flodl_py
from flodl_py._localsgd.planner import Planner
from flodl_py._localsgd.rotation import UnsentSamples
from flodl_py._localsgd.strategy import Strategy
from tests.harness.cluster import each
from tests.training.kit import Tallying, assert_identical, fit, regression


@pytest.fixture
def turns(monkeypatch):
    """Of the windows that any rank has applied."""
    seen, commit = set(), UnsentSamples.commit

    def noting(self, turn, samples):
        seen.add(turn)
        commit(self, turn, samples)

    monkeypatch.setattr(UnsentSamples, "commit", noting)
    return seen


def choose(monkeypatch, mode, wire, overlaps, fragments):
    def choice(planner, given):
        planner.candidates = tuple(given.profiles)
        share = given.batch // (1 if mode == "whole" else len(given.profiles))
        shares = dict.fromkeys(given.profiles, share)
        return Strategy(mode, shares, 2, wire, overlaps, fragments=fragments)

    monkeypatch.setattr(Planner, "_choice", choice)


def loss_of(model, dataset):
    x, y, _ = dataset.tensors
    model = copy.deepcopy(model).float().eval()
    return (model(x) - y).square().mean().item()


def train_on_two(dtype, **options):
    """Checks that each epoch ends with the same bits on both ranks, and that the loss falls."""
    dataset = regression(768)
    torch.manual_seed(0)
    layers = nn.Linear(4, 96), nn.BatchNorm1d(96), nn.Tanh(), nn.Linear(96, 64), nn.Tanh()
    first = nn.Sequential(*layers, nn.Linear(64, 1)).to(dtype)

    def train(model):
        optimizer, ends = torch.optim.AdamW(model.parameters(), 0.01), []
        run = flodl_py.join(model, optimizer, DataLoader(dataset, 32), **options)
        for _ in run.epochs(3):
            for batch in run.loader:
                fit(model, optimizer, batch)
            ends.append(copy.deepcopy(model))
        return [*ends, model]

    results = each([copy.deepcopy(first) for _ in range(2)], train)
    for models in zip(*results, strict=True):
        assert_identical(models)
    assert loss_of(results[0][-1], dataset) < 0.75 * loss_of(first, dataset)


@pytest.mark.parametrize(
    ("mode", "wire", "overlaps", "dtype"),
    [
        ("divided", "int8", True, torch.float32),
        ("divided", "sparse", True, torch.float32),
        ("whole", "int8", False, torch.bfloat16),
    ],
)
def test_fragments_train_a_model_that_both_ranks_have_after_each_epoch(
    two_hosts, monkeypatch, turns, mode, wire, overlaps, dtype
):
    choose(monkeypatch, mode, wire, overlaps, fragments=4)
    train_on_two(dtype, policy="auto")
    assert {turn.index for turn in turns if turn.is_sparse == (wire == "sparse")} >= {0, 1, 2, 3}


@pytest.mark.parametrize("policy", ["sync", "async"])
def test_so_does_the_sparse_wire(two_hosts, turns, policy):
    train_on_two(torch.float32, policy=policy, wire="sparse")
    assert any(turn.is_sparse for turn in turns)


@pytest.mark.parametrize(("mode", "overlaps"), [("whole", True), ("divided", False)])
def test_fragments_count_each_sample_once(two_hosts, monkeypatch, turns, mode, overlaps):
    choose(monkeypatch, mode, "f32", overlaps, fragments=4)
    ranks = each([Tallying(200, 2, policy="auto") for _ in range(2)], Tallying.train)
    assert_identical([rank.model for rank in ranks])
    ranks[0].assert_each_counted_once()
    assert {turn.index for turn in turns} == {None, *range(4)}


@pytest.mark.parametrize("has_statistics", [False, True])
def test_the_sparse_wire_delivers_all_of_the_change_in_the_end(two_hosts, has_statistics):
    """BatchNorm's statistics go in only some of the windows."""
    gradients = torch.randn(64, 16384, generator=torch.Generator().manual_seed(0))

    def train(_):
        layer, norm = nn.Linear(16384, 1, bias=False), nn.BatchNorm1d(2, affine=False)
        model = nn.ModuleList([layer, norm][: 1 + has_statistics])
        options = {"policy": "sync", "wire": "sparse", "outer": "average"}
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        run = flodl_py.join(model, optimizer, DataLoader(range(64), 2), **options)
        before = layer.weight.detach().clone()
        for _ in run.epochs(2):
            for indices in run.loader:
                norm(torch.randn(4, 2))
                optimizer.zero_grad()
                layer(gradients[indices]).sum().backward()
                optimizer.step()
        return (layer.weight.detach() - before).flatten()

    expected = -1e-4 * gradients.sum(0)  # twice over, in a mean of two
    assert (each(range(2), train)[0] - expected).norm() < 0.02 * expected.norm()


def test_a_rank_that_is_busy_for_a_moment_keeps_what_it_has_yet_to_send(two_hosts, monkeypatch):
    def be_busy(rank):
        if rank.run.rank == 0 and len(rank.batches) % 10 == 0:
            with rank.run.busy():
                time.sleep(0.1)

    choose(monkeypatch, "whole", "f32", True, fragments=8)
    ranks = [Tallying(400, pause_s=0.004, policy="auto") for _ in range(2)]
    each(ranks, lambda rank: rank.train(be_busy))[0].assert_each_counted_once()
