"""Opening files, with every way that can fail put into words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import TypeAlias

from flodl_py._base.textfile import decode_text
from flodl_py.errors import ConfigError

PathLike: TypeAlias = str | os.PathLike[str]

MAX_METADATA_BYTES = 100_000_000  # the format's limit for a header; it suits an index or a plan too
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself; run `git lfs pull`"


def as_path(path: PathLike, error: type[ConfigError]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise error(f"expected a path, not {path!r:.80}")
    return Path(path)


@contextmanager
def opened(path: Path, error: type[ConfigError]) -> Iterator[FileIO]:
    """Open unbuffered, and raise `error` for any failure to open or read."""
    try:
        with FileIO(path) as file:
            yield file
    except OSError as cause:
        raise error(f"{path}: cannot be read: {cause.strerror}") from None


def read_text(path: Path, error: type[ConfigError]) -> str:
    """The text of a file as editors save it: any byte-order mark, any line ending."""
    data = bytearray()
    with opened(path, error) as file:
        while block := file.read(1 << 20):
            data += block
            if len(data) > MAX_METADATA_BYTES:
                raise error(f"{path}: expected a text file of at most {MAX_METADATA_BYTES:,} bytes")
    if data.startswith(LFS_POINTER):
        raise error(f"{path}: {LFS_ADVICE}")
    try:
        return decode_text(data)
    except UnicodeDecodeError as cause:
        line, encoding = cause.object.count(b"\n", 0, cause.start) + 1, cause.encoding
        raise error(f"{path}: line {line} is not {encoding} text; save the file as UTF-8") from None
