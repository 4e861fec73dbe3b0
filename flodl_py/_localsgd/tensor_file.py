"""The head of a safetensors file. The package reads and writes only what is whole in memory."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from flodl_py._reduce.dtypes import DType
from flodl_py.placement._header import DTYPES

_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_DTYPES = DTYPES | {"C128": np.dtype("<c16")}  # which the format has no name for
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Span(NamedTuple):
    """Where a tensor's bytes lie."""

    dtype: DType
    shape: tuple[int, ...]
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def encode_head(
    tensors: Mapping[str, Span], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, list[str]]:
    """And the order in which the tensors must follow: the widest first, so that all are aligned."""
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    entries: dict[str, object] = {_METADATA: metadata} if metadata else {}
    filled = 0
    for name in order:
        span = tensors[name]
        offsets = filled, (filled := filled + span.nbytes)
        entries[name] = _Entry(_CODES[span.dtype], span.shape, offsets)
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, order


def decode_head(read: Callable[[int, int], bytes]) -> dict[str, Span]:
    """`read` takes an offset in the file and a count. The file's checksum must have matched."""
    length = int.from_bytes(read(0, _LENGTH_BYTES), "little")
    entries = msgspec.json.decode(read(_LENGTH_BYTES, length), type=dict[str, msgspec.Raw])
    entries.pop(_METADATA, None)
    decode, start = msgspec.json.Decoder(_Entry).decode, _LENGTH_BYTES + length
    return {
        name: Span(_DTYPES[entry.dtype], entry.shape, start + entry.data_offsets[0])
        for name, entry in zip(entries, map(decode, entries.values()), strict=True)
    }
