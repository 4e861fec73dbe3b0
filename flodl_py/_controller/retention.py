"""Which of a run's older checkpoints are kept: fewer the further back, and within a budget."""

import re
from collections.abc import Sequence

from flodl_py._base.variables import variable
from flodl_py.errors import ConfigError

_ALWAYS_KEPT = 2  # so that a disk which damages the newest leaves one to go back to
_AGE_RATIO = 2  # of one checkpoint to the next, while the budget allows
_DEFAULT_BUDGET = "20 GB"


def budget_bytes() -> int:
    """For each run's checkpoints but the newest two."""
    text = variable("FLODL_CHECKPOINT_BUDGET") or _DEFAULT_BUDGET
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]*)?)\s*([kmgt])(i?)b?|0", text, re.IGNORECASE)
    if not match:
        raise ConfigError(
            f"FLODL_CHECKPOINT_BUDGET must be a size such as 500MB or 20GB, or 0, but is {text!r}."
        )
    if not match[1]:
        return 0
    unit: int = (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1)
    return int(float(match[1]) * unit)


def older(numbers: Sequence[int]) -> Sequence[int]:
    """Of a run's checkpoints, oldest first, those that may be removed."""
    return numbers[:-_ALWAYS_KEPT]


def next_to_remove(numbers: Sequence[int], *, lacks_room: bool) -> int | None:
    """The one that leaves the smallest gap for its age. The training's start counts as number 0."""
    ages = [numbers[-1] - number + 1 for number in (0, *numbers)] if numbers else []
    gaps = {number: ages[i] / ages[i + 2] for i, number in enumerate(older(numbers))}
    number = min(gaps, key=gaps.__getitem__, default=None)
    return number if number is not None and (lacks_room or gaps[number] <= _AGE_RATIO) else None
