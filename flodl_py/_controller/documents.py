"""The JSON files that the controller stores: each has a format, a version and a checksum."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from flodl_py.errors import ConfigError

T = TypeVar("T")


class _Header(msgspec.Struct):
    format: str
    version: int


class _File(_Header):
    sha256: str  # of `state`, byte for byte
    state: msgspec.Raw


def sync_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Format(Generic[T]):
    name: str
    version: int  # that is written; the earlier ones are read as the same `kind`
    kind: type[T]
    description: str

    def write(self, path: Path, value: T) -> None:
        state = msgspec.json.encode(value)
        file = _File(self.name, self.version, hashlib.sha256(state).hexdigest(), msgspec.Raw(state))
        with path.open("wb") as out:
            out.write(msgspec.json.encode(file) + b"\n")
            out.flush()
            os.fsync(out.fileno())

    def read(self, path: Path, advice: str) -> T | None:
        """None if there is no such file."""
        try:
            data = path.read_bytes()
            header = msgspec.json.decode(data, type=_Header)
            if header.format != self.name:
                fault = f"has the format {header.format!r}, not {self.name!r}"
            elif not 1 <= header.version <= self.version:
                fault = f"has version {header.version}, but this flodl-py reads up to version "
                fault += str(self.version)
            else:
                file = msgspec.json.decode(data, type=_File)
                if hashlib.sha256(file.state).hexdigest() == file.sha256:
                    return msgspec.json.decode(file.state, type=self.kind)
                fault = "is damaged: its checksum does not match"
        except FileNotFoundError:
            return None
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            fault = f"is cut off or is not {self.description} ({error})"
        raise ConfigError(f"{path} {fault}. It was left as it is. {advice}")
