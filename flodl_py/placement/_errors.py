"""The errors of this package, and helpers that word them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from flodl_py._base.text import printable
from flodl_py.errors import ConfigError

NAMES_SHOWN = 8  # a checkpoint can hold 100,000 tensors, and a message is one line


class _QuotingError(ConfigError):
    """Its message quotes files that others wrote, so it is escaped before anyone prints it."""

    def __str__(self) -> str:
        return printable(str(self.args[0])) if self.args else ""


class CheckpointError(_QuotingError):
    """A checkpoint's file is missing, damaged or not in the safetensors format."""


class PlacementError(_QuotingError):
    """A plan, layout, binding or recipe is invalid, or does not fit the checkpoint."""


class CoverageError(PlacementError):
    """The checkpoint lacks the `missing` names, and the plan lacks the `unexpected` ones."""

    def __init__(self, message: str, missing: tuple[str, ...], unexpected: tuple[str, ...]) -> None:
        super().__init__(message, missing, unexpected)
        self.missing = missing
        self.unexpected = unexpected


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Start the message of any PlacementError raised inside with the file or tensor at fault."""
    try:
        yield
    except PlacementError as error:
        error.args = (f"{subject}: {error.args[0]}", *error.args[1:])
        raise


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name) for name in names[:NAMES_SHOWN])
    hidden = len(names) - NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
