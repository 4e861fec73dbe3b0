"""A forked child, such as a data worker, must neither keep its parent's place nor give it up."""

import os
import weakref
from typing import Protocol


class _Disownable(Protocol):
    def disown(self) -> None:
        """Close this process's copies of the descriptors, and tell no peer."""


_open: "weakref.WeakSet[_Disownable]" = weakref.WeakSet()


def disown_in_children(resource: _Disownable) -> None:
    _open.add(resource)


def _after_fork() -> None:
    for resource in list(_open):
        resource.disown()


os.register_at_fork(after_in_child=_after_fork)
