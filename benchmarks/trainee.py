"""One rank of the training benchmark. Sleeping pads each step to the time of a slower machine.

No engine is charged for validation: the weights are copied now and then, and judged afterwards.
"""

import copy
import json
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

import flodl_py
from benchmarks.workloads import WORKLOADS, text, train_step, validation_loss

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS_A_COPY = 20


class Trial:
    def __init__(
        self,
        model: str,
        engine: str,
        seed: int,
        speeds: list[float],
        batches: int,
        wire: Any = None,
    ) -> None:
        self.load, self.wire = WORKLOADS[model], wire
        self.model, self.optimizer = self.load.start(seed, self.load.rates[engine])
        self.step_s = self.load.step_s / speeds[RANK]
        self.share = speeds[RANK] / sum(speeds)
        train = text()[0]
        order = torch.cat([torch.randperm(len(train)) for _ in range(4)])
        self.data = train[order[: batches * self.load.batch]]
        self.copies: list[tuple[float, torch.nn.Module]] = []
        self.steps = 0
        self.began = self.ends_at = 0.0

    def start_clock(self) -> None:
        dist.barrier()
        self.began = time.monotonic()
        self.keep_copy()

    def keep_copy(self) -> None:
        if RANK == 0:
            self.copies.append((time.monotonic() - self.began, copy.deepcopy(self.model)))

    def step(self, model: torch.nn.Module, batch: torch.Tensor, progress: float = 1.0) -> None:
        self.steps += 1
        train_step(model, self.optimizer, batch, self.steps * progress)
        self.wait_out_the_step()

    def begin_step(self) -> None:
        self.ends_at = time.monotonic() + self.step_s

    def wait_out_the_step(self) -> None:
        time.sleep(max(self.ends_at - time.monotonic(), 0))

    def lockstep(self, model: torch.nn.Module, data: torch.Tensor) -> None:
        for batch in DataLoader(data, self.load.batch):
            self.begin_step()
            if self.steps and self.steps % STEPS_A_COPY == 0:
                self.keep_copy()
            self.step(model, batch)

    def alone(self, *, everyone: bool = False) -> None:
        self.start_clock()
        if RANK == 0 or everyone:
            self.lockstep(self.model, self.data)

    def ddp(self) -> None:
        def reduce_when_due(
            state: Any, bucket: dist.GradBucket
        ) -> torch.futures.Future[torch.Tensor]:
            if bucket.is_last():  # earlier buckets overlap with the padding
                self.wait_out_the_step()
            return allreduce_hook(state, bucket)

        wrapped = torch.nn.parallel.DistributedDataParallel(self.model)
        wrapped.register_comm_hook(None, reduce_when_due)
        self.start_clock()
        self.lockstep(wrapped, self.data[: len(self.data) // RANKS * RANKS][RANK::RANKS])

    def flodl(self) -> None:
        loader = DataLoader(self.data, self.load.batch)
        run = flodl_py.join(self.model, self.optimizer, loader, wire=self.wire)
        self.start_clock()
        windows = 0
        for _, batch in ((epoch, batch) for epoch in run.epochs(1) for batch in run.loader):
            self.begin_step()
            if windows < (windows := run._driver.local.replicated.windows):
                self.keep_copy()  # of weights that all ranks hold
            self.step(self.model, batch, 1 / self.share)

    def report(self) -> dict[str, Any]:
        seconds = time.monotonic() - self.began
        self.keep_copy()
        dist.barrier()
        curve = [(at, validation_loss(model)) for at, model in self.copies]
        return {"event": "trial", "seconds": seconds, "steps": self.steps, "curve": curve}


def main() -> None:
    dist.init_process_group("gloo", os.environ["GLOO_STORE"], rank=RANK, world_size=RANKS)
    for options in json.loads(sys.argv[1]):
        everyone = options.pop("everyone", False)
        trial = Trial(**options)
        if options["engine"] == "alone":
            trial.alone(everyone=everyone)
        else:
            {"DDP": trial.ddp, "flodl": trial.flodl}[options["engine"]]()
        print(json.dumps(trial.report()), flush=True)


if __name__ == "__main__":
    main()
