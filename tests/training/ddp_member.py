"""One process of a DDP pair, for the tests of `inner_group`. Its argument is a JSON object."""

import itertools
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import flodl_py
from tests.training.kit import Gate, Tally, say

SIZE, EPOCHS = 803, 2  # so that an epoch ends in three samples, which a pair cannot split


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(40 + 8 * dist.get_rank()))


def tally(pair, folder, gate=None, sharded=False, draws=10_000.0, **options):
    model = Tally(SIZE * EPOCHS)
    model._draws = itertools.count(draws + 500 * (dist.get_rank() // 2))  # the same in a pair
    wrapped = DistributedDataParallel(model, process_group=pair)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    sampler = DistributedSampler(range(SIZE)) if sharded else None
    loader = DataLoader(range(SIZE), 2, shuffle=not sharded, sampler=sampler)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.5, EPOCHS * len(loader))
    run = flodl_py.join(
        wrapped, optimizer, loader, scheduler, outer="average", inner_group=pair, **options
    )
    say("joined", rank=run.rank)
    steps = []
    for epoch in run.epochs(EPOCHS):
        for indices in run.loader:
            optimizer.zero_grad()
            wrapped(indices + epoch * SIZE).backward()
            optimizer.step()
            steps.append((indices.tolist(), scheduler.get_last_lr()[0]))
            scheduler.step()
            if len(steps) == 12:
                say("under way")
            if gate:
                Gate(gate)()
            else:
                time.sleep(0.004 * (dist.get_rank() // 2))  # a slower pair
    found = {"sums": model.sums.tolist(), "steps": steps, "rank": run.rank}
    found |= {"is_leader": run.is_leader, "rate": scheduler.get_last_lr()[0]}
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(found))


def linear(pair, loader, extra=None):
    model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=pair)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return (
        model,
        optimizer,
        flodl_py.join(model, optimizer, loader, extra_state=extra, inner_group=pair),
    )


def step(model, optimizer, indices):
    optimizer.zero_grad()
    (model(indices.float()[:, None] / 100) - 1).square().mean().backward()
    optimizer.step()


def until_stopped(pair):
    extra = {"steps": 0}
    model, optimizer, run = linear(pair, DataLoader(range(10**5), 2), extra)
    moments = [state["exp_avg"].item() for state in optimizer.state.values()]
    say("joined", moments=moments, steps=extra["steps"], weight=model.module.weight.item())
    second = torch.optim.RMSprop([model.module.bias], lr=0.001)
    for _ in run.epochs(1000):
        for indices in run.loader:
            step(model, optimizer, indices)
            second.step()
            extra["steps"] += 1
            if extra["steps"] % 30 == 0:
                stepped = int(second.state[model.module.bias]["step"])
                say("under way", behind=extra["steps"] - stepped)


def freeze(pair):
    model, optimizer, run = linear(
        dist.new_group(timeout=timedelta(seconds=5)), DataLoader(range(99))
    )
    for _ in run.epochs(1):
        for indices in run.loader:
            step(model, optimizer, indices)
            if dist.get_rank():
                os.kill(os.getpid(), signal.SIGSTOP)


def odd_cases(pair):
    def refusal(call):
        try:
            call()
        except flodl_py.ConfigError as error:
            return str(error)

    dist.new_group([0])  # so the members are in different numbers of groups
    model, optimizer, run = linear(pair, DataLoader(Stream(), 4))
    counts = []
    for _ in run.epochs(2):
        counts.append(len([step(model, optimizer, indices) for indices in run.loader]))
    say("streamed", counts=counts, weight=model.module.weight.item())
    loader = DataLoader(range(8), 2)
    say("unnamed", why=refusal(lambda: flodl_py.join(model, optimizer, loader)))
    say("unequal", why=refusal(lambda: linear(pair, DataLoader(range(8), 1 + dist.get_rank()))))
    os.environ["FLODL_RUN"] = "../bad"  # which only the primary reads
    say("shared", why=refusal(lambda: linear(pair, loader)))


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", options.pop("store", None), **options.pop("place", {}))
    globals()[options.pop("case")](dist.new_subgroups(2)[0], **options)
    dist.destroy_process_group()
