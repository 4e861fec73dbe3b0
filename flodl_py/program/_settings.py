"""Checks of a node's plain arguments. Each returns a built-in type, which prints alike anywhere."""

import reprlib
from typing import get_args

import numpy as np

from flodl_py._base.arguments import check_choice, checked_rank, checked_whole
from flodl_py._reduce.ops import ReduceOp
from flodl_py.errors import ConfigError
from flodl_py.program._tree import Checks


def checked_name(value: object, what: str) -> str:
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{what} must be a name, as a string, but is {reprlib.repr(value)}.")
    return str.__str__(value)  # the text itself, also of an enum's member


def checked_op(value: object, what: str) -> str:
    op = checked_name(value, what)
    check_choice(what, op, get_args(ReduceOp))
    return op


def checked_natural(value: int, what: str) -> int:
    if not 0 <= (number := checked_whole(value, what)) < 2**63:
        raise ConfigError(f"{what} must be from 0 to 2**63 - 1, but is {number}.")
    return number


def checked_count(value: int | str, what: str) -> int | str:
    return checked_name(value, what) if isinstance(value, str) else checked_natural(value, what)


def checked_condition(value: object, what: str) -> bool | str:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str):
        return checked_name(value, what)
    raise ConfigError(f"{what} must be a buffer's name or a bool, but is {reprlib.repr(value)}.")


CHECKS: Checks = {  # by the name of a node's field
    **dict.fromkeys(("buffer", "input", "output", "name"), checked_name),
    "op": checked_op,
    "group": checked_natural,
    "root": checked_rank,
    "count": checked_count,
    "condition": checked_condition,
}
