"""Errors that both `except FlodlError` and a torch script's `except RuntimeError` catch."""

import functools

from torch.distributed import DistBackendError

from flodl_py.errors import ConfigError, DeadlineError, FlodlError


class UnsupportedError(ConfigError, NotImplementedError):
    """torch.distributed has this, and the backend does not."""


def unsupported(what: str, instead: str) -> UnsupportedError:
    return UnsupportedError(f"The flodl backend does not support {what}. {instead}")


def mistake(message: str) -> Exception:
    return for_torch(ConfigError(message))


def timed_out(what: str, seconds: float) -> DeadlineError:
    return DeadlineError(
        f"{what} did not end within the timeout of {seconds:g} s. Check that the other ranks make "
        "the matching call, or give a longer timeout."
    )


def for_torch(error: Exception) -> Exception:
    if not isinstance(error, FlodlError) or isinstance(error, RuntimeError):
        return error
    kind: type = type(error)
    twin = _twin_of(kind)(*error.args)
    return twin.with_traceback(error.__traceback__)


@functools.cache
def _twin_of(kind: type[Exception]) -> type[Exception]:
    namespace = {"__module__": kind.__module__, "__reduce__": lambda error: (kind, error.args)}
    return type(kind.__name__, (kind, DistBackendError), namespace)
