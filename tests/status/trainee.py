"""A rank that trains until it is stopped, or for the epochs in EPOCHS.

Its arguments are seconds a step, a metric's name, a path and a policy. It waits while the path
exists, and raises what a file beside it holds.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import flodl_py
from tests.training.kit import fit, mlp, regression

pause_s, name, hold, policy = float(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4]
torch.set_num_threads(1)
model = mlp()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
loader = DataLoader(regression(int(os.environ.get("SAMPLES", 4096))), 8, shuffle=True)
run = flodl_py.join(model, optimizer, loader, policy=policy)
for _ in run.epochs(int(os.environ.get("EPOCHS", 10_000))):
    for batch in run.loader:
        run.log(loss=fit(model, optimizer, batch), **{name: pause_s}, phase=name, odd=float("nan"))
        time.sleep(pause_s)
        while hold.exists():
            time.sleep(0.01)
        if (error := hold.with_suffix(".error")).exists():
            raise RuntimeError(error.read_text())
