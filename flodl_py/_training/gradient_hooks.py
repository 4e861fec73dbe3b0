"""Tells the machine how far the script's backward has come, while gradients are averaged."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from flodl_py._base.logs import get_logger
from flodl_py._localsgd import events as e
from flodl_py._localsgd.gradient_sync import Bucket, GradientSync
from flodl_py._training.cuda_graphs import refuse_a_capture
from flodl_py._training.inner_optimizer import drop_gradients
from flodl_py._training.tensor_index import TensorIndex


class GradientHooks:
    def __init__(
        self, tensors: TensorIndex, sync: GradientSync, send: Callable[[e.Event], object]
    ) -> None:
        self._tensors = tensors
        self._sync = sync
        self._send = send
        self._lock = threading.Lock()  # each device has a thread of its own in backward
        self._buckets: tuple[Bucket, ...] = ()
        self._weights: list[list[torch.Tensor]] = []  # of each bucket
        self._generation = tensors.generation
        self._added = Counter[int]()  # gradients to each weight's, in this batch
        self._backwards = 0  # the most of those
        self._hooks: list[RemovableHandle] = []
        self._factor_hooks: list[RemovableHandle] = []
        self._is_accumulating = self._has_warned = False
        # These are of the backward in hand.
        self._awaited: list[set[int]] | None = None  # the ids of each bucket's weights
        self._ready = 0
        self._is_stale = False

    def begin_batch(self) -> None:
        sync, self._awaited = self._sync, None
        _remove(self._factor_hooks)
        self._added.clear()
        self._backwards, buckets = 0, sync.buckets if sync.is_on else ()
        if (buckets, self._tensors.generation) != (self._buckets, self._generation):
            self.close()
            self._generation = self._tensors.generation
            self._buckets, self._weights = buckets, list(map(self._tensors.named, buckets))
            self._hooks = [
                weight.register_post_accumulate_grad_hook(partial(self._accumulated, index))
                for index, weight in self._each_weight()
            ]
        if sync.factor != 1:
            scale = lambda gradient: gradient * sync.factor  # noqa: E731
            self._factor_hooks = [weight.register_hook(scale) for _, weight in self._each_weight()]

    def close(self) -> None:
        _remove(self._hooks)
        _remove(self._factor_hooks)
        self._buckets, self._weights = (), []

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Inside, backward is known not to be the step's last."""
        self._is_accumulating = True
        try:
            yield
        finally:
            self._is_accumulating = False

    def before_step(self, optimizer: Optimizer) -> None:
        """Call once the step's gradients are made, which a closure does inside the step."""
        sync = self._sync
        if not sync.is_on:
            return
        if sync.is_pending:
            self._send(e.BackwardEnded())
            if not (sync.is_pending or self._has_warned):
                self._has_warned = True
                get_logger("training").warning(
                    "a step's gradients were averaged only as it began, so any clipping before "
                    "it saw only this rank's part",
                    why="it came sooner than the steps before it, or backward() did not make them",
                )
        # A GradScaler sets `found_inf` on an optimizer that leaves such a step out by itself.
        if sync.is_spoiled and not hasattr(optimizer, "found_inf"):
            sync.drop_step()
            drop_gradients(optimizer)

    def _each_weight(self) -> Iterator[tuple[int, Any]]:
        """Thawed for the moment, since a frozen one takes no hook, and may thaw within a batch."""
        for index, weights in enumerate(self._weights):
            for weight in weights:
                was_trainable = weight.requires_grad
                yield index, weight.requires_grad_()
                weight.requires_grad_(was_trainable)

    def _accumulated(self, bucket: int, weight: torch.Tensor) -> None:
        if self._is_accumulating or not self._sync.is_due:
            return
        refuse_a_capture("backward()")  # before the wait for the device fails in CUDA's words
        with self._lock:
            if self._backwards < self._sync.backwards:
                self._added[id(weight)] += 1
                self._backwards = max(self._backwards, self._added[id(weight)])
                if self._backwards < self._sync.backwards:
                    return
            if self._awaited is None:
                early = self._weights[:-1]
                self._awaited = [{id(w) for w in each if w.requires_grad} for each in early]
                self._ready, self._is_stale = 0, False
                self._call_at_the_end()
            if bucket < len(self._awaited):
                self._is_stale |= bucket < self._ready
                self._awaited[bucket].discard(id(weight))
                ready = next((i for i, ids in enumerate(self._awaited) if ids), len(self._awaited))
                if ready > self._ready:
                    self._ready = ready
                    self._send(e.GradientsReady(ready))

    def _call_at_the_end(self, *_: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._ended)

    def _ended(self) -> None:
        # Reentrant checkpointing runs a backward of its own inside a node of the script's.
        if (outer := torch._C._current_autograd_node()) is not None:
            outer.register_hook(self._call_at_the_end)
        else:
            self._awaited = None
            self._send(e.BackwardEnded(self._is_stale))


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
