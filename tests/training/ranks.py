"""Runs one script on ranks that are threads."""

import itertools
import threading

import torch
from torch.utils.data import DataLoader

from tests.harness.cluster import each
from tests.training.kit import fit, mlp, regression

_building = threading.Lock()
_seeds = itertools.count(100)


def parts(build=mlp, size=96, batch=8, lr=0.02):
    """A model with values of its own, as on a rank with another seed."""
    with _building:
        torch.manual_seed(next(_seeds))
        model = build()
    return model, torch.optim.SGD(model.parameters(), lr), DataLoader(regression(size), batch)


def on_two(script):
    return each(range(2), script)


def fit_epoch(run, model, optimizer):
    """Returns the numbers of the samples that this rank trained on."""
    seen = []
    for batch in run.loader:
        fit(model, optimizer, batch)
        seen += batch[2].tolist()
    return seen


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "[warning" in line]
