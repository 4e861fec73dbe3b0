"""`run.loader`: this rank's share of an epoch, which looks like the script's own loader."""

from collections.abc import Callable, Iterator
from typing import Any

from flodl_py._base.logs import get_logger
from flodl_py.errors import ConfigError


class ShareUsedUpError(ConfigError, StopIteration):
    """It ends a `for` loop as ever, and tells a script that counts its calls of `next` why."""


def stoppable(loader: Any, batches: Callable[[], Iterator[Any]]) -> Any:
    """For a script alone: the loader itself in all but its identity, and how it is iterated."""
    kind = type(type(loader).__name__, (type(loader),), {"__iter__": lambda _: batches()})
    view: Any = object.__new__(kind)
    object.__setattr__(view, "__dict__", vars(loader))
    return view


class LoaderView:
    """Its length and attributes are those of the whole loader."""

    def __init__(self, whole: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._whole = whole
        self._batches = batches
        self._used_up: _Batches | None = None
        self._has_warned = False

    def __iter__(self) -> Iterator[Any]:
        self._used_up = None
        return _Batches(self)

    def __len__(self) -> int:
        length = len(self._whole)
        if self._used_up and self._used_up.taken != length and not self._has_warned:
            self._has_warned = True
            get_logger("training").warning(
                "len(run.loader) counts all ranks' batches, so a sum divided by it is not a mean",
                length=length,
                taken_here=self._used_up.taken,
                fix="Divide by your own count of batches.",
            )
        return length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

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
