"""Ranks as threads of one process, with faults on demand, for tests of distributed code."""

from flodl_py.testing._hub import Traffic
from flodl_py.testing._world import LocalWorld

__all__ = ["LocalWorld", "Traffic"]
