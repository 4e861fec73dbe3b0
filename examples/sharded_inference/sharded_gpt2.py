"""GPT-2 on one rank's share of every matrix. The group's collectives join the shares."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import torch
from torch.nn import functional

from flodl_py import ConfigError, Group
from flodl_py.placement import Indices, Omit, PlacementPlan, Replicated, Shard, load

# A checkpoint with other settings would load, and then give wrong logits.
REQUIRED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Config:
    """The settings of config.json that shape the computation, with GPT-2's defaults."""

    n_embd: int = 768
    n_head: int = 12
    n_layer: int = 12
    n_positions: int = 1024
    layer_norm_epsilon: float = 1e-5
    eos_token_id: int | None = 50256

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {path}: {error}") from None
        for key, required in REQUIRED_SETTINGS.items():
            if stored.get(key, required) != required:
                raise ConfigError(f"{key} must be {required!r}, but is {stored[key]!r} in {path}.")
        return cls(**{key.name: stored.get(key.name, key.default) for key in fields(cls)})


def make_plan(config: Config, rank: int, world_size: int) -> PlacementPlan:
    """GPT-2 stores a linear layer as [inputs, outputs], and an embedding as [entries, width]."""
    if config.n_head % world_size:
        counts = [count for count in range(1, config.n_head + 1) if config.n_head % count == 0]
        raise ConfigError(
            f"{config.n_head} attention heads do not divide among {world_size} ranks. "
            f"Use one of these rank counts: {', '.join(map(str, counts))}."
        )
    rows, columns = Shard(0, rank, world_size), Shard(1, rank, world_size)
    # Queries, keys and values lie side by side, and a rank needs the same heads of each.
    own_heads = torch.arange(3 * config.n_embd).view(3, world_size, -1)[:, rank].flatten().tolist()

    plan = PlacementPlan(rank, world_size)
    for pattern, placement in {
        "*wte.weight": columns,
        "*wpe.weight": columns,
        "*.attn.c_attn.weight": Indices(1, own_heads),
        "*.attn.c_attn.bias": Indices(0, own_heads),
        "*.mlp.c_fc.weight": columns,
        "*.mlp.c_fc.bias": rows,
        "*.c_proj.weight": rows,
        "*.c_proj.bias": Replicated(),
        "*ln_*": Replicated(),
        "*.attn.bias": Omit(),  # the causal mask
        "*.attn.masked_bias": Omit(),
        "lm_head.weight": Omit(),  # a copy of wte
    }.items():
        plan.add_pattern(pattern, placement)
    return plan


class ShardedGPT2:
    """Reads one sequence, a piece at a time. Every rank must make the same calls."""

    def __init__(self, folder: Path, config: Config, group: Group, device: torch.device) -> None:
        self.config, self.group, self.device = config, group, device
        self.world_size = len(group.members)
        self.heads = config.n_head // self.world_size
        arrays = load(folder, make_plan(config, group.rank, self.world_size))
        self.weights: dict[str, torch.Tensor] = {}
        for name, array in arrays.items():
            weight = torch.from_numpy(array.astype("float32", copy=False))
            self.weights[name.removeprefix("transformer.")] = weight.to(device)
        self.length = 0
        self.cache: dict[str, torch.Tensor] = {}  # the keys and values of this rank's heads

    def read(self, tokens: list[int]) -> torch.Tensor:
        """Append `tokens` to the sequence, and return their final states, [tokens, width]."""
        start, self.length = self.length, self.length + len(tokens)
        share = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][start : self.length]
        x = torch.cat(list(self.group.all_gather(share).values()), dim=-1)
        for layer in range(self.config.n_layer):
            x = x + self._attention(self._norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn")
            x = x + self._mlp(self._norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp")
        return self._norm(x, "ln_f")

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        share = states.chunk(self.world_size, dim=-1)[self.group.rank]
        return self._sum_over_ranks(share @ self.weights["wte.weight"].T)

    def _attention(self, x: torch.Tensor, name: str) -> torch.Tensor:
        fused = self._by_columns(x, f"{name}.c_attn").unflatten(-1, (3, self.heads, -1))
        fused = fused.permute(1, 2, 0, 3)  # [3, heads, tokens, head width]
        query, new = fused[0], fused[1:]
        self.cache[name] = torch.cat([self.cache[name], new], dim=2) if name in self.cache else new
        key, value = self.cache[name]
        positions = torch.arange(self.length, device=self.device)
        visible = positions <= positions[-len(x) :, None]
        mixed = functional.scaled_dot_product_attention(query, key, value, visible)
        return self._by_rows(mixed.transpose(0, 1).flatten(1), f"{name}.c_proj")

    def _mlp(self, x: torch.Tensor, name: str) -> torch.Tensor:
        hidden = functional.gelu(self._by_columns(x, f"{name}.c_fc"), approximate="tanh")
        return self._by_rows(hidden, f"{name}.c_proj")

    def _by_columns(self, x: torch.Tensor, name: str) -> torch.Tensor:
        """From the whole input to this rank's share of the output, with no communication."""
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _by_rows(self, share: torch.Tensor, name: str) -> torch.Tensor:
        """From this rank's share of the input to the whole output."""
        total = self._sum_over_ranks(share @ self.weights[f"{name}.weight"])
        return total + self.weights[f"{name}.bias"]  # after the sum, so that it counts once

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, self.config.layer_norm_epsilon)

    def _sum_over_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        self.group.all_reduce([partial])
        return partial
