import hmac
import random
import struct

import numpy as np
import pytest

from flodl_py import AuthenticationError, ConfigError, ProtocolError
from flodl_py._base.salt import Salt
from flodl_py._protocol.flodl_frames import (
    FrameHead,
    RoundKind,
    TensorHead,
    encode_frame,
    read_frame,
)
from flodl_py._protocol.parsing import read
from flodl_py._reduce.dtypes import BF16, F32
from tests.harness.parsing import Parsed, mutations

SALT = Salt(bytes(range(16)))
# Computed from flodl's published layout, and not captured from the Rust program.
VECTORS = {
    "two f32 tensors": (
        (2, RoundKind.MODEL, 3.0, [(F32, (2, 2), [1, -2, 0.5, 8]), (F32, (), [7])]),
        "49000000f1170df1020000000000000000000008400002020000000200000010000000000000000000803f"
        "000000c00000003f00000041000004000000000000000000e040b455964a53ecbb7c",
    ),
    "bf16 ties go to even": (
        (2, RoundKind.MODEL, 1.0, [(BF16, (3,), [1.00390625, 1.01171875, -3])]),
        "2d000000f1170df10100000000000000000000f03f0101030000000600000000000000803f823f40c057f8"
        "ab2a0fcd034a",
    ),
    "control with an empty tensor": (
        (2, RoundKind.CONTROL, 0.0, [(F32, (3,), [0, 257, 0]), (F32, (0, 4), [])]),
        "45000000f1170df1020000000100000000000000000001030000000c000000000000000000000000808043"
        "000000000002000000000400000000000000000000005bce926d51961d27",
    ),
    "no tensors": (
        (2, RoundKind.CONTROL, 0.0, []),
        "19000000f1170df100000000010000000000000000dabbdd59d453fea8",
    ),
    "zeros left out": (
        (3, RoundKind.MODEL, 0.0, [(F32, (2, 3), None)]),
        "2b000000f1170df101000000000000000000000000000202000000030000000000000000000000bc36c2c7"
        "d8bb421f",
    ),
}
VALID = bytes.fromhex(VECTORS["two f32 tensors"][1])


def parse(frame, version=2):
    def read_tensor(_, head, body):
        data = np.empty(head.nbytes, np.uint8)
        yield from body.fill(data)
        return data.view(head.dtype)

    def whole():
        (length,) = struct.unpack("<I", (yield from read(4)))
        return (yield from read_frame(length, SALT, version, read_tensor))

    parsed = Parsed(whole())
    parsed.feed(frame)
    return parsed.value


def signed(body, extra=0):
    tag = hmac.digest(SALT.secret, body, "sha256")[:8]
    return struct.pack("<I", len(body) + 8 + extra) + body + tag


@pytest.mark.parametrize("name", VECTORS)
def test_known_frames_encode_and_decode_to_the_byte(name):
    (version, kind, weight, tensors), expected = VECTORS[name]
    head = FrameHead(kind, weight, [TensorHead(d, s, values is None) for d, s, values in tensors])
    data = [np.array(values or [], F32).astype(dtype).tobytes() for dtype, _, values in tensors]
    assert b"".join(encode_frame(head, lambda i: [data[i]], SALT)).hex() == expected
    decoded_head, arrays = parse(bytes.fromhex(expected), version)
    assert decoded_head == head
    assert [array.tobytes() for array in arrays] == data


@pytest.mark.parametrize(
    ("offset", "patch", "cause"),
    [
        (0, b"\0", "magic"),
        (4, struct.pack("<I", 65_537), "at most 65536 tensors"),
        (8, b"\2", "kind"),
        (9, struct.pack("<d", -1), "weight"),
        (9, struct.pack("<d", np.nan), "weight"),
        (18, b"\xff", "255 dimensions"),
        (17, b"\7", "dtype"),
        (27, struct.pack("<Q", 12), "16 bytes, but declares 12"),
        (27, struct.pack("<Q", 0), "16 bytes, but declares 0"),
        (19, struct.pack("<IIQ", 2**20, 2**20, 2**42), "past its length"),
    ],
)
def test_a_well_signed_but_malformed_frame_names_its_fault(offset, patch, cause):
    body = bytearray(VALID[4:-8])
    body[offset : offset + len(patch)] = patch
    with pytest.raises(ProtocolError, match=cause):
        parse(signed(bytes(body)))


@pytest.mark.parametrize(("extra", "cause"), [(1, "1 bytes before"), (-1, "past its length")])
def test_the_body_must_fill_its_length_exactly(extra, cause):
    with pytest.raises(ProtocolError, match=cause):
        parse(signed(VALID[4:-8], extra))


def test_no_mutation_of_a_frame_is_accepted():
    refused = 0
    for mutant in mutations(VALID, random.Random(3), 4000):
        try:
            assert parse(mutant, 3) is None or mutant.startswith(VALID)
        except (ProtocolError, AuthenticationError):
            refused += 1
    assert refused > 3000


@pytest.mark.parametrize("shape", [(2**30,), (0, 2**32)])
def test_what_a_frame_cannot_express_is_refused(shape):
    with pytest.raises(ConfigError, match=r"4 GiB|u32"):
        FrameHead(RoundKind.MODEL, 1.0, [TensorHead(F32, shape)]).length()
