"""Train a small byte-level transformer on several ranks.

    flodl run -n 3 examples/train_lm.py [--text FILE] [--compare]

The ranks divide each batch by their speed. If one dies, the others do its part.
`python examples/train_lm.py` trains alone.
"""

import argparse
import hashlib
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import flodl_py
from flodl_py.worker import Accelerator

CONTEXT = 64
WIDTH = 96
HEADS = 4
LAYERS = 2
PEAK_LEARNING_RATE = 6e-3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, width: int = WIDTH, context: int = CONTEXT, symbols: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(symbols, width)
        self.position = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte of `windows` from those before it."""
        windows = windows.to(self.position.device, torch.long)
        logits = self.head(self.blocks(self.embed(windows[:, :-1]) + self.position))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def load_windows(path: Path | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Overlapping windows of the text's first nine tenths, and up to 128 from the last tenth."""
    try:
        # By default the language reference, which ships with Python for help().
        text = path.read_bytes() if path else "\n".join(dict.fromkeys(topics.values())).encode()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    if len(text) < (least := 10 * (CONTEXT + 1)):
        sys.exit(f"{path} has {len(text)} bytes, but training needs at least {least}.")
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    train, held_out = data.tensor_split([len(data) * 9 // 10])
    stride = max(CONTEXT, len(held_out) // 128)
    return train.unfold(0, CONTEXT + 1, CONTEXT // 2), held_out.unfold(0, CONTEXT + 1, stride)


def warm_up_and_decay(progress: float) -> float:
    return min(progress / 0.05, 0.55 + 0.45 * math.cos(math.pi * progress))


def show_progress(progress: float, text: str) -> None:
    bar = "█" * round(24 * progress)
    print(f"{bar:░<24} {progress:4.0%}  {text}", end="\r", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


class Training:
    """All that is the same on one machine and on several."""

    def __init__(self, train: torch.Tensor, batch_size: int, epochs: int) -> None:
        torch.manual_seed(0)
        self.loader = DataLoader(train, batch_size, shuffle=True)
        with Accelerator() as accelerator:
            self.model = LanguageModel().to(accelerator.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), PEAK_LEARNING_RATE)
        self.steps = epochs * len(self.loader)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: warm_up_and_decay((step + 1) / self.steps)
        )

    def step(self, windows: torch.Tensor, *, show: bool) -> torch.Tensor:
        loss = self.model(windows)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        if show and self.scheduler.last_epoch % 20 == 0:
            show_progress(self.scheduler.last_epoch / self.steps, f"loss {loss.item():.3f}")
        return loss

    @torch.no_grad()
    def loss_on(self, windows: torch.Tensor) -> str:
        return f"{self.model(windows).item():.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--epochs", type=positive, default=2)
    parser.add_argument("--batch-size", type=positive, default=16)
    parser.add_argument("--compare", action="store_true", help="then train alone, for its loss")
    args = parser.parse_args()
    train, validation = load_windows(args.text)

    ours = Training(train, args.batch_size, args.epochs)
    run = flodl_py.join(ours.model, ours.optimizer, ours.loader, ours.scheduler, policy="auto")
    first_loss = ours.loss_on(validation)
    for epoch in run.epochs(args.epochs):
        for windows in run.loader:
            run.log(loss=ours.step(windows, show=run.is_leader))
        if run.is_leader:
            print(f"\nepoch {epoch}: validation loss {ours.loss_on(validation)}")

    last_loss = ours.loss_on(validation)
    flat = torch.cat([weight.detach().flatten() for weight in ours.model.parameters()]).cpu()
    digest = hashlib.sha256(flat.numpy()).hexdigest()[:16]
    print(f"validation loss {first_loss} -> {last_loss}, weights sha256 {digest}", flush=True)

    if args.compare and run.is_leader:
        alone = Training(train, args.batch_size, args.epochs)
        for _ in range(args.epochs):
            for windows in alone.loader:
                alone.step(windows, show=True)
        print(f"\nvalidation loss {last_loss} together, and {alone.loss_on(validation)} alone")


if __name__ == "__main__":
    main()
