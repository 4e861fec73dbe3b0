"""Environment variables, where a blank one counts as unset."""

import os

from flodl_py._base.arguments import check_choice
from flodl_py.errors import ConfigError


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def choice(name: str, choices: tuple[str, ...], default: str) -> str:
    check_choice(name, value := variable(name).lower() or default, choices)
    return value


def integer(name: str) -> int | None:
    text = variable(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"{name} must be a whole number, but is {text!r}.") from None
