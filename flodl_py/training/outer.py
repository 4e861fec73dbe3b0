"""Only a path that older pickles name."""

from flodl_py import Nesterov, SlowMo

__all__ = ["Nesterov", "SlowMo"]
