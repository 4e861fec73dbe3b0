import json
import math
import re

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from examples.sharded_inference.sharded_gpt2 import Config, ShardedGPT2, make_plan
from flodl_py import ConfigError
from flodl_py.placement import PlacementPlan, Shard, load
from flodl_py.worker import Accelerator, pack_ternary
from tests.harness.cluster import each
from tests.harness.processes import ROOT, flodl

GENERATE = ROOT / "examples/sharded_inference/generate.py"
TOLERANCE = 1e-3
VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 53, 16, 24, 6, 2


def save_tiny_gpt2(folder, prefix=""):
    """Biases and norms are random too, so that one applied twice or not at all shows."""
    layers = {"ln_f": (WIDTH,)}
    for layer in range(LAYERS):
        layers |= {
            f"h.{layer}.ln_1": (WIDTH,),
            f"h.{layer}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{layer}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{layer}.ln_2": (WIDTH,),
            f"h.{layer}.mlp.c_fc": (WIDTH, 4 * WIDTH),
            f"h.{layer}.mlp.c_proj": (4 * WIDTH, WIDTH),
        }
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}

    stored = weights | {"h.0.attn.bias": np.tri(POSITIONS, dtype="f4")[None, None]}
    save_file({prefix + name: stored[name] for name in stored}, folder / "model.safetensors")
    config = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": POSITIONS}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCABULARY}))
    return weights


def plain_gpt2(weights, tokens):
    """The whole model's logits, in float64 and one head at a time."""

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(query, key, value):
        shares = np.tril(np.exp(query @ key.T / math.sqrt(WIDTH / HEADS)))
        return shares / shares.sum(1, keepdims=True) @ value

    def gelu(x):
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    x = weights["wte.weight"][tokens].astype("f8") + weights["wpe.weight"][: len(tokens)]
    for block in (f"h.{layer}" for layer in range(LAYERS)):
        parts = np.hsplit(linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn"), 3 * HEADS)
        heads = [attend(*parts[head::HEADS]) for head in range(HEADS)]
        x = x + linear(np.hstack(heads), f"{block}.attn.c_proj")
        hidden = gelu(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"))
        x = x + linear(hidden, f"{block}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


@pytest.mark.parametrize(
    ("ranks_on", "prefix"), [([1], ""), ([1, 1], "transformer."), ([2, 1], "")], ids=["1", "2", "3"]
)
def test_a_tiny_gpt2_split_over_ranks_matches_a_plain_one(cluster, tmp_path, ranks_on, prefix):
    weights = save_tiny_gpt2(tmp_path, prefix)
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=POSITIONS).tolist()
    pieces = [tokens[:7], tokens[7:8], tokens[8:]]  # the later two rely on the cache

    def run(group):
        model = ShardedGPT2(tmp_path, Config.read(tmp_path), group, torch.device("cpu"))
        return model.weights, model.logits(torch.cat([model.read(piece) for piece in pieces]))

    results = each(cluster(ranks_on).connect_all(strict=True), run)

    for held, logits in results:
        np.testing.assert_allclose(logits, plain_gpt2(weights, tokens), rtol=0, atol=TOLERANCE)
        assert torch.equal(logits, results[0][1])
        assert held.keys() == weights.keys()
        for name, whole in weights.items():
            assert whole.ndim == 1 or held[name].numel() * sum(ranks_on) == whole.size, name


def test_a_rank_count_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(ConfigError, match=r"12 attention heads .* 8 ranks.* 1, 2, 3, 4, 6, 12\."):
        make_plan(Config(n_head=12), rank=0, world_size=8)


def test_a_model_that_computes_something_else_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"activation_function": "relu"}')
    with pytest.raises(ConfigError, match="activation_function must be 'gelu_new', but is 'relu'"):
        Config.read(tmp_path)


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
def test_a_ternary_layer_split_with_its_scales_matches_the_whole_layer(cluster, tmp_path, axis):
    rows, columns, group_size = 48, 512, 128
    random = np.random.default_rng(2)
    trits = random.integers(-1, 2, (rows, columns), dtype="i1")
    scales = random.uniform(0.1, 1, (rows, columns // group_size)).astype("f4")
    inputs = random.standard_normal((columns, 5), dtype="f4")
    packed = pack_ternary(torch.from_numpy(trits)).numpy()
    save_file({"layer.weight": packed, "layer.scales": scales}, tmp_path / "model.safetensors")

    def run(group):
        plan = PlacementPlan(group.rank, world_size=2)
        plan.add_quantized("layer", Shard(axis, group.rank, parts=2))
        held = load(tmp_path, plan)
        own_inputs = inputs if axis == 0 else np.vsplit(inputs, 2)[group.rank]
        with Accelerator() as accelerator:
            outputs = accelerator.ternary_gemm(
                held["layer.weight"], held["layer.scales"], own_inputs, group_size=group_size
            )
        if axis == 0:
            outputs = torch.cat(list(group.all_gather(outputs).values()))
        else:
            group.all_reduce([outputs])
        return held, outputs.cpu()

    results = each(cluster([1, 1]).connect_all(strict=True), run)

    whole = (trits * scales.astype("f8").repeat(group_size, axis=1)) @ inputs
    for held, outputs in results:
        np.testing.assert_allclose(outputs, whole, rtol=0, atol=TOLERANCE)
        assert 2 * held["layer.weight"].nbytes == packed.nbytes
        assert 2 * held["layer.scales"].nbytes == scales.nbytes


@pytest.mark.slow
def test_distilgpt2_on_two_ranks_matches_the_whole_model():
    done = flodl("run", "-n", 2, GENERATE, "The capital of France is", "--check")

    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"rank 0 holds .* heads 0-5 of 12, embedding \[50257, 384\]", done.stdout)
    assert re.search(r"rank 1 holds .* heads 6-11 of 12, embedding \[50257, 384\]", done.stdout)
    assert re.search(r"The capital of France is \w+", done.stdout)
    assert float(re.search(r"largest logit difference .*: (\S+)", done.stdout)[1]) <= TOLERANCE


@pytest.mark.slow
def test_the_check_fails_the_run_when_the_logits_disagree(tmp_path):
    from tokenizers import Tokenizer, models

    weights = save_tiny_gpt2(tmp_path)
    weights["ln_f.bias"][0] = np.nan
    save_file(weights, tmp_path / "model.safetensors")
    Tokenizer(models.WordLevel({"hello": 0})).save(str(tmp_path / "tokenizer.json"))

    done = flodl("run", "-n", 2, GENERATE, "hello", "--model", tmp_path, "--tokens", 2, "--check")

    assert "The logits differ by more than 0.001" in done.stdout + done.stderr
    assert done.returncode != 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "message"),
    [("", "The prompt is empty"), (" word" * 1005, "1005 tokens and 20 new ones exceed")],
    ids=["empty", "too long"],
)
def test_a_prompt_that_does_not_fit_is_explained(prompt, message):
    done = flodl("run", "-n", 2, GENERATE, prompt)

    assert done.returncode != 0
    assert message in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
