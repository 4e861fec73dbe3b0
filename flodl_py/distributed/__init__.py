"""Importing this registers the "flodl" backend of torch.distributed. It has no public names."""

from flodl_py.distributed._registration import register as _register

__all__: list[str] = []

_register()
