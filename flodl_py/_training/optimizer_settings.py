"""The tensors, the rate and the other settings of an optimizer's groups."""

from typing import Any, Protocol

import torch

# These say how this rank's device steps, and not what the step is.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable")


class Grouped(Protocol):
    @property
    def param_groups(self) -> list[dict[str, Any]]: ...


def parameters_of(*optimizers: Grouped) -> list[torch.Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def settings_of(optimizer: Grouped) -> list[dict[str, Any]]:
    return [
        {
            key: value.clone() if isinstance(value, torch.Tensor) else value
            for key, value in group.items()
            if key not in _LOCAL_SETTINGS
        }
        for group in optimizer.param_groups
    ]


def load_settings(optimizer: Grouped, settings: list[dict[str, Any]]) -> None:
    for group, theirs in zip(optimizer.param_groups, settings, strict=False):
        for key, value in theirs.items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].fill_(float(value))  # a compiled step reads this very tensor
            else:
                group[key] = value
