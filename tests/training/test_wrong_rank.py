"""A wrong rank is kept out of a real training, across a wire that carries its rounding errors."""

import re

import pytest
import torch

import flodl_py
from benchmarks.speedup.trials import rejections_in
from benchmarks.speedup.virtual import VirtualCluster
from flodl_py._localsgd.verdicts import REJECTED
from tests.harness.remote import everywhere
from tests.status.kit import STATUS, get, url_of
from tests.training import wrong_rank
from tests.training.ranks import on_two, warnings_in
from tests.training.test_faults import prepared
from tests.training.wrong_rank import EPOCHS, RATE, SIZE, train

GOOD_LOSS = 0.45  # an untrained model's is 0.5 or more, and a spoiled one's over 1


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_a_rate_far_too_high_is_named_and_its_rank_rests(cluster):
    hosts = cluster([2, 1], flags=STATUS)
    ranks = prepared(hosts, [0, 0, 1])
    everywhere(ranks, "from tests.training.wrong_rank import *")
    for result in everywhere(ranks, "train('sync', force_the_rate, wire='int8')"):
        assert result["loss"] < GOOD_LOSS
        assert result["samples"] == EPOCHS * SIZE
    told = ranks[0].events(REJECTED)
    assert {each["wrong_rank"] for each in told} == {1}
    assert "rests for 16 windows" in told[1]["then"]
    status = get(url_of(hosts.controller) + "status.json")
    assert re.search("A window of rank 1 was rejected: it moved .* as far as the others", status)
    assert not re.search("window of rank [02]", status)


@pytest.mark.parametrize(
    ("policy", "fault", "why"),
    [
        ("cadence", "mistype_the_rate", "as far as the others"),
        ("exact", "overwrite", "its last step was"),
        ("exact", "break_the_device", "its gradient was"),
        ("sync", "overwrite", "as far as the others"),
        slow("exact", "mistype_the_rate", "as far as the others"),
        slow("async", "mistype_the_rate", "as far as the others"),
        slow("auto", "mistype_the_rate", "as far as the others"),
        slow("sync", "break_the_device", "its gradient was"),
    ],
)
def test_one_of_two_is_told_from_the_other(two_hosts, capsys, policy, fault, why):
    results = on_two(lambda _: train(policy, getattr(wrong_rank, fault), wire="int8"))
    assert results[0] == results[1]
    assert results[0]["loss"] < GOOD_LOSS
    assert (results[0]["samples"], results[0]["rate"]) == (EPOCHS * SIZE, RATE)
    assert not results[0]["written"]
    told = [line for line in warnings_in(capsys) if REJECTED in line]
    assert why in told[0]
    assert all("wrong_rank=1" in line for line in told)


def test_it_can_be_switched_off(world, capsys, monkeypatch):
    world(2)
    monkeypatch.setenv("FLODL_GUARD", "off")
    results = on_two(lambda _: train("cadence", wrong_rank.force_the_rate))
    assert results[0]["loss"] > GOOD_LOSS
    assert REJECTED not in capsys.readouterr().err


def test_a_tiny_model_whose_weights_are_only_noise_has_no_wrong_rank():
    def train():
        model = torch.nn.Linear(4, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        for _ in flodl_py.join(model, optimizer).steps(4000):
            optimizer.zero_grad()
            (model(torch.randn(8, 4)) - torch.randn(8, 1)).square().mean().backward()
            optimizer.step()
            virtual.spend(1)

    torch.manual_seed(0)
    (virtual := VirtualCluster(2, 0.1, 4)).run([train] * 2)
    assert rejections_in(virtual) == []
