"""A list of arrays seen as one flat payload, without ever building that payload."""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from flodl_py.reduce.dtypes import U8, Array, Bytes
from flodl_py.reduce.layout import Layout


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

    def read(self, start: int, stop: int) -> Bytes:
        """These bytes of the payload: a view where they lie in one array as they are."""
        index = self.layout.order[bisect_right(self.layout.stops, start)]
        span, raw = self.layout.spans[index], self._raw[index]
        if raw is not None and stop <= span.stop:
            return raw[start - span.start : stop - span.start]
        out = np.empty(stop - start, U8)
        self.read_into(start, out)
        return out

    def read_into(self, start: int, out: Bytes) -> None:
        layout = self.layout
        position = bisect_right(layout.stops, start)
        done, size = 0, len(out)
        while done < size:
            index = layout.order[position]
            position += 1
            first, last = layout.spans[index]
            skip = start + done - first
            count = min(last - first - skip, size - done)
            if (raw := self._raw[index]) is not None:
                out[done : done + count] = raw[skip : skip + count]
            elif count:
                dtype = layout.specs[index].dtype
                target = out[done : done + count].view(dtype)
                copy_flat_range(self.arrays[index], skip // dtype.itemsize, target)
            done += count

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
