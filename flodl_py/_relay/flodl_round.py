"""A flodl frame as a native offer, and a native result as a flodl reply."""

import math
from collections.abc import Iterator

import numpy as np

from flodl_py._base.salt import Salt
from flodl_py._protocol import flodl_frames as frames
from flodl_py._protocol.messages import Offer
from flodl_py._protocol.parsing import Buffer
from flodl_py._protocol.records import WORLD, Call, Contribution
from flodl_py._reduce.codecs import convert
from flodl_py._reduce.dtypes import BF16, F32, U8, Array, Bytes
from flodl_py._reduce.layout import encode_schema, layout_of
from flodl_py._reduce.packing import Packed
from flodl_py.errors import ProtocolError


class FlodlRound:
    """A model frame is `average` on f32 tensors, and a control frame is their `sum`."""

    def __init__(self, head: frames.FrameHead, arrays: list[Array]) -> None:
        self._head = head
        dtypes = {tensor.dtype for tensor in head.tensors}
        schema = encode_schema((F32.name, tensor.shape) for tensor in head.tensors)
        self._layout = layout_of(schema)
        if head.kind is frames.RoundKind.MODEL:
            self._call = Call("average", schema, "bf16" if dtypes == {BF16} else "f32")
        elif BF16 in dtypes:
            raise ProtocolError("A control frame must be f32, but holds a bf16 tensor.")
        else:
            self._call = Call("sum", schema)
        weightless = head.kind is frames.RoundKind.MODEL and not head.weight
        self._idle = weightless and not any(array.any() for array in arrays)
        zeros = np.zeros((), F32)
        self.source = Packed(
            [
                np.broadcast_to(zeros, math.prod(tensor.shape)) if tensor.elided else array
                for tensor, array in zip(head.tensors, arrays, strict=True)
            ],
            self._layout,
        )

    def offer(self, number: int) -> Offer:
        contribution = Contribution(number, self._head.weight, not self._idle, premultiplied=True)
        return Offer(WORLD, self._call, contribution)

    def reply(
        self, result: Bytes | None, mass: float, version: int, salt: Salt
    ) -> Iterator[Buffer]:
        """Without a result, nothing was realized, and the reply is zeros."""
        elided = result is None and version >= 3
        tensors = [frames.TensorHead(t.dtype, t.shape, elided) for t in self._head.tensors]
        spans = self._layout.spans

        def pieces_of(index: int) -> Iterator[Buffer]:
            for start in range(spans[index].start, spans[index].stop, frames.PIECE_BYTES):
                stop = min(start + frames.PIECE_BYTES, spans[index].stop)
                values = np.zeros(stop - start, U8) if result is None else result[start:stop]
                yield convert(values.view(F32), tensors[index].dtype).view(U8).data

        head = frames.FrameHead(self._head.kind, mass, tensors)
        head.length()  # a reply that cannot be framed must fail here, not halfway out
        return frames.encode_frame(head, pieces_of, salt)
