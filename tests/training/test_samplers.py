"""Ranks, and a checkpoint, must agree on all that decides an epoch's order."""

import msgspec
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

import flodl_py
from flodl_py._localsgd.spec import RunSpec, check_spec
from flodl_py._training.order import order_of
from tests.harness.cluster import errors_of
from tests.training.kit import fit, mlp, regression


def weighted(weights=(1, 2, 3, 4), replacement=True):
    return WeightedRandomSampler(weights, 4, replacement)


@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        (weighted((4, 3, 2, 1)), [weighted(), weighted((10, 20, 30, 40))], "digest"),
        (weighted(replacement=False), [weighted()] * 2, "order with replacement"),
        (RandomSampler(range(9), False, 4), [RandomSampler(range(8), False, 4)] * 2, "out of 9"),
        (RandomSampler(range(4), True, 4), [RandomSampler(range(8), True, 4)] * 2, "out of 8"),
    ],
)
def test_a_rank_whose_sampler_draws_otherwise_is_refused(world, odd, usual, words):
    def train(sampler):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        run = flodl_py.join(model, optimizer, DataLoader(regression(9), sampler=sampler))
        for _ in run.epochs(1):
            for batch in run.loader:
                fit(model, optimizer, batch)

    world(3)
    refused, *others = errors_of([odd, *usual], train)
    assert isinstance(refused, flodl_py.ConfigError)
    assert words in str(refused)
    assert others == [None, None]


@pytest.mark.parametrize(
    ("kind", "sampler"), [("weighted", weighted()), ("resampled", RandomSampler(range(8), True, 4))]
)
def test_a_checkpoint_without_weights_or_population_is_compared_in_what_it_has(kind, sampler):
    def check(size):
        ours = RunSpec("run", {}, order_of(sampler).sampling, "SGD", "none", {})
        stored = msgspec.to_builtins(ours) | {"sampling": {"kind": kind, "size": size, "digest": 0}}
        check_spec(ours, msgspec.convert(stored, RunSpec), "the checkpoint", "")

    check(4)
    with pytest.raises(flodl_py.ConfigError, match="the checkpoint has 5 samples"):
        check(5)
