"""A list of arrays seen as one flat payload, without ever building that payload."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from flodl_py._base.limits import MIB
from flodl_py._reduce.dtypes import U8, Array, Bytes
from flodl_py._reduce.fold import all_finite
from flodl_py._reduce.layout import Layout, Spec


def copy_flat_range(source: Array, first: int, out: Array) -> None:
    """Copy `len(out)` elements from `first` on, in C order, whatever the source's strides."""
    if source.ndim <= 1 or source.flags.c_contiguous:
        np.copyto(out, source.reshape(-1)[first : first + len(out)], casting="unsafe")
        return
    row_size = math.prod(source.shape[1:])
    row, skip = divmod(first, row_size)
    if skip:
        head = min(row_size - skip, len(out))
        copy_flat_range(source[row], skip, out[:head])
        row, out = row + 1, out[head:]
    rows, tail = divmod(len(out), row_size)
    whole = source[row : row + rows]
    np.copyto(out[: rows * row_size].reshape(whole.shape), whole, casting="unsafe")
    if tail:
        copy_flat_range(source[row + rows], 0, out[rows * row_size :])


class Packed:
    """An array may be strided, and its dtype may differ from the one that the layout gives it."""

    def __init__(self, arrays: Sequence[Array], layout: Layout) -> None:
        self.arrays = arrays
        self.layout = layout
        self._raw: list[Bytes | None] = [
            array.ravel().view(U8) if array.flags.c_contiguous and array.dtype == dtype else None
            for array, (dtype, _) in zip(arrays, layout.specs, strict=True)
        ]

    @staticmethod
    def of(arrays: Sequence[Array]) -> "Packed":
        """End to end. They all have one dtype."""
        specs = [Spec(array.dtype.newbyteorder("="), array.shape) for array in arrays]
        return Packed(arrays, Layout(specs))

    def pieces(self, start: int, stop: int) -> Iterator[Bytes]:
        """These bytes of the payload, a piece for each array. Most are views, and not copies."""
        layout = self.layout
        stop = min(stop, layout.nbytes)  # an all-to-all's chunks span its longest payload
        position = bisect_right(layout.stops, start)
        while start < stop:
            index = layout.order[position]
            position += 1
            first, last = layout.spans[index]
            end = min(last, stop)
            if end == start:
                continue
            if (raw := self._raw[index]) is not None:
                yield raw[start - first : end - first]
            else:
                dtype = layout.specs[index].dtype
                values = np.empty((end - start) // dtype.itemsize, dtype)
                copy_flat_range(self.arrays[index], (start - first) // dtype.itemsize, values)
                yield values.view(U8)
            start = end

    def read(self, start: int, stop: int) -> Bytes:
        first, *rest = self.pieces(start, stop)
        return np.concatenate([first, *rest]) if rest else first

    def is_finite(self) -> bool:
        chunks = self.layout.chunks(MIB)
        return all(all_finite(self.read(start, stop).view(dtype)) for start, stop, dtype in chunks)

    def write(self, payload: Bytes) -> None:
        """Copy a whole payload into the arrays."""
        for index, (raw, (start, stop)) in enumerate(
            zip(self._raw, self.layout.spans, strict=True)
        ):
            if raw is not None:
                raw[:] = payload[start:stop]
            else:
                dtype, shape = self.layout.specs[index]
                self.arrays[index][...] = payload[start:stop].view(dtype).reshape(shape)
