"""The state that each rank evolves for itself, and that a newcomer copies from one of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from flodl_py._training.other_optimizers import OtherOptimizers
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.worker._values import are_finite, are_zero

_OTHERS = ".others"  # stored beside the tensors' names, none of which begins with a dot


class InnerOptimizer:
    """The optimizers' state, by tensor name, so that groups may be added in mid-run."""

    def __init__(self, optimizer: Optimizer, tensors: TensorIndex, extra: object) -> None:
        self._optimizer = optimizer
        self._tensors = tensors
        self._others = OtherOptimizers(optimizer, tensors, extra)

    def _parameters(self) -> list[torch.Tensor]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def steps_the_model(self, optimizer: torch.optim.Optimizer) -> bool:
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        return optimizer is self._optimizer or any(map(self._tensors.holds, tensors))

    def before_step(self, optimizer: Optimizer, epoch: int | None) -> None:
        """Call for any optimizer of the process."""
        if optimizer is not self._optimizer and self.steps_the_model(optimizer):
            self._others.before_step(optimizer, epoch)

    def names(self) -> list[str]:
        return list(map(self._tensors.name_of, self._parameters()))

    def state(self) -> dict[str, Any]:
        state = self._optimizer.state_dict()["state"]
        named = {name: state[index] for index, name in enumerate(self.names()) if index in state}
        return named | {_OTHERS: self._others.state()}

    def load(self, state: Mapping[str, Any]) -> None:
        self._others.load(state.get(_OTHERS, {}))
        ours = self._optimizer.state_dict()
        ours["state"] = {i: state[name] for i, name in enumerate(self.names()) if name in state}
        groups = list(self._optimizer.param_groups)
        self._optimizer.load_state_dict(ours)
        self._optimizer.param_groups[:] = groups  # the script may hold these very dicts

    def holds_no_work(self) -> bool:
        """Whether the gradients are empty or useless, as after a step that GradScaler skipped."""
        gradients = [p.grad for p in self._parameters() if p.grad is not None]
        return are_zero(gradients) or not are_finite(gradients)

    def drop_gradients(self) -> None:
        for optimizer in (self._optimizer, *self._others.live.values()):
            optimizer.zero_grad()

    def cleanse(self) -> bool:
        """Forget each state that holds NaN or infinity. Returns whether there was one."""
        states = (_state_tensors(each) for each in (self._optimizer, *self._others.live.values()))
        spoiled = [tensor for state in states if not are_finite(state) for tensor in state]
        # Zeroed and not removed, because some optimizers make their state only when they are built.
        for tensor in spoiled:
            tensor.zero_()
        return bool(spoiled)


def _state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    states = (state for state in optimizer.state.values() if isinstance(state, Mapping))
    return [value for each in states for value in each.values() if isinstance(value, torch.Tensor)]
