"""The header of one safetensors file: a u64 length, then JSON that says where each tensor lies.

The safetensors package does not expose those offsets, which bounded reads need, and its errors do
not say which tensor a damaged file has lost.
"""

import math
import os
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import ml_dtypes
import msgspec
import numpy as np

from flodl_py.placement._errors import CheckpointError
from flodl_py.placement._files import LFS_ADVICE, LFS_POINTER, MAX_METADATA_BYTES, opened
from flodl_py.placement._placements import Shape

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}

_LENGTH_BYTES = 8
_MAX_AXES = 64  # numpy's limit
_MAX_ELEMENTS = 1 << 59  # numpy sizes even an empty array's other axes, in bytes, as an int64

JSON_ERRORS = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)

FileVersion: TypeAlias = tuple[int, int, int]
_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Natural, ...], msgspec.Meta(max_length=_MAX_AXES)]
    data_offsets: tuple[_Natural, _Natural]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as its file's header describes it."""

    name: str
    dtype_code: str
    shape: Shape
    nbytes: int
    path: Path
    offset: int
    file_version: FileVersion

    @property
    def dtype(self) -> np.dtype[Any]:
        # Refused only on use, so that the file's other tensors can still be loaded.
        if self.dtype_code not in DTYPES:
            raise CheckpointError(
                f"{self.path}: tensor {self.name!r} has dtype {self.dtype_code!r}, which cannot be "
                "read into numpy; omit it, or store its packed bytes as U8"
            )
        return DTYPES[self.dtype_code]


def file_version(file: FileIO) -> FileVersion:
    """Changes when the file is replaced or rewritten, after which its offsets mean nothing."""
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors in stored order, once they are known to fill it exactly."""
    with opened(path, CheckpointError) as file:
        version = file_version(file)
        _, file_bytes, _ = version
        header_bytes = _header_length(path, os.pread(file.fileno(), 64, 0), file_bytes)
        entries = _decode(path, os.pread(file.fileno(), header_bytes, _LENGTH_BYTES))

    data_start = _LENGTH_BYTES + header_bytes
    tensors = {}
    filled = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if fault := _entry_fault(entry, filled):
            raise CheckpointError(f"{path}: tensor {name!r} {fault}; the header is damaged")
        start, filled = entry.data_offsets
        tensors[name] = StoredTensor(
            name, entry.dtype, entry.shape, filled - start, path, data_start + start, version
        )
    _check_length(path, tensors, data_start + filled, file_bytes)
    return tensors


def _header_length(path: Path, head: bytes, file_bytes: int) -> int:
    if len(head) < _LENGTH_BYTES:
        raise CheckpointError(f"{path}: is cut off after {len(head)} bytes; fetch it again")
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    if length > MAX_METADATA_BYTES or head[_LENGTH_BYTES:].lstrip()[:1] not in (b"{", b""):
        raise CheckpointError(f"{path}: {_identify(head)}")
    if _LENGTH_BYTES + length > file_bytes:
        raise CheckpointError(
            f"{path}: is cut off after {file_bytes:,} bytes, inside its header of {length:,}; "
            "fetch it again"
        )
    return length


def _identify(head: bytes) -> str:
    """Name the files that are most often mistaken for a checkpoint."""
    if head.startswith(LFS_POINTER):
        return LFS_ADVICE
    if head.startswith((b"PK\x03\x04", b"\x80\x02")):
        return "is a zip or pickle file, as torch.save writes; convert it to safetensors"
    if head.startswith(b"GGUF"):
        return "is a GGUF file; convert it to safetensors"
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "is a web page, not a safetensors file; check the address that it came from"
    return f"is not a safetensors file: it starts with {head[:16]!r}"


def _decode(path: Path, header: bytes) -> dict[str, _HeaderEntry]:
    try:
        fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
    except JSON_ERRORS as cause:
        raise CheckpointError(f"{path}: the header is damaged: {cause}") from None
    fields.pop("__metadata__", None)
    entries = {}
    for name, field in fields.items():
        try:
            entries[name] = msgspec.json.decode(field, type=_HeaderEntry)
        except JSON_ERRORS as cause:
            raise CheckpointError(f"{path}: tensor {name!r} has a damaged entry: {cause}") from None
    return entries


def _entry_fault(entry: _HeaderEntry, expected_start: int) -> str | None:
    start, end = entry.data_offsets
    if start != expected_start or end < start:
        return f"lies at bytes {start}:{end}, but the data before it ends at {expected_start}"
    if math.prod(size or 1 for size in entry.shape) > _MAX_ELEMENTS:
        return f"has the impossible shape {entry.shape}"
    if entry.dtype in DTYPES:
        needed = math.prod(entry.shape) * DTYPES[entry.dtype].itemsize
        if needed != end - start:
            return f"has {end - start:,} bytes, but {entry.dtype} {entry.shape} takes {needed:,}"
    return None


def _check_length(path: Path, tensors: dict[str, StoredTensor], expected: int, actual: int) -> None:
    if actual > expected:
        raise CheckpointError(
            f"{path}: has {actual:,} bytes, but its tensors end at {expected:,}; fetch it again"
        )
    if actual < expected:
        first_lost = next(name for name, t in tensors.items() if t.offset + t.nbytes > actual)
        raise CheckpointError(
            f"{path}: is cut off in tensor {first_lost!r}, after {actual:,} of {expected:,} bytes; "
            "fetch it again"
        )
