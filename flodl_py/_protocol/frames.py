"""A frame is three protected records: two lengths, a message, and its payload if it has one."""

import struct
from dataclasses import dataclass

import msgspec
import numpy as np

from flodl_py._base.limits import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES
from flodl_py._protocol.messages import AnyMessage, Message
from flodl_py._protocol.parsing import Buffer, Parser, read
from flodl_py._protocol.record_protection import TAG_BYTES, RecordProtection
from flodl_py._reduce.dtypes import Bytes
from flodl_py.errors import ProtocolError

# A record of their own, so a false length is caught before anything waits or allocates for it.
_LENGTHS = struct.Struct("<II")
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.Decoder(AnyMessage).decode


@dataclass
class Framing:
    outgoing: RecordProtection
    incoming: RecordProtection

    def encode(self, message: Message, payload: Bytes | None = None) -> list[Buffer]:
        """The buffers to write. They may refer to `payload`, which must not change until sent."""
        body = _encode(message)
        wrap = self.outgoing.wrap
        size = 0 if payload is None else len(payload)
        head = b"".join(wrap(_LENGTHS.pack(len(body), size)) + wrap(body))
        return [head, *wrap(payload.data)] if payload is not None and size else [head]

    def read(self) -> Parser[tuple[Message, Bytes | None]]:
        unwrap = self.incoming.unwrap
        body_size, size = _LENGTHS.unpack(unwrap((yield from read(_LENGTHS.size + TAG_BYTES))))
        if body_size > MAX_MESSAGE_BYTES or size > MAX_PAYLOAD_BYTES:
            raise ProtocolError(
                f"A frame declares a {body_size}-byte message and a {size}-byte payload, but the "
                f"limits are {MAX_MESSAGE_BYTES} and {MAX_PAYLOAD_BYTES}."
            )
        body = unwrap((yield from read(body_size + TAG_BYTES)))
        try:
            message: Message = _decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"A message is malformed: {error}.") from None
        if not size:
            return message, None
        record = np.empty(size + TAG_BYTES, np.uint8).data
        yield record
        return message, np.frombuffer(unwrap(record), np.uint8)
