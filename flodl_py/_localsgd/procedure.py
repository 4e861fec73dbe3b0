"""How the machine waits without I/O.

A window or a recovery is a fixed sequence of steps, so each is written as a coroutine. There is no
event loop: `await action` hands the action to the driver, whose answer resumes the coroutine.
"""

from collections.abc import Coroutine, Generator
from typing import Any, Generic, TypeAlias, TypeVar

from msgspec import Struct

T = TypeVar("T")


class Action(Struct, Generic[T]):
    """Something for the driver to do. It answers with `Done` and a `T`, or with `Failed`."""

    def __await__(self) -> Generator["Action[T]", T, T]:
        return (yield self)


Procedure: TypeAlias = Coroutine[Action[Any], Any, T]


class Done(Struct):
    result: Any = None


class Failed(Struct):
    error: BaseException


class Return(Struct):
    """The procedure is over."""

    value: Any = None


def resume(procedure: Procedure[Any], answer: Done | Failed) -> Action[Any] | Return:
    """Raises whatever the procedure does. A new one is started with `Done()`."""
    try:
        if isinstance(answer, Failed):
            return procedure.throw(answer.error)
        return procedure.send(answer.result)
    except StopIteration as end:
        return Return(end.value)
