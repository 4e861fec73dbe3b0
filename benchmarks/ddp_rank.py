"""One rank of the DDP benchmark. flodl-py and gloo take turns, and must give the same results."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import flodl_py.distributed  # noqa: F401

WIDTH, LAYERS, BATCH = 1024, 10, 16
TURNS = 3
WARM_UP = 2  # DDP rebuilds its buckets in the second step

Step = Callable[[], list[torch.Tensor]]


def ddp_step(group: dist.ProcessGroup) -> Step:
    """Forward, backward and SGD. The batch is small, so that the gradients' travel shows."""
    torch.manual_seed(0)
    layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    inputs, targets = torch.randn(2, BATCH, WIDTH)

    def step() -> list[torch.Tensor]:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        return list(model.parameters())

    return step


def all_to_all(nbytes: int, group: dist.ProcessGroup) -> Step:
    torch.manual_seed(dist.get_rank())
    rows = torch.randn(dist.get_world_size(), nbytes // 4 // dist.get_world_size())
    output = torch.empty_like(rows)

    def step() -> list[torch.Tensor]:
        dist.all_to_all_single(output, rows, group=group)
        return list(output)

    return step


def exchange(nbytes: int) -> Step:
    """gloo knows the sizes and reuses its output. `exchange` agrees on them, and allocates."""
    group, size = dist.group.WORLD._links.lane.group, dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    rows = torch.randn(size, nbytes // 4 // size)

    def step() -> list[torch.Tensor]:
        arrived = group.exchange(dict(enumerate(rows)))
        return [arrived[rank] for rank in range(size)]

    return step


def messages(count: int, nbytes: int, group: dist.ProcessGroup) -> Step:
    """Each even rank sends to the next one, and a second message comes back."""
    rank = dist.get_rank()
    torch.manual_seed(rank)
    tensors = list(torch.randn(count, nbytes // 4))

    def step() -> list[torch.Tensor]:
        for number, tensor in enumerate(tensors):
            (dist.recv if (rank + number) % 2 else dist.send)(tensor, rank ^ 1, group)
        return tensors

    return step


def step_of(kind: str, nbytes: int, group: dist.ProcessGroup) -> Step:
    if kind == "ddp":
        return ddp_step(group)
    if kind in ("message", "reply"):
        return messages(1 + (kind == "reply"), nbytes, group)
    is_ours = group is dist.group.WORLD
    return exchange(nbytes) if kind == "exchange" and is_ours else all_to_all(nbytes, group)


def race(steps: dict[str, Step], rounds: int) -> tuple[dict[str, list[float]], int]:
    """Each engine's seconds for every round, and the number of elements in the result."""
    seconds: dict[str, list[float]] = {engine: [] for engine in steps}
    results = {}
    for _ in range(TURNS):
        for engine, step in steps.items():
            for number in range(WARM_UP + rounds // TURNS):
                dist.barrier()
                started = time.perf_counter()
                results[engine] = step()
                if number >= WARM_UP:
                    seconds[engine].append(time.perf_counter() - started)
    torch.testing.assert_close(results["flodl"], results["gloo"], atol=1e-5, rtol=0)
    return seconds, sum(tensor.numel() for tensor in results["flodl"])


def main() -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("flodl", os.environ["GLOO_STORE"], rank=rank, world_size=size)
    gloo = dist.new_group(backend="gloo")
    report: dict[str, Any] = {"event": "timed", "flodl": [], "gloo": []}
    groups = {"flodl": dist.group.WORLD, "gloo": gloo}
    for kind, rounds, nbytes in json.loads(sys.argv[1]):
        steps = {engine: step_of(kind, nbytes, group) for engine, group in groups.items()}
        seconds, elements = race(steps, rounds)
        if kind == "ddp":
            report["parameters"] = elements
        for engine, timed in seconds.items():
            report[engine].append(timed)
    dist.barrier()
    print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
