"""Spiking-network kernels: the STDP learning rule and Poisson rate coding."""

import math
from functools import partial
from numbers import Real

import torch
from torch import Tensor

from flodl_py.errors import ConfigError
from flodl_py.worker import _arguments as arguments
from flodl_py.worker._arguments import F32, SPIKES, Array, KernelCall, readable, writable
from flodl_py.worker._tiles import row_tiles

TRACE_TAU_MS = 20.0
POTENTIATION = 0.01
DEPRESSION = 0.012
MAX_WEIGHT = 2.0

LCG_MULTIPLIER = 1664525
LCG_INCREMENT = 1013904223
U32_MASK = 2**32 - 1
DRAW_BITS = 24  # as many as an f32 holds exactly


def stdp_call(
    weights: Array,
    pre_spikes: Array,
    post_spikes: Array,
    pre_traces: Array,
    post_traces: Array,
    dt_ms: object,
) -> KernelCall:
    if not isinstance(dt_ms, Real) or isinstance(dt_ms, bool) or not 0 <= float(dt_ms) < math.inf:
        raise ConfigError(f"dt_ms must be a finite number that is not negative, got {dt_ms!r}")
    weights = writable("weights", weights, F32, ("n_post", "n_pre"))
    n_post, n_pre = weights.shape
    reads = {
        "pre_spikes": readable("pre_spikes", pre_spikes, SPIKES, (n_pre,)),
        "post_spikes": readable("post_spikes", post_spikes, SPIKES, (n_post,)),
    }
    updates = {
        "weights": weights,
        "pre_traces": writable("pre_traces", pre_traces, F32, (n_pre,)),
        "post_traces": writable("post_traces", post_traces, F32, (n_post,)),
    }
    kernel = partial(_stdp, decay=math.exp(-float(dt_ms) / TRACE_TAU_MS))
    return KernelCall("stdp_update", kernel, reads, {}, updates)


def _stdp(
    pre: Tensor, post: Tensor, weights: Tensor, pre_trace: Tensor, post_trace: Tensor, decay: float
) -> None:
    pre, post = pre.float(), post.float()
    pre_trace.mul_(decay).add_(pre)
    post_trace.mul_(decay).add_(post)
    # Three passes over a tile in cache, and no temporary the size of the matrix.
    for rows in row_tiles(len(weights), 4 * len(pre), weights.device):
        tile = weights[rows]
        tile.addcmul_(post[rows, None], pre_trace, value=POTENTIATION)
        tile.addcmul_(post_trace[rows, None], pre, value=-DEPRESSION)
        tile.clamp_(0.0, MAX_WEIGHT)


def poisson_call(stimuli: Array, seed: int, out: Array | None, device: torch.device) -> KernelCall:
    seed = arguments.integer("seed", seed)
    if not 0 <= seed <= U32_MASK:
        raise ConfigError(f"seed must be between 0 and {U32_MASK}, got {seed}")
    stimuli = readable("stimuli", stimuli, F32)
    if stimuli.numel() > 2**32:
        raise ConfigError(
            f"stimuli has {stimuli.numel()} elements, and draws repeat after {2**32}. "
            "Encode it in parts, with a seed for each."
        )
    spikes = arguments.output("out", out, SPIKES, stimuli.shape, device)
    kernel = partial(_poisson, seed=seed)
    return KernelCall("poisson_encode", kernel, {"stimuli": stimuli}, {"out": spikes})


def _poisson(stimuli: Tensor, spikes: Tensor, seed: int) -> None:
    stimuli, spikes = stimuli.view(-1), spikes.view(-1)
    for span in row_tiles(len(stimuli), 16, stimuli.device):
        # int64 holds a 32-bit state times the 21-bit multiplier without overflow.
        state = torch.arange(span.start, span.stop, device=stimuli.device).bitwise_xor_(seed)
        for _ in range(2):
            state.mul_(LCG_MULTIPLIER).add_(LCG_INCREMENT).bitwise_and_(U32_MASK)
        draws = state.bitwise_right_shift_(32 - DRAW_BITS).float().mul_(2.0**-DRAW_BITS)
        # Draws lie in [0, 1), so no clamp is needed. The negated test makes NaN fire.
        spikes[span].copy_((draws >= stimuli[span]).logical_not_())
