"""Small text files as people save them."""

import json
from pathlib import Path

from flodl_py._base.limits import MIB
from flodl_py.errors import ConfigError


def decode_text(data: bytes | bytearray) -> str:
    """UTF-8, 16 or 32, with any byte-order mark and line ending. May raise UnicodeDecodeError."""
    text = data.decode(json.detect_encoding(data))  # undocumented, so a test holds it to this
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MIB + 1)
        if len(data) > MIB:
            raise ConfigError(f"The {what} {path} is over 1 MiB. Is it the right file?")
        return decode_text(data)
    except OSError as error:
        raise ConfigError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"The {what} {path} is not text. Save it as UTF-8.") from None
