"""What a script does within `run.steps` that is right only if it takes every step."""

from typing import Any

import torch
import xxhash

from flodl_py._training.user_objects import UserObjects
from flodl_py.worker._values import to_host

_QUIET_STEPS = 8  # before a change, without which it is taken to be made in every step


class Milestones:
    """As in `if step == 1000`, a change of the rate or of what is frozen."""

    def __init__(self, objects: UserObjects) -> None:
        self._objects = objects
        self._before: object = None
        self._quiet = 0

    def begin_step(self) -> None:
        self._before = self._settings()

    def end_step(self) -> bool:
        before, self._before = self._before, None
        if before in (None, self._settings()):
            self._quiet += 1
            return False
        quiet, self._quiet = self._quiet, 0
        return quiet >= _QUIET_STEPS

    def _settings(self) -> object:
        objects = self._objects
        is_replayed = objects.schedules and objects.schedules.period
        rates = [x.get("lr") for x in objects.inner.param_groups if not is_replayed]
        return [rate for rate in rates if isinstance(rate, float)], objects.tensors.writes.trainable


class FirstInput:
    """Ranks that read with a generator or a position of the script's own all start alike."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.digest = 0
        modules = model.children() if type(model) is torch.nn.Module else [model]
        self._hooks = [module.register_forward_pre_hook(self._note) for module in modules]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note(self, _: object, inputs: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled() and inputs and not self.digest:
            first = inputs[0]
            if type(first) is torch.Tensor and first.layout is torch.strided and first.ndim > 1:
                self.digest = xxhash.xxh3_64_intdigest(to_host(first[:1], copy=True).tobytes())
