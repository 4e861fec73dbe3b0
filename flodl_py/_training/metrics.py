"""What the script passes to `run.log`, gathered over a window and shown now and then."""

import math
import numbers
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from flodl_py._base.logs import get_logger
from flodl_py._protocol.overview import Logged
from flodl_py.errors import ConfigError

_NOTE_BYTES = 1400  # the rest of a note is the window's own
_LONGEST_TEXT = 100
_BYTES_A_VALUE = 12
_LINE_EVERY_S = 10.0


def _text(text: str) -> str:
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()


def as_number(name: str, value: object) -> Any:
    """A tensor stays on its device, since reading it would stall the step."""
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().reshape(()).float()
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, numbers.Real):
        return float(value)
    raise ConfigError(
        f"The metric {name!r} must be one number or a string, but is a {type(value).__name__}."
    )


class Metrics:
    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, int]] = {}
        self._shown_at = time.monotonic()
        self._overflowed = False

    def add(self, metrics: Mapping[str, object]) -> None:
        for name, value in metrics.items():
            name = _text(name)
            total, count = self._sums.get(name, (0.0, 0))
            if isinstance(value, str):
                self._sums[name] = (_text(value), 0)
            else:
                self._sums[name] = ((total if count else 0.0) + as_number(name, value), count + 1)

    def drain(self) -> Logged:
        """Each number's mean since the last call, and each string's last value."""
        values: Logged = {}
        room = _NOTE_BYTES
        for name, (total, count) in self._sums.items():
            room -= len((name if count else name + total).encode()) + _BYTES_A_VALUE
            if room >= 0:
                values[name] = float(total) / count if count else total
        if room < 0 and not self._overflowed:
            self._overflowed = True
            get_logger("training").warning("too many metrics", kept=len(values))
        self._sums = {}
        return values

    def put_back(self, values: Logged) -> None:
        """They did not get through. Newer ones take their place."""
        self.add({name: value for name, value in values.items() if name not in self._sums})

    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= _LINE_EVERY_S

    def show(self, by_rank: Iterable[Logged], **fields: object) -> None:
        self._shown_at = time.monotonic()
        gathered: dict[str, list[Any]] = defaultdict(list)
        for values in by_rank:
            for name, value in values.items():
                gathered[name].append(value)
        if gathered:  # under one key, so that a metric's name stays text
            shown = {name: _summary(values) for name, values in gathered.items()}
            get_logger("training").info("metrics", **fields, values=shown)


def _summary(values: list[Any]) -> float | str:
    if any(isinstance(value, str) for value in values):
        return str(values[0])
    mean = sum(values) / len(values)
    return float(f"{mean:.5g}") if math.isfinite(mean) else str(mean)
