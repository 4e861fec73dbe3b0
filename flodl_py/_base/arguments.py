"""Checks of the plain arguments of public calls."""

import math
import operator
from collections.abc import Iterable

from flodl_py._base.limits import MAX_RANKS
from flodl_py.errors import ConfigError

_LONGEST_KEY = 255


def checked_number(value: float, name: str) -> float:
    try:
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise ConfigError(f"{name} must be a finite number, but is {value!r}.")


def checked_weight(weight: float) -> float:
    if (number := checked_number(weight, "weight")) < 0:
        raise ConfigError(f"weight must be 0 or more, but is {weight!r}.")
    return number


def checked_whole(value: int, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ConfigError(f"{name} must be a whole number, but is {value!r}.") from None


def checked_rank(rank: int, name: str) -> int:
    if not 0 <= (number := checked_whole(rank, name)) < MAX_RANKS:
        raise ConfigError(f"{name} must be from 0 to {MAX_RANKS - 1}, but is {rank!r}.")
    return number


def checked_ranks(ranks: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(ranks, Iterable):
        raise ConfigError(f"ranks must be a list of ranks, but is {ranks!r}.")
    listed = sorted(checked_rank(rank, "Each of ranks") for rank in ranks)
    if not listed or len(set(listed)) < len(listed):
        raise ConfigError(f"ranks must name at least one rank, and each once, but is {listed}.")
    return tuple(listed)


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")


def check_key(key: object) -> None:
    if not (
        key is None or (isinstance(key, str) and key.isprintable() and len(key) <= _LONGEST_KEY)
    ):
        raise ConfigError(
            f"feedback must be None or a printable string of at most {_LONGEST_KEY} characters, "
            f"but is {key!r:.80}."
        )
