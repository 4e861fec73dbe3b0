"""Callbacks can watch a Trainer but not feed it, so we replace some of its methods."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from transformers import Trainer, TrainerCallback

from flodl_py.errors import ConfigError


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            delattr(owner, name)
        vars(owner).update(before)


def trainer_of(callback: TrainerCallback) -> Trainer:
    """The one that is calling it. Events carry a Trainer's parts, but not the Trainer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and callback in caller.callback_handler.callbacks:
            return caller
    raise ConfigError("FlodlCallback works only among the callbacks of a transformers.Trainer.")
