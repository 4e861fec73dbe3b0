"""A small training. In epoch 2, a rank dies if CRASH_ONCE names it, and waits for the file GATE."""

import json
import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import flodl_py


def say(event, **fields):
    os.write(1, json.dumps({"event": event, **fields}).encode() + b"\n")


x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8, shuffle=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
epochs = []

run = flodl_py.join(model, optimizer, loader, policy="sync")
for epoch in run.epochs(5):
    epochs.append(epoch)
    if epoch == 2 and not restarts and os.environ.get("CRASH_ONCE") == str(run.rank):
        os._exit(1)
    if epoch == 2 and "GATE" in os.environ:
        say("at the gate")
        while not Path(os.environ["GATE"]).exists():
            time.sleep(0.01)
    for inputs, targets in run.loader:
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        if epoch >= 2 and not restarts and "CRASH_ONCE" in os.environ:
            time.sleep(0.2)  # or it would finish before torchrun has seen the crash
say("trained", rank=run.rank, epochs=epochs, weights=model.weight[0].tolist())
