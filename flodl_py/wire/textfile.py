"""Small text files as people save them."""

import codecs
from pathlib import Path

from flodl_py._limits import MIB
from flodl_py.errors import ConfigError


def read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MIB + 1)
        if len(data) > MIB:
            raise ConfigError(f"The {what} {path} is over 1 MiB. Is it the right file?")
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"The {what} {path} is not text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
