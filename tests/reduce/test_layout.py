import contextlib
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from flodl_py import ConfigError
from flodl_py._reduce.layout import encode_schema, layout_of
from flodl_py._reduce.packing import Packed
from tests.harness.parsing import mutations


@st.composite
def odd_arrays(draw):
    dtype = draw(st.sampled_from(["u1", "i2", "f4", "i8", "c16"]))
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    return array[(*(slice(None, None, draw(st.sampled_from([1, 2, -1]))) for _ in shape), ...)]


@given(st.lists(odd_arrays(), max_size=5), st.sampled_from([16, 64, 1024]))
def test_chunks_carry_any_arrays_there_and_back(arrays, chunk_bytes):
    layout = layout_of(encode_schema((array.dtype.name, array.shape) for array in arrays))
    chunks = list(layout.chunks(chunk_bytes))
    for start, stop, dtype in chunks:
        assert start % dtype.itemsize == stop % dtype.itemsize == 0
        assert (start - layout.lanes[dtype].start) % chunk_bytes == 0 < stop - start <= chunk_bytes
    payload = b"".join(Packed(arrays, layout).read(start, stop) for start, stop, _ in chunks)
    assert [payload[start:stop] for start, stop in layout.spans] == [a.tobytes() for a in arrays]
    copies = [np.zeros_like(array) for array in arrays]
    Packed(copies, layout).write(np.frombuffer(payload, np.uint8))
    assert all(map(np.array_equal, arrays, copies))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([("float32", ())] * 65_537, "at most 65536 tensors"),
        ([("uint8", (2**36 + 1,))], "at most 64 GiB"),
        ([("object", (1,))], "not valid"),
        ([("uint8", (-1,))], "not valid"),
    ],
)
def test_limits_are_checked_from_the_schema_alone(tensors, cause):
    with pytest.raises(ConfigError, match=cause):
        layout_of(encode_schema(tensors))


def test_a_mangled_schema_is_refused_or_within_the_limits():
    schema = encode_schema([("float32", (300, 70_000)), ("bool", ())])
    for mutant in mutations(schema, random.Random(5), 3000):
        with contextlib.suppress(ConfigError):
            assert 0 <= layout_of(mutant).nbytes <= 64 << 30
