"""Small text files as people save them."""

import json
import re
import unicodedata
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


def explain_toml_error(text: str, error: Exception) -> str:
    """What tomllib says, and the likely cause. Never the line, which could hold a pasted salt."""
    place, lines = re.search(r"at line (\d+), column (\d+)", str(error)), text.split("\n")
    line = lines[int(place[1]) - 1 if place else -1]
    # Web pages and word processors put in spaces and quotes that look like the plain ones.
    if place and not (found := line[int(place[2]) - 1 :][:1]).isascii():
        name = unicodedata.name(found, "unknown character").lower()
        return f"{error}. It has U+{ord(found):04X} there ({name}), so type that part again."
    if line.lstrip().startswith("```"):
        return f"{error}. That line is a code fence from Markdown, so delete it."
    if key := re.match(r"\s*([\w-]+)\s*=", line):
        return f"{error}. Check {key[1]}: a name or an address goes in double quotes."
    return f"{error}."
