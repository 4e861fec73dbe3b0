"""The owner of a chunk collects every host's part of it, folds them once, and forgets them."""

from collections.abc import Mapping, Sequence

import numpy as np

from flodl_py._reduce.chunk_codec import ChunkCodec
from flodl_py._reduce.dtypes import F32, U8, Array, Bytes
from flodl_py.errors import ProtocolError


class ChunkOwner:
    def __init__(self, chunk_codec: ChunkCodec, contributors: Mapping[str, int]) -> None:
        """`contributors` counts each host's contributing ranks, in the order of the fold."""
        self._chunk_codec = chunk_codec
        self._contributors = contributors
        self._parts: dict[int, dict[str, Bytes | None]] = {}

    def add(self, host: str, index: int, payload: Bytes | None) -> list[Array] | None:
        """All the chunk's parts in the order of the fold, or their sum, if this was the last."""
        chunk_codec, contributors = self._chunk_codec, self._contributors
        if host not in contributors or index >= len(chunk_codec.chunks):
            raise ProtocolError(f"A part of chunk {index} is not in the plan.")
        chunk_codec.check_part(index, payload, contributors[host])
        parts = self._parts.setdefault(index, {})
        parts[host] = payload
        if len(parts) < len(contributors):
            return None
        del self._parts[index]
        ordered = (parts[name] for name in contributors)
        decoded = (chunk_codec.read_part(index, part) for part in ordered if part is not None)
        if chunk_codec.fold.part_codec(chunk_codec.chunks[index].dtype) is None:
            return list(decoded)
        with np.errstate(all="ignore"):  # one at a time, since each grows up to a hundredfold
            return [chunk_codec.fold.combine(decoded, F32)]

    def finish(self, index: int, parts: Sequence[Array]) -> Bytes:
        """The chunk's result as it is sent. May raise SumOverflowError."""
        fold, dtype = self._chunk_codec.fold, self._chunk_codec.chunks[index].dtype
        count = sum(map(len, parts)) if fold.concatenates else len(parts[0])
        rounds = fold.result_codec(dtype) is not None
        result = np.empty(count, F32 if rounds else fold.input_dtype(dtype))
        fold.finish(parts, dtype, result)
        return self._chunk_codec.round_result(index, result) if rounds else result.view(U8)
