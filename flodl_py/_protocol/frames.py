"""A frame is protected records: two lengths, a message, and a payload unless that is small."""

import operator
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import msgspec
import numpy as np

from flodl_py._base.limits import KIB, MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES
from flodl_py._protocol.control_messages import Request
from flodl_py._protocol.messages import Message
from flodl_py._protocol.parsing import Buffer, Parser
from flodl_py._protocol.record_protection import TAG_BYTES, RecordProtection
from flodl_py._reduce.dtypes import U8, Bytes
from flodl_py.errors import ProtocolError


def _kinds(base: type[Message]) -> Iterator[type[Message]]:
    for kind in base.__subclasses__():
        yield from _kinds(kind) if kind is Request else (kind,)


MESSAGES = tuple(_kinds(Message))
# A record of their own, so a false length is caught before anything waits or allocates for it.
_LENGTHS = struct.Struct("<II")
_LENGTHS_RECORD_BYTES = _LENGTHS.size + TAG_BYTES
_ENCLOSED_BYTES = 4 * KIB  # of a payload that shares its message's record
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(reduce(operator.or_, MESSAGES)).decode


@dataclass
class Framing:
    outgoing: RecordProtection
    incoming: RecordProtection

    def encode(self, message: Message, payload: Bytes | None = None) -> list[Buffer]:
        """The buffers to write. They may refer to `payload`, which must not change until sent."""
        body, wrap = _encode(message), self.outgoing.wrap
        size = 0 if payload is None else len(payload)
        lengths = wrap(_LENGTHS.pack(len(body), size))
        if payload is not None and size > _ENCLOSED_BYTES:
            return [b"".join(lengths + wrap(body)), *wrap(payload.data)]
        return [b"".join(lengths + wrap(body if payload is None else body + payload.tobytes()))]

    def read(self) -> Parser[tuple[Message, Bytes | None]]:
        unwrap = self.incoming.unwrap
        body_size, size = _LENGTHS.unpack(unwrap((yield _LENGTHS_RECORD_BYTES)))
        if body_size > MAX_MESSAGE_BYTES or size > MAX_PAYLOAD_BYTES:
            raise ProtocolError(
                f"A frame declares a {body_size}-byte message and a {size}-byte payload, but the "
                f"limits are {MAX_MESSAGE_BYTES} and {MAX_PAYLOAD_BYTES}."
            )
        is_enclosed = size <= _ENCLOSED_BYTES
        body = unwrap((yield body_size + size * is_enclosed + TAG_BYTES))
        try:
            message: Message = _decode(body[:body_size])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"A message is malformed: {error}.") from None
        if not size:
            return message, None
        if is_enclosed:
            return message, np.frombuffer(bytearray(body[body_size:]), U8)
        record = yield np.empty(size + TAG_BYTES, U8).data
        return message, np.frombuffer(unwrap(record), U8)
