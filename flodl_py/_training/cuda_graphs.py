"""Refuses CUDA graphs that may hold a backward or a step.

A replay fires no hook, so no step would be counted or scaled. And a graph keeps the addresses of
the gradients and the optimizer's state, which joining or catching up replaces.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator

import torch

from flodl_py._base.logs import get_logger
from flodl_py._training.optimizer_settings import parameters_of
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.errors import ConfigError
from flodl_py.worker._shards import local_part
from flodl_py.worker._values import checksums

_IDLE_STEPS = 8
_WATCHED_BATCHES = 130  # two steps of an accumulation of 64, after the first batch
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


class UnseenSteps:
    """Notices a step inside such a replay: the weights move, and no optimizer has stepped."""

    def __init__(self, tensors: TensorIndex) -> None:
        self._tensors = tensors
        self._moves = 0  # one may be a load
        self._is_watching = True
        self._sums: list[int] = []

    def begin_batch(self, number: int) -> None:
        """Not the first, so that a script which steps after every batch pays nothing."""
        is_watched = self._is_watching and 1 < number <= _WATCHED_BATCHES
        self._sums = self._checksums() if is_watched else []

    def note_step(self) -> None:
        self._is_watching, self._sums = False, []

    def note_sync(self) -> None:
        """Within a batch, which other ranks' steps then move."""
        self._sums = []

    def end_batch(self) -> None:
        if not self._sums:
            return
        moved = sum(map(operator.ne, self._sums, self._checksums()))
        self._moves += 2 * moved > len(self._sums)  # a forward may write to a few
        if self._moves == 2:
            self._is_watching = False
            get_logger("training").error(
                "the weights change with no optimizer.step(), so the run cannot count or scale "
                "the steps, and will give a worse model than one machine",
                fix=f"Update them in an Optimizer. If a CUDA graph holds the step: {_INSTEAD}",
            )

    def _checksums(self) -> list[int]:
        return checksums(local_part(each) for each in self._tensors.weights if each.requires_grad)


def refuse_a_capture(what: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        raise ConfigError(
            f"The script captures {what} in a CUDA graph, but a run cannot follow the steps that "
            f"are replayed. {_INSTEAD}"
        )
