"""Train a small byte-level language model in an accelerate loop.

    flodl run -n 2 examples/train_accelerate.py

The lines that mention `run` are the only change from a script for one machine, and
`python examples/train_accelerate.py` still trains alone.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import flodl_py

CONTEXT = 8
ACCUMULATION = 2


def load_windows() -> tuple[torch.Tensor, torch.Tensor]:
    """Of the text that ships with Python for help(). Every tenth is held out."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split()).encode()
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT + 1)
    is_held_out = torch.arange(len(windows)) % 10 == 0
    return windows[~is_held_out], windows[is_held_out]


def loss_of(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--mixed-precision", choices=["no", "bf16", "fp16"], default="no")
    options = parser.parse_args()

    accelerator = Accelerator(
        gradient_accumulation_steps=ACCUMULATION, mixed_precision=options.mixed_precision
    )
    torch.manual_seed(0)
    train, held_out = load_windows()
    loader = DataLoader(train, batch_size=64, shuffle=True)
    model = nn.Sequential(
        nn.Embedding(256, 32),
        nn.Flatten(),
        nn.Linear(32 * CONTEXT, 256),
        nn.GELU(),
        nn.Linear(256, 256),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    steps = options.epochs * math.ceil(len(loader) / ACCUMULATION)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    run = flodl_py.join(model, optimizer, loader, scheduler, policy="auto")
    for _ in run.epochs(options.epochs):
        for windows in run.loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, windows))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    with torch.no_grad():
        accelerator.print(f"validation loss {loss_of(model, held_out.to(accelerator.device)):.4f}")


if __name__ == "__main__":
    main()
