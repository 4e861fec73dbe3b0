"""Copies tensors between safetensors files. The package would hold them all in memory."""

import json
import math
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

from flodl_py._base.limits import MIB

_LENGTH_BYTES = 8


class Slice(NamedTuple):
    """Where a tensor lies in an open file."""

    file: IO[bytes]
    start: int
    nbytes: int
    dtype: str
    shape: list[int]

    @property
    def itemsize(self) -> int:
        return self.nbytes // (math.prod(self.shape) or 1)


def slices_of(file: IO[bytes]) -> dict[str, Slice]:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    header: dict[str, Any] = json.loads(file.read(length))
    header.pop("__metadata__", None)
    slices = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        where = _LENGTH_BYTES + length + start
        slices[name] = Slice(file, where, stop - start, entry["dtype"], entry["shape"])
    return slices


def copy_tensors(tensors: Mapping[str, Slice], out: IO[bytes]) -> None:
    # The widest types first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    filled = 0
    for name, each in ordered:
        offsets = [filled, filled := filled + each.nbytes]
        header[name] = {"dtype": each.dtype, "shape": each.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    out.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for _, each in ordered:
        each.file.seek(each.start)
        for done in range(0, each.nbytes, MIB):
            out.write(each.file.read(min(MIB, each.nbytes - done)))
