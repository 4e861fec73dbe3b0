"""One pair of torch's hooks on all optimizers, for any number of listeners.

torch iterates over its hooks without a lock, so no thread may add one while another steps.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from flodl_py._training.compiled_steps import note_compiled
from flodl_py._training.cuda_graphs import refuse_a_capture, refusing_replays
from flodl_py._training.step_scaling import Arguments

Before: TypeAlias = Callable[[Optimizer, tuple[Any, ...], dict[str, Any]], Arguments | None]
After: TypeAlias = Callable[[Optimizer], None]

_lock = threading.RLock()  # the collector may close a script's loop at any moment
_listeners: list[tuple[Before, After]] = []
_registered = contextlib.ExitStack()


@contextlib.contextmanager
def around_steps(before: Before, after: After) -> Iterator[None]:
    with _lock:
        if not _listeners:
            _registered.enter_context(register_optimizer_step_pre_hook(_before))
            _registered.enter_context(register_optimizer_step_post_hook(_after))
            _registered.enter_context(refusing_replays())
        _listeners.append((before, after))
    try:
        yield
    finally:
        with _lock:
            _listeners.remove((before, after))
            if not _listeners:
                _registered.close()


def _before(
    optimizer: Optimizer, positional: tuple[Any, ...], keywords: dict[str, Any]
) -> Arguments:
    return _tell_before(optimizer, positional, keywords, torch.compiler.is_compiling())  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _tell_before(
    optimizer: Optimizer, positional: tuple[Any, ...], keywords: dict[str, Any], is_compiled: bool
) -> Arguments:
    refuse_a_capture("optimizer.step()")
    if is_compiled:
        note_compiled(optimizer)
    for before, _ in tuple(_listeners):
        positional, keywords = before(optimizer, positional, keywords) or (positional, keywords)
    return positional, keywords


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after(optimizer: Optimizer, *_: object) -> None:
    for _before_it, after in tuple(_listeners):
        after(optimizer)
