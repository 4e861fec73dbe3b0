"""A run's name, which is also the name of a folder on the controller."""

import re

from flodl_py._base.variables import variable
from flodl_py.errors import ConfigError

_DEFAULT = "default"
_MAX_BYTES = 200


def check_run_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .+=,@-]*", name) or len(name.encode()) > _MAX_BYTES:
        raise ConfigError(
            f"A run's name must start with a letter or digit, hold only those, spaces and "
            f"_ . + = , @ -, and fit {_MAX_BYTES} bytes, but is {name!r}. Check --run or FLODL_RUN."
        )
    return name


def find_run_name(given: str | None = None) -> str:
    if given is None:
        given = variable("FLODL_RUN") or _DEFAULT
    return check_run_name(given)


def finished_error(name: str, path: str) -> ConfigError:
    return ConfigError(
        f"The run {name!r} has finished, and is never overwritten. Its checkpoint is {path}, for "
        "`flodl export`. To start another, give it a new name with --run or FLODL_RUN."
    )
