"""One attempt's chunks as they pass between hosts: encoded, checked for size, and decoded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flodl_py._reduce.codecs import Codec, Plain, convert
from flodl_py._reduce.dtypes import BF16, F32, Array, Bytes, largest
from flodl_py._reduce.error_feedback import Residual
from flodl_py._reduce.fold import Fold, is_modest
from flodl_py._reduce.layout import Chunk
from flodl_py.errors import ProtocolError


@dataclass
class ChunkCodec:
    fold: Fold
    chunks: Sequence[Chunk]
    residual: Residual | None = None

    @np.errstate(all="ignore")
    def write_part(self, index: int, part: Array | None) -> Bytes | None:
        """A copy, since the part's slot may be reused before it is sent."""
        codec = self.fold.part_codec(self.chunks[index].dtype)
        if codec is None:
            return None if part is None else Plain(part.dtype).encode(part)
        if part is not None:
            unit = np.float32(self.fold.divisor)
            return self._round(codec, index, self._with_errors(index, part, unit), unit)
        if self.residual:
            self.residual.keep(index)
        return None

    @np.errstate(all="ignore")
    def round_result(self, index: int, mean: Array) -> Bytes:
        dtype, unit = self.chunks[index].dtype, np.float32(1)
        codec = self.fold.result_codec(dtype)
        assert codec
        mean = self._with_errors(index, mean, unit)
        if dtype != F32 or not is_modest(mean):  # rounding must not carry a mean out of range
            limit = largest(BF16 if self.fold.wire == "bf16" else dtype)
            mean.clip(-limit, limit, out=mean)
        return self._round(codec, index, mean, unit)

    def check_part(self, index: int, payload: Bytes | None, contributors: int) -> None:
        copies = contributors if self.fold.concatenates else min(contributors, 1)
        count = self._count(index) * copies
        _check(f"A part of chunk {index}", payload, self._part_codec(index), count)

    def read_part(self, index: int, payload: Bytes) -> Array:
        return self._part_codec(index).decode(payload, self._count(index))

    def read_result(self, index: int, payload: Bytes | None, copies: int) -> Array:
        fold, dtype = self.fold, self.chunks[index].dtype
        codec = fold.result_codec(dtype) or Plain(fold.input_dtype(dtype))
        _check(f"The result of chunk {index}", payload, codec, self._count(index) * copies)
        assert payload is not None
        return codec.decode(payload, self._count(index))

    def _part_codec(self, index: int) -> Codec:
        dtype = self.chunks[index].dtype
        return self.fold.part_codec(dtype) or Plain(self.fold.sum_dtype(dtype))

    def _count(self, index: int) -> int:
        chunk = self.chunks[index]
        return chunk.stop - chunk.start if self.fold.concatenates else chunk.elements

    def _with_errors(self, index: int, values: Array, unit: np.float32) -> Array:
        if not self.residual or (owed := self.residual.owed(index)) is None:
            return values
        if unit != 1:
            owed *= unit
        owed += values
        return owed

    def _round(self, codec: Codec, index: int, values: Array, unit: np.float32) -> Bytes:
        payload = codec.encode(values)
        if self.residual:
            errors = convert(codec.decode(payload, len(values)), F32)
            np.subtract(values, errors, out=errors)
            if unit != 1:
                errors /= unit
            if not is_modest(errors):  # they could overflow every later attempt
                errors[:] = 0
            self.residual.renew(index, errors)
        return payload


def _check(what: str, payload: Bytes | None, codec: Codec, count: int) -> None:
    if (size := 0 if payload is None else len(payload)) != (expected := codec.nbytes(count)):
        raise ProtocolError(f"{what} must be {expected} bytes, but is {size}.")
