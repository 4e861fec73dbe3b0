"""The state that each rank evolves for itself, and that a newcomer copies from one of them."""

from collections import Counter
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from flodl_py.errors import ConfigError
from flodl_py.training.inventory import Inventory
from flodl_py.worker._values import are_finite, are_zero, overwrite, to_host

# These say how this rank's device steps, and not what the step is.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable")


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {
            key: value.clone() if isinstance(value, torch.Tensor) else value
            for key, value in group.items()
            if key not in _LOCAL_SETTINGS
        }
        for group in optimizer.param_groups
    ]


def load_settings(optimizer: torch.optim.Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, theirs in zip(optimizer.param_groups, settings, strict=False):
        for key, value in theirs.items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].fill_(float(value))  # a compiled step reads this very tensor
            else:
                group[key] = value


class Inner:
    """The optimizer's state, by tensor name, so that groups may be added in mid-run."""

    def __init__(self, optimizer: torch.optim.Optimizer, inventory: Inventory) -> None:
        self._optimizer = optimizer
        self._inventory = inventory

    def _parameters(self) -> list[torch.Tensor]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def steps_the_model(self, optimizer: torch.optim.Optimizer) -> bool:
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        return optimizer is self._optimizer or any(map(self._inventory.holds, tensors))

    def names(self) -> list[str]:
        return list(map(self._inventory.name_of, self._parameters()))

    def state(self) -> dict[str, Any]:
        state = self._optimizer.state_dict()["state"]
        return {name: state[index] for index, name in enumerate(self.names()) if index in state}

    def load(self, state: Mapping[str, Any]) -> None:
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
        self._optimizer.zero_grad()

    def cleanse(self) -> bool:
        """Forget a state that holds NaN or infinity. Returns whether it did."""
        values = (value for state in self._optimizer.state.values() for value in state.values())
        if are_finite(value for value in values if isinstance(value, torch.Tensor)):
            return False
        # Zeroed and not removed, because some optimizers make their state only when they are built.
        for state in self._optimizer.state.values():
            for value in state.values():
                if isinstance(value, torch.Tensor):
                    value.zero_()
        return True


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def check_extra(extra: object) -> None:
    if not (extra is None or _is_stateful(extra) or isinstance(extra, MutableMapping | list)):
        raise ConfigError(
            "extra_state must be a dict, a list, or an object with state_dict() and "
            f"load_state_dict(), to be updated in place, but is a {type(extra).__name__}."
        )


def extra_state(extra: Any) -> Any:
    if _is_stateful(extra):
        return extra.state_dict()
    if isinstance(extra, Mapping) and not isinstance(extra, Counter):
        return {key: extra_state(value) for key, value in extra.items()}
    return [extra_state(value) for value in extra] if isinstance(extra, list) else extra


def load_extra(extra: Any, state: Any) -> Any:
    """In place wherever it can be. Returns what takes the place of `extra`."""
    if _is_stateful(extra):
        if state is not None:
            extra.load_state_dict(state)
    elif isinstance(extra, MutableMapping) and isinstance(state, Mapping):
        for key, value in state.items():
            extra[key] = load_extra(extra.get(key), value)
    elif isinstance(extra, list) and isinstance(state, list):
        extra[:] = [
            load_extra(*pair) for pair in zip(extra + [None] * len(state), state, strict=False)
        ]
    elif isinstance(extra, torch.Tensor) and getattr(state, "shape", None) == extra.shape:
        overwrite(extra, to_host(state) if isinstance(state, torch.Tensor) else state)
    else:
        return state
    return extra
