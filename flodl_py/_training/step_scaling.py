"""Scales an optimizer's settings for the length of its step. The script sees only its own."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, cast

import torch
from torch import optim
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from flodl_py._localsgd.gains import UNSCALED, InnerScale
from flodl_py._training.compiled_steps import steadied

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]  # of `step`, the optimizer first
_Group: TypeAlias = dict[str, Any]

# Other optimizers may rely on their betas between steps, as the schedule-free ones do.
_ADAMS = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam)


class StepScaling:
    def __init__(self) -> None:
        self._own: dict[int, tuple[Optimizer, _Group, _Group]] = {}  # settings, by the group's id
        self._hooks: dict[int, RemovableHandle] = {}  # by the optimizer's id

    @property
    def is_active(self) -> bool:
        return bool(self._own)

    def begin(
        self,
        arguments: Arguments,
        scale: InnerScale,
        after_closure: Callable[[], None] = lambda: None,
    ) -> Arguments:
        """Returns the step's arguments, with a closure that runs on the script's own settings."""
        (optimizer, *rest), keywords = arguments
        scale = steadied(optimizer, scale)
        self._end_before_its_hooks(optimizer)
        self._apply(optimizer, scale)
        if (closure := closure_of(arguments)) is None:
            return arguments

        def run_closure() -> object:
            with self._lifted(optimizer, scale):
                loss = closure()
                after_closure()
            return loss

        if rest:
            return (optimizer, run_closure, *rest[1:]), keywords
        return (optimizer,), keywords | {"closure": run_closure}

    def end(self, optimizer: Optimizer | None = None) -> None:
        """Without one, any step that has raised."""
        for key, (stepping, group, own) in list(self._own.items()):
            if optimizer is None or stepping is optimizer:
                del self._own[key]
                _set(group, own)

    def close(self) -> None:
        self.end()
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _end_before_its_hooks(self, optimizer: Optimizer) -> None:
        """They may step a scheduler, and they run before the hooks for all optimizers."""
        hooks, ours = optimizer._optimizer_step_post_hooks, self._hooks.get(id(optimizer))
        if hooks and not (ours and ours.id in hooks):
            ours = optimizer.register_step_post_hook(lambda stepping, *_: self.end(stepping))
            cast(OrderedDict[int, object], hooks).move_to_end(ours.id, last=False)
            self._hooks[id(optimizer)] = ours

    @contextlib.contextmanager
    def _lifted(self, optimizer: Optimizer, scale: InnerScale) -> Iterator[None]:
        self.end(optimizer)
        yield
        self._apply(optimizer, scale)

    def _apply(self, optimizer: Optimizer, scale: InnerScale) -> None:
        self.end(optimizer)
        if scale == UNSCALED:
            return
        for group in optimizer.param_groups:
            if id(group) not in self._own:  # a wrapper may share them with what it wraps
                scaled = _scaled(optimizer, group, scale)
                own = {key: group[key] for key in scaled}
                if isinstance(own.get("lr"), torch.Tensor):
                    own["lr"] = own["lr"].clone()
                self._own[id(group)] = optimizer, group, own
                _set(group, scaled)


def is_adaptive(group: _Group) -> bool:
    return "betas" in group or "eps" in group


def closure_of(arguments: Arguments) -> Callable[[], object] | None:
    positional, keywords = arguments
    closure = positional[1] if len(positional) > 1 else keywords.get("closure")
    return closure if callable(closure) else None


def _set(group: _Group, settings: _Group) -> None:
    for key, value in settings.items():
        if key == "lr" and isinstance(group[key], torch.Tensor):
            group[key].copy_(value)  # a compiled step reads this very tensor
        else:
            group[key] = value


def _scaled(optimizer: Optimizer, group: _Group, scale: InnerScale) -> _Group:
    if group.get("lr") is None:
        return {}
    scaled = {"lr": group["lr"] * (scale.adaptive_rate if is_adaptive(group) else scale.rate)}
    if isinstance(optimizer, _ADAMS):
        first, second = group["betas"]
        scaled["betas"] = first**scale.momentum_power, second**scale.variance_power
        if isinstance(optimizer, optim.AdamW) or group.get("decoupled_weight_decay"):
            scaled["weight_decay"] = group["weight_decay"] * scale.decay
    elif isinstance(optimizer, optim.SGD | optim.RMSprop) and 0 < group["momentum"] < 1:
        power = scale.momentum_power if is_adaptive(group) else scale.sgd_momentum_power
        scaled["momentum"] = group["momentum"] ** power
        # Their momentum is a sum and not a mean, so a shorter one would also shorten the step.
        scaled["lr"] *= (1 - scaled["momentum"]) / (1 - group["momentum"])
    return scaled
