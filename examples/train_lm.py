"""Train a small byte-level transformer on several ranks.

    flodl run -n 3 examples/train_lm.py [--text FILE]

Each rank trains on its own random batches, and every few steps all of them average their weights.
If a rank dies, the others go on. `python examples/train_lm.py` trains alone.
"""

import argparse
import hashlib
import math
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import flodl_py
from flodl_py.worker import Accelerator

CONTEXT = 64
WIDTH = 96
HEADS = 4
LAYERS = 2
PEAK_LEARNING_RATE = 6e-3


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte of `windows` from those before it."""
        windows = windows.to(self.position.device, torch.long)
        logits = self.head(self.blocks(self.embed(windows[:, :-1]) + self.position))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def load_windows(path: Path | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Every window of the first nine tenths of the text, and up to 128 from the last tenth."""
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
    return train.unfold(0, CONTEXT + 1, 1), held_out.unfold(0, CONTEXT + 1, stride)


def learning_rate(progress: float) -> float:
    return PEAK_LEARNING_RATE * min(progress / 0.05, 0.55 + 0.45 * math.cos(math.pi * progress))


def show_progress(progress: float, text: str) -> None:
    bar = "█" * round(24 * progress)
    print(f"{bar:░<24} {progress:4.0%}  {text}", end="\r", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=positive, default=800, help="for each rank")
    parser.add_argument("--batch-size", type=positive, default=16)
    parser.add_argument("--sync-every", type=positive, default=20, metavar="STEPS")
    parser.add_argument("--wire", choices=["f32", "bf16"], default="f32")
    args = parser.parse_args()

    train, validation = load_windows(args.text)
    with Accelerator() as accelerator:
        model = LanguageModel().to(accelerator.device)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights)
    validate = torch.no_grad()(lambda: model(validation).item())

    with flodl_py.connect() as group:
        group.broadcast(weights, root=group.members[0])
        torch.manual_seed(group.rank)
        started, first_loss, samples = time.monotonic(), validate(), 0
        for step in range(1, args.steps + 1):
            optimizer.param_groups[0]["lr"] = learning_rate(step / args.steps)
            loss = model(train[torch.randint(len(train), (args.batch_size,))])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            samples += args.batch_size
            if step % args.sync_every == 0 or step == args.steps:
                done = group.average(weights, weight=samples, wire=args.wire)
                samples = 0
                if group.rank == group.members[0]:
                    status = f"validation loss {validate():.3f}  ranks {len(done.ranks)}"
                    show_progress(
                        step / args.steps, f"{status}  {time.monotonic() - started:.0f} s"
                    )

        flat = torch.cat([weight.detach().flatten() for weight in weights]).cpu()
        digest = hashlib.sha256(flat.numpy()).digest()
        digests = group.all_gather(torch.tensor(list(digest)))
        if any(bytes(theirs.tolist()) != digest for theirs in digests.values()):
            sys.exit("The ranks ended with different weights.")
        if group.rank == min(digests):
            print(f"\nvalidation loss {first_loss:.3f} -> {validate():.3f}")
            print(f"weights are bit-identical on ranks {list(digests)}: sha256 {digest.hex()[:16]}")


if __name__ == "__main__":
    main()
