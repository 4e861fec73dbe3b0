"""A daemon's TOML file. Whatever is wrong with it is one line that names the key."""

import os
import tomllib
from pathlib import Path
from typing import TypeVar

import msgspec

from flodl_py._base.textfile import explain_toml_error, read_text
from flodl_py.errors import ConfigError


class ControllerFile(msgspec.Struct):
    world_size: int | None = None
    listen: str | None = None
    state: str | None = None
    max_wait: float | None = None
    checkpoint_every: float | None = None
    route: str | None = None
    status: str | None = None
    salt_file: str | None = None


class RelayFile(msgspec.Struct):
    controller: str | None = None
    listen: str | None = None
    name: str | None = None
    peer_listen: str | None = None
    advertise: str | None = None
    dial_only: bool = False
    state: str | None = None
    status: str | None = None
    salt_file: str | None = None


_File = TypeVar("_File", ControllerFile, RelayFile)


def load_config(path: Path | None, kind: type[_File]) -> _File:
    if path is None:
        return kind()
    table = _parse(path)
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if unknown := [key for key in values if key not in kind.__struct_fields__]:
        known = ", ".join(kind.__struct_fields__)
        raise ConfigError(f"{path} has the unknown key {unknown[0]!r}. The keys are {known}.")
    if empty := [key for key, value in values.items() if value == ""]:
        raise ConfigError(f"{path} leaves {empty[0]} empty. Give it a value, or remove the key.")
    if len(values) < len(table):
        raise ConfigError(f"{path} has one key twice, spelled with - and with _.")
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        cause = str(error).replace("`$.", "`").replace(" | null", "")
        raise ConfigError(f"{path} is not a valid config: {cause}.") from None


def _parse(path: Path) -> dict[str, object]:
    text = read_text(path, "config file")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause = explain_toml_error(text, error)
        raise ConfigError(f"{path} is not a valid config: {cause}") from None


def path_in(config: Path | None, key: str, text: str | None) -> Path | None:
    """Beside the file, so that it does not depend on where the daemon is started."""
    if not (config and text):
        return None
    try:
        if b"\0" not in os.fsencode(text):
            return config.parent / Path(text).expanduser()
    except (RuntimeError, UnicodeError):  # an unknown ~user, or not in this locale
        pass
    raise ConfigError(f"{key} in {config} is not a path on this machine: {text!r}.")
