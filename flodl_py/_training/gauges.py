"""The small readings of a script's optimizers and weights by which a wrong rank is told."""

import math
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from flodl_py._localsgd.gains import InnerScale
from flodl_py._localsgd.move import GradientSizes
from flodl_py._training.optimizer_settings import parameters_of
from flodl_py._training.step_scaling import is_adaptive

_TENSORS, _VALUES = 8, 64  # in a sample, and of each
_HOOKED_TENSORS, _BATCHES_A_READING = 3, 16  # of the gradients in backward
_SQUARED_GRADIENTS = ("exp_avg_sq", "square_avg")  # as Adam and RMSprop name their mean


class Gauges:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._scaler: torch.amp.GradScaler | None = None
        self._has_stepped = False
        self._batches = 0
        self._hooks: list[RemovableHandle] = []
        # For the last two batches that were read. They stay on the device until a window closes.
        self._readings: deque[list[torch.Tensor]] = deque(maxlen=2)
        self._first_rates: dict[int, float] = {}  # by the group's id
        self._sample: tuple[list[int], torch.Tensor] | None = None  # with the weights' ids
        for optimizer in optimizers:
            self._rate(optimizer, InnerScale())

    def begin_step(self, optimizer: Optimizer, scale: InnerScale) -> float:
        """Returns its rate, as a part of the one that the script built the optimizer with."""
        if not self._has_stepped:
            self._has_stepped, self._scaler = True, _calling_scaler()
        return self._rate(optimizer, scale)

    def _rate(self, optimizer: Optimizer, scale: InnerScale) -> float:
        parts = []
        for group in optimizer.param_groups:
            if (rate := _on_host(group.get("lr"))) is not None:
                full = _on_host(group.get("max_lr", group.get("initial_lr")))
                full = full or (rate and self._first_rates.setdefault(id(group), rate))
                factor = scale.adaptive_rate if is_adaptive(group) else scale.rate
                parts.append(factor * rate / full if full else 0.0)
        return max(parts, default=1.0)

    def forget(self) -> None:
        """After a repair."""
        self._first_rates.clear()
        self._readings.clear()
        self._batches = 0

    def begin_batch(self) -> None:
        self.end_batch()
        self._batches += 1
        if self._batches <= 2 or not self._batches % _BATCHES_A_READING:
            weights = _trained_among(parameters_of(*self._optimizers), _HOOKED_TENSORS)
            self._readings.append([])
            hook: Callable[..., RemovableHandle] = torch.Tensor.register_post_accumulate_grad_hook
            self._hooks = [hook(each, self._read) for each in weights]

    def end_batch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _read(self, weight: torch.Tensor) -> None:
        if self._readings and weight.grad is not None and _is_plain(weight.grad):
            self._readings[-1].append(torch.linalg.vector_norm(weight.grad.detach(), math.inf))

    @torch.no_grad()
    def gradient_sizes(self) -> GradientSizes:
        """One batch may be a hard one, as clipping is there for, so the lesser of two counts."""
        squares = [
            state[key]
            for optimizer in self._optimizers
            for weight in _trained_among(parameters_of(optimizer), _TENSORS)
            if isinstance(state := optimizer.state.get(weight), dict)
            for key in _SQUARED_GRADIENTS
            if _is_plain(state.get(key)) and state[key].is_floating_point()
        ]
        remembered = math.sqrt(abs(float(_values(squares).mean()))) if squares else 0.0
        largest = [max(map(float, each), default=0.0) for each in self._readings]
        # Infinity is a loss scaler's business, or else the round's.
        is_read = len(largest) > 1 and all(map(math.isfinite, largest))
        loss_scale = (self._scaler and self._scaler.get_scale()) or 1.0
        return GradientSizes(0.0, min(largest) / loss_scale if is_read else 0.0, remembered)

    @torch.no_grad()
    def step_length(self, weights: Sequence[torch.Tensor]) -> float:
        """Of a sample of the trained ones' values, since the last call."""
        weights = _trained_among(weights, _TENSORS)
        if not weights:
            return 0.0
        before, self._sample = self._sample, (list(map(id, weights)), _values(weights))
        ids, now = self._sample
        if not before or before[0] != ids or before[1].shape != now.shape:
            return 0.0
        length = float((now - before[1]).norm())
        # One device may round a small update away, and another up.
        rounding = max(torch.finfo(each.dtype).eps for each in weights) * float(now.norm())
        return length and length + rounding


def _values(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A few of each, in the order of its memory, so that no layout needs a copy."""
    taken = []
    for tensor in tensors:
        stride = tensor.numel() // _VALUES | 1
        few = tensor.as_strided([min(-(-tensor.numel() // stride), _VALUES)], [stride])
        taken.append(few.to(tensors[0].device))
    values = torch.cat(taken).cpu()
    return (values.real if values.is_complex() else values).double()


def _calling_scaler() -> torch.amp.GradScaler | None:
    """Each rank's has a scale of its own. To search all objects for it would take far longer."""
    code = torch.amp.GradScaler.step.__code__
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
    return next((frame.f_locals["self"] for frame in frames), None)


def _trained_among(weights: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
    """About so many, with an odd stride, so that they are not all matrices or all biases."""
    trained = list(filter(attrgetter("requires_grad"), weights))
    return [x for x in trained[:: len(trained) // count | 1] if _is_plain(x) and x.numel()]


def _is_plain(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    )


def _on_host(rate: Any) -> float | None:
    """To read one from a device would wait for it."""
    is_near = isinstance(rate, int | float) or (isinstance(rate, torch.Tensor) and rate.is_cpu)
    return float(rate) if is_near else None
