"""Generate text with a GPT-2 whose matrices are split over the ranks.

    flodl run -n 2 examples/sharded_inference/generate.py "The capital of France is" [--check]

No rank holds any matrix whole. README.md in this folder says how they are split.
"""

import argparse
import sys
from pathlib import Path

import torch
from sharded_gpt2 import Config, ShardedGPT2

import flodl_py
from flodl_py import ConfigError
from flodl_py.worker import Accelerator

try:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars
    from tokenizers import Tokenizer
except ModuleNotFoundError as error:
    sys.exit(f"This example needs {error.name}. In the repository, run: pip install '.[examples]'")

TOLERANCE = 1e-3


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    disable_progress_bars()
    wanted = ["config.json", "tokenizer.json", "model*.safetensors*"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{name!r} is not a folder, and cannot be downloaded: {error}") from None


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing more specific
        raise ConfigError(f"Cannot read {path}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def check_length(prompt_tokens: int, new_tokens: int, limit: int) -> None:
    if prompt_tokens == 0:
        raise ConfigError("The prompt is empty. Give some text to continue.")
    if prompt_tokens + new_tokens > limit:
        raise ConfigError(
            f"The prompt's {prompt_tokens} tokens and {new_tokens} new ones exceed the model's "
            f"{limit} positions. Shorten the prompt, or lower --tokens."
        )


def describe_share(model: ShardedGPT2) -> str:
    first_head = model.group.rank * model.heads
    mebibytes = sum(weight.nbytes for weight in model.weights.values()) / 2**20
    embedding, mlp = model.weights["wte.weight"], model.weights["h.0.mlp.c_fc.weight"]
    return (
        f"rank {model.group.rank} holds {mebibytes:.0f} MiB on {model.device}: "
        f"heads {first_head}-{first_head + model.heads - 1} of {model.config.n_head}, "
        f"embedding {list(embedding.shape)}, MLP {list(mlp.shape)}"
    )


def generate(model: ShardedGPT2, prompt: list[int], count: int) -> tuple[list[int], torch.Tensor]:
    """The prompt and its greedy continuation, and the final state of each of those tokens."""
    tokens, states = list(prompt), [model.read(prompt)]
    for _ in range(count):
        # A sum is the same on every rank, bit for bit, so all of them choose the same token.
        token = int(model.logits(states[-1][-1]).argmax())
        if token == model.config.eos_token_id:
            break
        tokens.append(token)
        states.append(model.read([token]))
    return tokens, torch.cat(states)


def compare_with_whole_model(folder: Path, tokens: list[int], logits: torch.Tensor) -> None:
    import transformers  # slow to import, and needed only here

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whole = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = whole(torch.tensor([tokens])).logits[0]
    difference = (logits.cpu() - expected).abs().max().item()
    print(f"largest logit difference from the whole model: {difference:.2e}")
    if not difference <= TOLERANCE:  # NaN fails too
        sys.exit(f"The logits differ by more than {TOLERANCE}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=20, help="the most to generate (default: 20)")
    parser.add_argument("--check", action="store_true", help="compare with the whole model")
    args = parser.parse_args()
    if args.tokens < 0:
        parser.error("--tokens must not be negative")

    folder = find_model(args.model)
    config, tokenizer = Config.read(folder), read_tokenizer(folder / "tokenizer.json")
    prompt = tokenizer.encode(args.prompt).ids
    check_length(len(prompt), args.tokens, config.n_positions)

    # Strict, because a sum that lacks one rank's share is simply wrong.
    with Accelerator() as accelerator, flodl_py.connect(strict=True) as group:
        model = ShardedGPT2(folder, config, group, accelerator.device)
        print(describe_share(model), flush=True)
        tokens, states = generate(model, prompt, args.tokens)
        logits = model.logits(states) if args.check else None

    if group.rank == 0:
        print(tokenizer.decode(tokens), flush=True)
        if logits is not None:
            compare_with_whole_model(folder, tokens, logits)


if __name__ == "__main__":
    try:
        main()
    except flodl_py.FlodlError as error:
        sys.exit(str(error))
