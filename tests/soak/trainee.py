"""A training rank of the soak. Its arguments are a kind of planning, a seed and a gate's path."""

import contextlib
import os
import signal
import sys
import time
import zlib
from pathlib import Path

import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader

import flodl_py
from tests.simulation.training.planning import choosing_at_random
from tests.training.kit import Tally, counted_once, say

SIZE, BATCH, EPOCHS = 590, 16, 16  # with a short last batch
LAST_EPOCHS = 4  # which are slow, so that no training ends inside a burst of faults
_SAMPLE_S = (0.006, 0.006, 0.012, 0.012, 0.1)  # by rank; "auto" has reason to rest the last


def train(policy, gate):
    model, loader = Tally(SIZE * EPOCHS), DataLoader(range(SIZE), BATCH, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = OneCycleLR(optimizer, 1.0, EPOCHS * len(loader), cycle_momentum=False)
    errands, windows, sample_s = [], None, _SAMPLE_S[int(os.environ["RANK"])]
    signal.signal(signal.SIGUSR1, lambda *_: errands.append(2.0))
    run = flodl_py.join(model, optimizer, loader, scheduler, policy=policy)
    local = run._driver.local
    say("joined")
    for epoch in run.epochs(EPOCHS):
        for indices in run.loader:
            optimizer.zero_grad()
            (model(indices + epoch * SIZE) / len(indices)).backward()
            optimizer.step()
            scheduler.step()
            if not gate.exists():  # a slower machine
                time.sleep(sample_s * len(indices) * (5 if epoch >= EPOCHS - LAST_EPOCHS else 1))
            if errands:
                with run.busy():
                    time.sleep(errands.pop())
            if windows != (windows := local.replicated.windows):
                ranks, strategy = len(local.replicated.ledger.workers), local.strategy
                mode = strategy.mode + ", with ranks at rest" * (len(strategy.shares) < ranks)
                say("window", at=time.monotonic(), epoch=epoch, ranks=ranks, mode=mode)
    once, more_often = counted_once(model.sums.detach())
    say(
        "finished",
        digest=zlib.crc32(model.sums.detach().numpy()),
        miscounted=SIZE * EPOCHS - len(once),
        twice=more_often,
        steps_left=scheduler.total_steps - scheduler.last_epoch,
    )


if __name__ == "__main__":
    kind, seed, gate = sys.argv[1:]
    torch.set_num_threads(1)
    with choosing_at_random(int(seed)) if kind == "random" else contextlib.nullcontext():
        train("exact" if kind == "exact" else "auto", Path(gate))
