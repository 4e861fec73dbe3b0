"""The session salt, the only secret. No error here repeats it."""

import os
import re
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from flodl_py._base.textfile import read_text
from flodl_py._base.variables import variable
from flodl_py.errors import ConfigError

SALT_BYTES = 16
_MAKE_ONE = "Make a salt with `openssl rand -hex 16`."


@dataclass(frozen=True)
class Salt:
    secret: bytes = field(repr=False)

    @staticmethod
    def generate() -> "Salt":
        return Salt(secrets.token_bytes(SALT_BYTES))


def parse_salt(value: str | bytes, source: str, advice: str = _MAKE_ONE) -> Salt:
    if isinstance(value, bytes | bytearray):
        if len(value) != SALT_BYTES:
            raise ConfigError(f"{source} must be {SALT_BYTES} bytes, but has {len(value)}.")
        return Salt(bytes(value))
    if not isinstance(value, str):
        raise ConfigError(f"{source} must be str or bytes, but is {type(value).__name__}.")
    digits = "".join(value.split())
    if not re.fullmatch(r"[0-9a-fA-F]{32}", digits):
        found = f"{len(digits)} characters" if len(digits) != 32 else "other characters"
        raise ConfigError(f"{source} must hold 32 hex digits, but has {found}. {advice}")
    return Salt(bytes.fromhex(digits))


def read_salt(path: Path, advice: str = _MAKE_ONE) -> Salt:
    return parse_salt(read_text(path, "salt file"), f"The salt file {path}", advice)


def find_salt(configured_file: Path | None = None) -> Salt | None:
    if digits := variable("FLODL_SALT"):
        return parse_salt(digits, "FLODL_SALT")
    path = variable("FLODL_SALT_FILE") or configured_file
    return read_salt(Path(path)) if path else None


def require_salt(given: str | bytes | None = None) -> Salt:
    salt = find_salt() if given is None else parse_salt(given, "salt")
    if salt is None:
        raise ConfigError(
            "No salt is set. Put the controller's salt in FLODL_SALT, or name a file that holds it "
            "in FLODL_SALT_FILE. If `flodl accept` has stored it, set FLODL_CONTROLLER."
        )
    return salt


def write_salt(path: Path, salt: Salt) -> None:
    """Whole or not at all, and for its owner alone. Raises OSError."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(descriptor, "w") as file:
        file.write(salt.secret.hex() + "\n")
        file.flush()
        os.fsync(descriptor)
    Path(draft).replace(path)


def read_or_create_salt(path: Path) -> Salt:
    try:
        if not path.exists():
            write_salt(path, Salt.generate())
    except OSError as error:
        raise ConfigError(
            f"Cannot write a new salt to {path}: {error.strerror}. Set FLODL_SALT instead."
        ) from None
    return read_salt(path)
