"""Refuses CUDA graphs that may hold a backward or a step.

A replay fires no hook, so no step would be counted or scaled. And a graph keeps the addresses of
the gradients and the optimizer's state, which joining or catching up replaces.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch

from flodl_py.errors import ConfigError

_INSTEAD = (
    'Use torch.compile(model, mode="reduce-overhead") or torch.cuda.make_graphed_callables, and '
    "call backward() and optimizer.step() outside any graph."
)


@contextlib.contextmanager
def refusing_replays() -> Iterator[None]:
    """Those two replay their graphs with gradients turned off, as does a script that infers."""
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def checked_replay(graph: torch.cuda.CUDAGraph) -> None:
        if torch.is_grad_enabled():
            raise ConfigError(
                "The script replays a CUDA graph in its training loop, but a run cannot follow a "
                f"backward or a step inside one. {_INSTEAD} If this graph has neither, replay it "
                "under torch.no_grad()."
            )
        replay(graph)

    torch.cuda.CUDAGraph.replay = checked_replay  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign]


def refuse_a_captured_step() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        raise ConfigError(
            "The script captures optimizer.step() in a CUDA graph, but a run cannot follow the "
            f"steps that are replayed. {_INSTEAD}"
        )
