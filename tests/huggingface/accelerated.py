"""Accelerate loops for the tests' ranks."""

import os
from unittest import mock

import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.state import AcceleratorState
from torch.nn.utils import parameters_to_vector
from torch.utils.data import ChainDataset, DataLoader

import flodl_py
from flodl_py._training.accelerate_state import keep_ranks_apart
from tests.training.kit import Tally, mlp, regression
from tests.training.plans import follow

EPOCHS = 3


def accelerator_of(**options):
    keep_ranks_apart()  # flodl_py was imported before this fork became a rank
    AcceleratorState._reset_state(reset_partial_state=True)  # and a Trainer was built
    return Accelerator(**options)


def fit(policy, plan=(), steps=None, **options):
    """An epoch has 13 batches, so its last step is short."""
    follow(*plan)
    accelerator = accelerator_of(gradient_accumulation_steps=3, cpu=True, **options)
    torch.manual_seed(0)
    model, dtypes, rates, losses = mlp(), set(), [], []
    model[0].register_forward_hook(lambda _, __, output: dtypes.add(str(output.dtype)))
    start = parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * 5)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, DataLoader(regression(101), 8), scheduler
    )
    held_out = accelerator.prepare(DataLoader(regression(30, seed=1), 8))
    run = flodl_py.join(model, optimizer, loader, scheduler, policy=policy)

    def loss_of(batch):
        return (model(batch[0]) - batch[1]).square().mean()

    for _ in run.steps(steps) if steps else run.epochs(EPOCHS):
        for batch in [run.next_batch() for _ in range(3)] if steps else run.loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                    rates.append(scheduler.get_last_lr()[0])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        losses.append(run.evaluate(held_out, loss_of))
    return {
        "move": parameters_to_vector(model.parameters()).detach() - start,
        "rates": rates,
        "losses": losses,
        "position": scheduler.scheduler.last_epoch,
        "dtypes": sorted(dtypes),
        "is_main": accelerator.is_main_process,
    }


def count(size, policy, plan=()):
    follow(*plan)
    accelerator, model = accelerator_of(gradient_accumulation_steps=3), Tally(size * EPOCHS)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 1.0), DataLoader(range(size), 4, shuffle=True)
    )
    run = flodl_py.join(model, optimizer, loader, policy=policy, outer="average")
    for epoch in run.epochs(EPOCHS):
        for indices in run.loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(indices + epoch * size))
                optimizer.step()
                optimizer.zero_grad()
    return model.sums.detach()


def count_a_stream(size):
    from datasets import Dataset

    accelerator, model = accelerator_of(), Tally(size)
    stream = Dataset.from_dict({"index": range(size)}).to_iterable_dataset(num_shards=10)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 1.0), DataLoader(stream, 4)
    )
    run = flodl_py.join(model, optimizer, loader, outer="average")
    for _ in run.epochs(1):
        for batch in run.loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch["index"]))
            optimizer.step()
    return model.sums.detach()


def devices_of_batches():
    """Of a loader that was prepared for a device which this machine has in place of a GPU."""
    accelerator, model = accelerator_of(), mlp()
    loader = accelerator.prepare(DataLoader(regression(64), 8))
    loader.device = torch.device("meta")
    run = flodl_py.join(model, torch.optim.SGD(model.parameters(), 1.0), loader)
    return {x.device.type for _ in run.epochs(1) for x, _, _ in run.loader}


def device_among(gpus):
    cuda = {"is_available": lambda: True, "device_count": lambda: gpus, "set_device": mock.Mock()}
    backend = mock.patch("accelerate.state.get_torch_accelerator_backend", lambda: ("cuda", None))
    with mock.patch.multiple(torch.cuda, **cuda), backend:
        accelerator = accelerator_of()
    selected = [str(call.args[0]) for call in cuda["set_device"].call_args_list]
    return str(accelerator.device), selected, accelerator.num_processes, os.environ["LOCAL_RANK"]


def join_after_skipping():
    accelerator, model = accelerator_of(), mlp()
    loader = skip_first_batches(accelerator.prepare(DataLoader(ChainDataset([]), 8)), 2)
    flodl_py.join(model, torch.optim.SGD(model.parameters(), 1.0), loader)
