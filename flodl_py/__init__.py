"""Train one model across unequal, unreliable machines."""

from flodl_py.errors import ConfigError, FlodlError

__all__ = ["ConfigError", "FlodlError"]
