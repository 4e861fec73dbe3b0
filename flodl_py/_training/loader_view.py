"""`run.loader`: this rank's share of an epoch, which looks like the script's own loader."""

import copy
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from flodl_py._base.logs import get_logger
from flodl_py.errors import ConfigError


class ShareUsedUpError(ConfigError, StopIteration):
    """It ends a `for` loop as ever, and tells a script that counts its calls of `next` why."""


def stoppable(loader: Any, batches: Callable[[], Iterator[Any]]) -> Any:
    """For a script alone: the loader itself in all but its identity, and how it is iterated."""
    methods = {"__iter__": lambda _: batches(), "__reduce_ex__": lambda *_: (copy.copy, (loader,))}
    kind = type(type(loader).__name__, (type(loader),), methods)
    view: Any = object.__new__(kind)
    object.__setattr__(view, "__dict__", vars(loader))
    return view


class LoaderView:
    """Its length and attributes are those of the whole loader."""

    def __init__(
        self, whole: Any, batches: Callable[[], Iterator[Any]], is_shared: Callable[[], bool]
    ) -> None:
        self._is_shared = is_shared  # whether other ranks take part of an epoch
        self._whole = whole
        self._batches = batches
        self._used_up: _Batches | None = None
        self._has_warned = False

    def __iter__(self) -> Iterator[Any]:
        self._used_up = None
        return _Batches(self)

    def __len__(self) -> int:
        self._check_the_caller(r"/|= *len\(")
        return len(self._whole)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("dataset", "sampler"):
            self._check_the_caller(r"/ *\(?len\(")
        return getattr(self._whole, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._whole, name, value)

    def _check_the_caller(self, division: str) -> None:
        """A length is also asked for to count steps, and only the script's line tells which."""
        if not self._used_up or self._has_warned or not self._is_shared():
            return
        caller = sys._getframe(2)
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        if not line or re.search(division, line):
            self._has_warned = True
            get_logger("training").warning(
                "the length of run.loader or its dataset counts all ranks' batches, so this rank's "
                "sum divided by it is not a mean",
                line=line.strip(),
                fix="Divide by your own count, or use run.log.",
            )

    def _begin_epoch(self) -> None:
        self._used_up = None


class _Batches:
    def __init__(self, view: LoaderView) -> None:
        self.taken = 0
        self._view = view
        self._batches = view._batches()

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._view._used_up = self
            raise ShareUsedUpError(
                f"This rank's {self.taken} batches of the epoch are used up, since len(run.loader) "
                "counts those of all ranks. Write `for batch in run.loader`, or use run.steps."
            ) from None
        self.taken += 1
        return batch
