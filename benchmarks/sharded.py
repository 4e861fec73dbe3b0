"""`python -m benchmarks.sharded [124] [250]`: what joining adds to an FSDP2 member's memory.

The steps have no forward, whose gathered layers would hide a part of what is measured.
"""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import flodl_py
from benchmarks.large.rank import SIZES, shapes
from benchmarks.memory import status_mib
from benchmarks.report import Table
from benchmarks.stage import LONGEST_S, MIB, staged
from tests.harness.processes import Process
from tests.training.kit import say

_MEMBER = [sys.executable, "-m", "benchmarks.sharded", "--member"]
_Row = tuple[str, list[dict[str, Any]], Process]  # what a group did, its peaks, and its relay


def _sharded_model(millions: int) -> torch.nn.Module:
    model = torch.nn.Module()
    for index, shape in enumerate(shapes(*SIZES[millions])):
        model.register_parameter(str(index), torch.nn.Parameter(torch.empty(shape, device="meta")))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    return model.to_empty(device="cpu")


def _member(millions: int, members: list[int]) -> None:
    """Forks the rest of its group, which trains until SIGTERM."""
    group = int(os.environ["RANK"])
    member = next((index for index in range(1, members[group]) if not os.fork()), 0)
    store = f"{os.environ['GLOO_STORE']}{group}"
    dist.init_process_group("gloo", init_method=store, rank=member, world_size=members[group])
    model = _sharded_model(millions)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    gradients = list(map(torch.empty_like, model.parameters()))
    for tensor in (*model.parameters(), *gradients):
        tensor.detach().to_local().uniform_(-1, 2)

    def step() -> None:
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = gradient
        optimizer.step()

    step()
    alone_mib, loader = status_mib(os.getpid(), "VmHWM"), DataLoader(range(1 << 20))
    options = {"wire": "int8", "outer": "nesterov", "inner_group": dist.group.WORLD}
    run = flodl_py.join(model, optimizer, loader, policy="sync", **options)
    try:
        for _ in run.epochs(1):
            for _ in run.loader:
                step()
                say("step", member=member)
    finally:
        added_mib = status_mib(os.getpid(), "VmHWM") - alone_mib
        say("peak", member=member, alone_mib=alone_mib, added_mib=added_mib)


def _train(group: Process) -> None:
    """Through a window. The one in which it leaves is a second."""
    group.wait_for("step", 2, LONGEST_S, member=0)


def _peaks(group: Process, members: int) -> list[dict[str, Any]]:
    group.signal(signal.SIGTERM)
    assert group.wait(LONGEST_S) == 0, "\n".join(group.lines[-40:])
    return [group.wait_for("peak", member=index) for index in range(members)]


def _together(millions: int, flags: list[object]) -> Iterable[_Row]:
    options = {"millions": millions, "members": [4, 2]}
    with staged([1, 0], options, program=_MEMBER, flags=flags) as stage:
        _train(stage.ranks[0])
        _train(late := stage.start_rank(1))
        late_peaks, first_peaks = _peaks(late, 2), _peaks(stage.ranks[0], 4)
        yield "4, which serve a newcomer and save", first_peaks, stage.relays[0]
        yield "2, which join late", late_peaks, stage.relays[1]


def _alone(millions: int, flags: list[object], members: int, *, resumes: bool) -> Iterable[_Row]:
    options = {"millions": millions, "members": [members]}
    with staged([1], options, program=_MEMBER, flags=flags) as stage:
        _train(group := stage.ranks[0])
        assert bool(group.events("resumed from a checkpoint")) == resumes
        what = f"{members}, which {'resume and ' * resumes}save"
        yield what, _peaks(group, members), stage.relays[0]


_CASES = {
    124: (_together, partial(_alone, members=3, resumes=True)),
    250: (partial(_alone, members=4, resumes=False),),
}


def main(sizes: Iterable[int]) -> bool:
    columns = ("A member alone", "Added to the first", "To another", "The relay")
    table = Table("Model", "Its weights", "Shards", *columns)
    for millions in sizes:
        weights_mib = 4 * sum(torch.Size(x).numel() for x in shapes(*SIZES[millions])) / MIB
        with tempfile.TemporaryDirectory(dir="/var/tmp") as state:
            flags = ["--state", state, "--checkpoint-every", LONGEST_S]
            rows = (row for case in _CASES[millions] for row in case(millions, flags))
            for what, (first, *others), relay in rows:
                added_mib = first["added_mib"], max(each["added_mib"] for each in others)
                figures = first["alone_mib"], *added_mib, status_mib(relay.pid, "VmHWM")
                table.row(
                    f"{millions}M",
                    f"{weights_mib:.0f} MiB",
                    what,
                    *(f"{mib:.0f} MiB" for mib in figures),
                    met=max(added_mib) < weights_mib,
                )
    return table.missed


if __name__ == "__main__":
    if sys.argv[1:2] == ["--member"]:
        _member(**json.loads(sys.argv[2]))
    else:
        sys.exit(main(list(map(int, sys.argv[1:])) or _CASES))
