"""A script with a model of GPT-2's shapes and AdamW, whose steps are paced by sleeping.

A device would do a step's work, so here each step moves only an eighth of the tensors. The
gradients and the optimizer's state are whole, and all of them stay in memory.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from statistics import median
from typing import Any

import torch
from torch.utils.data import DataLoader

import flodl_py
from benchmarks.speedup.script import FIXED
from flodl_py._localsgd.saving import Saver

BATCH, _TURNS = 32, 8
_PAUSE_S = 5  # after which a virtual machine may have given the last save's pages to its host
# Layers, width and vocabulary, by millions of parameters.
SIZES = {
    4: (4, 192, 10_400),
    10: (6, 256, 19_500),
    12: (6, 256, 27_300),
    50: (8, 512, 47_400),
    124: (12, 768, 50_257),
    250: (16, 1024, 46_300),
}


def shapes(layers: int, width: int, vocabulary: int) -> Iterable[tuple[int, ...]]:
    yield from [(vocabulary, width), (1024, width)]
    for _ in range(layers):
        yield from [(width,)] * 4
        for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1)):
            yield from [(inputs * width, outputs * width), (outputs * width,)]
    yield from [(width,)] * 2


def say(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, "at": time.monotonic()} | fields), flush=True)


class Script:
    def __init__(self, millions: int, step_s: float) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.ParameterList(torch.rand(each) for each in shapes(*SIZES[millions]))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        torch.manual_seed(os.getpid())
        self._gradients = [torch.empty_like(weight).uniform_(-1, 2) for weight in self.model]
        self._step_s = step_s
        self._steps = 0

    def step(self, samples: int) -> float:
        """Returns the seconds that it stands for."""
        seconds = self._step_s * (FIXED + (1 - FIXED) * samples / BATCH)
        ends_at = time.monotonic() + seconds
        for index, (weight, gradient) in enumerate(zip(self.model, self._gradients, strict=True)):
            is_due = not self._steps or (index + self._steps) % _TURNS == 0
            weight.grad = gradient if is_due else None
        self.optimizer.step()
        self._steps += 1
        time.sleep(max(ends_at - time.monotonic(), 0))
        return seconds


def torch_save_s(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, pause_s: float = 0
) -> float:
    seconds = []
    for _ in range(3):
        time.sleep(pause_s)
        with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:
            began = time.monotonic()
            torch.save([model.state_dict(), optimizer.state_dict()], file.name)
            seconds.append(time.monotonic() - began)
    return median(seconds)


def time_checkpoints() -> None:
    make = Saver._make

    async def timed(saver: Saver) -> Any:
        began = time.monotonic()
        checkpoint = await make(saver)
        say("saved", seconds=time.monotonic() - began)
        return checkpoint

    Saver._make = timed  # type: ignore[method-assign, assignment]


def alone(millions: int) -> None:
    script = Script(millions, 0)
    for _ in range(2):
        script.step(BATCH)
    values = sum(weight.numel() for weight in script.model)
    in_a_row, apart = (torch_save_s(script.model, script.optimizer, s) for s in (0, _PAUSE_S))
    say("timed", torch_save_s=in_a_row, spaced_save_s=apart, values=values)


def together(millions: int, step_s: float, steps: int, policy: str = "auto") -> None:
    script, loader = Script(millions, step_s), DataLoader(range(steps * BATCH), BATCH)
    run = flodl_py.join(script.model, script.optimizer, loader, policy=policy)  # type: ignore[arg-type]
    say("joined")
    for _ in run.epochs(1):
        for batch in run.loader:
            say("step", seconds=script.step(len(batch)), samples=len(batch))
    say("timed", sum=sum(float(weight.detach().sum()) for weight in script.model))


def syncing(tensors: int, values: int, steps: int) -> None:
    """The CPU time of what `run.loader` does between two steps, each of which is a window."""
    layers = [torch.nn.Module() for _ in range(max(tensors // 2, 1))]
    for index in range(tensors):
        weight = torch.nn.Parameter(torch.zeros(values // tensors))
        layers[index // 2].register_parameter(f"weight{index % 2}", weight)
    model, seconds = torch.nn.ModuleList(layers), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    run = flodl_py.join(model, optimizer, DataLoader(range(2 * steps)), policy="sync")
    for weight in model.parameters():  # only now, since `join` drops gradients
        weight.grad = torch.rand_like(weight)
    for _ in run.epochs(1):
        stepped_at = None
        for _ in run.loader:
            if stepped_at:
                seconds.append(time.process_time() - stepped_at)
            optimizer.step()
            stepped_at = time.process_time()
    say("timed", seconds=seconds, torch_save_s=torch_save_s(model, optimizer))


if __name__ == "__main__":
    options: dict[str, Any] = json.loads(sys.argv[1])
    time_checkpoints()
    {"alone": alone, "together": together, "syncing": syncing}[options.pop("kind")](**options)
    sys.stdin.read()  # so that its peak of memory can be read
