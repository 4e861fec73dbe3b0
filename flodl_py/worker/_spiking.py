"""Spiking-network kernels: the STDP learning rule and Poisson rate coding."""

import math
from functools import partial
from numbers import Real

import torch
from torch import Tensor

from flodl_py.errors import ConfigError
from flodl_py.worker import _arguments as arguments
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
    weights: arguments.Array,
    pre_spikes: arguments.Array,
    post_spikes: arguments.Array,
    pre_traces: arguments.Array,
    post_traces: arguments.Array,
    dt_ms: object,
) -> arguments.KernelCall:
    if not isinstance(dt_ms, Real) or isinstance(dt_ms, bool) or not 0 <= float(dt_ms) < math.inf:
        raise ConfigError(f"dt_ms must be a finite number that is not negative, got {dt_ms!r}")
    weights = arguments.writable("weights", weights, arguments.F32, ("n_post", "n_pre"))
    n_post, n_pre = weights.shape
    return arguments.KernelCall(
        "stdp_update",
        partial(_stdp, decay=math.exp(-float(dt_ms) / TRACE_TAU_MS)),
        reads={
            "pre_spikes": arguments.readable("pre_spikes", pre_spikes, arguments.SPIKES, (n_pre,)),
            "post_spikes": arguments.readable(
                "post_spikes", post_spikes, arguments.SPIKES, (n_post,)
            ),
        },
        updates={
            "weights": weights,
            "pre_traces": arguments.writable("pre_traces", pre_traces, arguments.F32, (n_pre,)),
            "post_traces": arguments.writable("post_traces", post_traces, arguments.F32, (n_post,)),
        },
        outputs={},
    )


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


def poisson_call(
    stimuli: arguments.Array, seed: int, out: arguments.Array | None, device: torch.device
) -> arguments.KernelCall:
    seed = arguments.integer("seed", seed)
    if not 0 <= seed <= U32_MASK:
        raise ConfigError(f"seed must be between 0 and {U32_MASK}, got {seed}")
    stimuli = arguments.readable("stimuli", stimuli, arguments.F32)
    if stimuli.numel() > 2**32:
        raise ConfigError(
            f"stimuli has {stimuli.numel()} elements, and draws repeat after {2**32}. "
            "Encode it in parts, with a seed for each."
        )
    return arguments.KernelCall(
        "poisson_encode",
        partial(_poisson, seed=seed),
        reads={"stimuli": stimuli},
        updates={},
        outputs={"out": arguments.output("out", out, arguments.SPIKES, stimuli.shape, device)},
    )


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
