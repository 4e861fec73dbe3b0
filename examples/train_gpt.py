"""A small GPT in the shape of nanoGPT: its own batches, accumulation, and a rate set by hand.

    python examples/train_gpt.py              # alone
    flodl run -n 2 examples/train_gpt.py      # on two ranks

The lines that end in "flodl" are all that differ from a script for one machine.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import flodl_py  # flodl

BLOCK, WIDTH, SYMBOLS = 32, 48, 128
BATCH, ACCUMULATION, RATE = 16, 2, 6e-3


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(BLOCK, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss on each window's next bytes."""
        x = self.tokens(windows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(BLOCK, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def rate_at(step: int, steps: int) -> float:
    return RATE * min((step + 1) / (0.05 * steps), 0.55 + 0.45 * math.cos(math.pi * step / steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = "\n".join(dict.fromkeys(topics.values())).encode("ascii", "replace")
    train, held_out = torch.tensor(list(text)).tensor_split([len(text) * 9 // 10])
    validation = held_out.unfold(0, BLOCK + 1, 4 * BLOCK).to(device).split(32)

    def get_batch(size: int) -> torch.Tensor:
        return train.unfold(0, BLOCK + 1, 1)[torch.randint(len(train) - BLOCK, (size,))].to(device)

    torch.manual_seed(1337)
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95))
    run = flodl_py.join(model, optimizer, policy="auto")  # flodl
    for step in run.steps(steps):  # flodl
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step, steps)
        if step % 100 == 0:
            print(f"step {step}: loss {run.evaluate(validation, model):.3f}", flush=True)  # flodl
        for _ in range(ACCUMULATION):
            loss = model(get_batch(run.share(BATCH))) / ACCUMULATION  # flodl
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    print(f"final loss {run.evaluate(validation, model):.3f}")  # flodl


if __name__ == "__main__":
    main()
