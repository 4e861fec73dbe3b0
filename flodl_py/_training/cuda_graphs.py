"""Refuses CUDA graphs that may hold a backward or a step.

A replay fires no hook, so no step would be counted or scaled. And a graph keeps the addresses of
the gradients and the optimizer's state, which joining or catching up replaces.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch

from flodl_py._base.logs import get_logger
from flodl_py._training.optimizer_settings import parameters_of
from flodl_py.errors import ConfigError

_IDLE_STEPS = 8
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


class IdleSteps:
    """Notices a replay that escapes the refusal, as through a method that was bound before it."""

    def __init__(self) -> None:
        self._left = _IDLE_STEPS

    def note(self, optimizer: torch.optim.Optimizer) -> None:
        """Before a step without a closure. Only torch's own are sure to need a gradient."""
        if not (self._left and type(optimizer).__module__.startswith("torch.optim.")):
            return
        if any(weight.grad is not None for weight in parameters_of(optimizer)):
            self._left = 0
            return
        self._left -= 1
        if not self._left:
            get_logger("training").error(
                f"the first {_IDLE_STEPS} steps had no gradient, so nothing is being trained",
                fix=f"A CUDA graph may write to gradients that join() has dropped. {_INSTEAD}",
            )


def refuse_a_captured_step() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        raise ConfigError(
            "The script captures optimizer.step() in a CUDA graph, but a run cannot follow the "
            f"steps that are replayed. {_INSTEAD}"
        )
