"""A script in which a rank can go wrong, for threads and for processes."""

import torch

import flodl_py
from tests.training.kit import fit, regression
from tests.training.ranks import parts

RATE, EPOCHS, SIZE = 0.01, 6, 320


def train(policy, fault=None, **options):
    """The `fault` is called before each of rank 1's steps, with the epoch and its batch in that."""
    model, _, loader = parts(size=SIZE)
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    run = flodl_py.join(model, optimizer, loader, policy=policy, **options)
    for epoch in run.epochs(EPOCHS):
        for index, batch in enumerate(run.loader):
            if fault and run.rank == 1:
                fault(model, optimizer, (epoch, index))
            fit(model, optimizer, batch)
    x, y, _ = regression(SIZE).tensors
    state = run._driver.local.replicated
    return {
        "loss": float((model(x) - y).square().mean().detach()),
        "samples": state.ledger.samples,
        "written": state.written,
        "rate": optimizer.param_groups[0]["lr"],
    }


def force_the_rate(model, optimizer, at):
    optimizer.param_groups[0]["lr"] = 1000 * RATE


def mistype_the_rate(model, optimizer, at):
    if not hasattr(optimizer, "is_mistyped"):
        optimizer.is_mistyped = True
        force_the_rate(model, optimizer, at)


@torch.no_grad()
def overwrite(model, optimizer, at):
    if at >= (EPOCHS - 2, 1) and at[1] and not hasattr(model, "is_overwritten"):
        model.is_overwritten = True
        for weight in model.parameters():
            weight.fill_(30.0)


def break_the_device(model, optimizer, at):
    if at >= (1, 1) and not hasattr(model, "is_broken"):
        model.is_broken = True
        for weight in model.parameters():
            weight.register_hook(lambda gradient: gradient.abs() * 1e6)
