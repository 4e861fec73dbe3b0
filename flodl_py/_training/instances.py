"""Finds the script's objects that torch lists nowhere."""

import gc
from typing import TypeVar

_T = TypeVar("_T")


def instances_of(kind: type[_T]) -> list[_T]:
    """Not by `gc.get_objects`, which also holds the tuples that other threads are still building.

    Those threads would then raise SystemError.
    """
    kinds: list[type] = [kind]
    for each in kinds:
        kinds += type.__subclasses__(each)
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kind)]
