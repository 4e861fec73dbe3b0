"""A run's name, which is also the name of a folder on the controller."""

import re
import shlex
from collections.abc import Sequence

from flodl_py._base.variables import variable
from flodl_py.errors import ConfigError

_DEFAULT = "default"
_MAX_BYTES = 200


def check_run_name(name: str, source: str = "--run or FLODL_RUN") -> str:
    if not re.fullmatch(r"\w[\w .+=,@-]*", name) or len(name.encode()) > _MAX_BYTES:
        raise ConfigError(
            f"A run's name must start with a letter or digit, hold only those, spaces and "
            f"_ . + = , @ -, and fit {_MAX_BYTES} bytes, but is {name!r}. Check {source}."
        )
    return name


def find_run_name(given: str | None = None) -> str:
    if given is None:
        given = variable("FLODL_RUN") or _DEFAULT
    return check_run_name(given)


def find_origin(run: str, given: str | None = None) -> str:
    """The run that `run` is to start from, as NAME or NAME:CHECKPOINT, or "" for none."""
    if given is None and not (given := variable("FLODL_FROM")):
        return ""
    if check_run_name(re.sub(r":[0-9]{1,9}$", "", given), "--from or FLODL_FROM") == run:
        raise ConfigError(
            f"The run {run!r} cannot start from itself. Give the new run a name of its own, with "
            "--run or FLODL_RUN."
        )
    return given


def from_flags(name: str) -> str:
    return f"--from {shlex.quote(name)} --run NEW"


def finished_error(name: str, path: str) -> ConfigError:
    return ConfigError(
        f"The run {name!r} has finished, and is never overwritten. Its checkpoint is {path}, for "
        f"`flodl export`. To train it further, give `{from_flags(name)}`, or FLODL_FROM and "
        "FLODL_RUN. To start afresh, give only a new name."
    )


def no_origin_error(name: str, others: Sequence[str]) -> ConfigError:
    held = f"holds {', '.join(map(repr, others))}" if others else "holds no run"
    return ConfigError(
        f"There is no checkpoint of a run {name!r} to start from. The state folder {held}. Check "
        "--from or FLODL_FROM, and --state."
    )
