"""Which frameworks a Trainer is made of."""

import sys
from typing import Any

from flodl_py._base.tested import TESTED, warn_if_untested


def warn_of_untested_frameworks(trainer: Any) -> None:
    kinds = (*type(trainer).__mro__, *type(trainer.model).__mro__)
    packages = {"accelerate"} | {kind.__module__.partition(".")[0] for kind in kinds}
    for name in sorted(packages & TESTED.keys()):
        warn_if_untested(name, sys.modules[name].__version__)
