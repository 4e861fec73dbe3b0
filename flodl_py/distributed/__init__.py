"""Importing this registers the backend for `torch.distributed.init_process_group("flodl")`.

It has no public names.
"""

from flodl_py.distributed._registration import register as _register

__all__: list[str] = []

_register()
