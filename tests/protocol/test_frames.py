import contextlib
import random
import struct

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_py import AuthenticationError, ProtocolError
from flodl_py._protocol import messages as m
from flodl_py._protocol.frames import Framing
from flodl_py._protocol.parsing import Feeder
from flodl_py._protocol.record_protection import Encrypted, Signed
from flodl_py._protocol.records import AttemptId, Call, Contribution, Outcome
from tests.harness.parsing import Parsed, mutations

KEY = bytes(32)
ATTEMPT = AttemptId("run", 0, 1, 1, 1)
SAMPLES = [
    m.Offer(0, Call("average", b"\x90"), Contribution(1, 2.0, note=b"note")),
    m.Part(ATTEMPT, 3, "host"),
    m.Decided(Outcome("run", 0, 1, (0, 1), (1,), 2.0, notes={1: b"x"}, attempt=ATTEMPT)),
]
both_protections = pytest.mark.parametrize("protection", [Signed, Encrypted])


def framing(protection):
    return Framing(protection(KEY), protection(KEY))


def receiver(link):
    frames = []

    def parse():
        while True:
            message, payload = yield from link.read()
            frames.append((message, b"" if payload is None else payload.tobytes()))

    return Feeder(parse()), frames


def encode(link, message, payload=b""):
    return b"".join(link.encode(message, np.frombuffer(payload, np.uint8)))


@both_protections
@given(st.lists(st.sampled_from([0, 1, 4095, 4096, 8192, 70_000]), max_size=4), st.integers(0, 99))
def test_frames_survive_reads_of_any_size(protection, sizes, seed):
    rng, link = random.Random(seed), framing(protection)
    sent = [(rng.choice(SAMPLES), rng.randbytes(size)) for size in sizes]
    stream = memoryview(b"".join(encode(link, *frame) for frame in sent))
    feeder, frames = receiver(link)
    while stream:
        buffer = feeder.buffer()
        count = min(len(buffer), len(stream), rng.choice((1, 17, 5000, 100_000)))
        buffer[:count], stream = stream[:count], stream[count:]
        feeder.advance(count)
    assert frames == sent


@both_protections
def test_a_change_to_any_byte_is_caught_without_waiting_for_more(protection):
    frame = encode(framing(protection), SAMPLES[1], b"payload")
    for position in range(len(frame)):
        altered = bytearray(frame)
        altered[position] ^= 0x80
        with pytest.raises(AuthenticationError):
            Parsed(framing(protection).read()).feed(altered)


@both_protections
@pytest.mark.parametrize(
    "order", [(0, 0), (1, 0), (0, 2)], ids=["replayed", "reordered", "dropped"]
)
def test_a_frame_is_good_only_in_its_place(protection, order):
    link = framing(protection)
    sent = [encode(link, m.Heartbeat()) for _ in range(3)]
    feeder, frames = receiver(link)
    with pytest.raises(AuthenticationError):
        feeder.feed(b"".join(sent[index] for index in order))
    assert len(frames) < 2


@pytest.mark.parametrize("lengths", [(2**32 - 1, 0), (5, 2**31)])
def test_a_length_past_the_limit_is_refused_from_the_header_alone(lengths):
    link = framing(Signed)
    with pytest.raises(ProtocolError, match="the limits are"):
        Parsed(link.read()).feed(b"".join(link.outgoing.wrap(struct.pack("<II", *lengths))))


def test_keys_roll_over_in_step():
    sender, reader, stale = Encrypted(KEY, 10), Encrypted(KEY, 10), Encrypted(KEY)
    records = [memoryview(sender.wrap(b"twelve bytes")[0]) for _ in range(3)]
    assert [reader.unwrap(record) for record in records] == [b"twelve bytes"] * 3
    stale.unwrap(records[0])
    with pytest.raises(AuthenticationError):
        stale.unwrap(records[1])


def test_a_mangled_message_from_a_proved_peer_is_a_protocol_error_or_a_valid_message():
    rng, refused = random.Random(2), 0
    for sample in SAMPLES:
        for body in mutations(msgspec.msgpack.encode(sample), rng, 1500):
            link = framing(Signed)
            records = link.outgoing.wrap(struct.pack("<II", len(body), 0)) + link.outgoing.wrap(
                body
            )
            parsed = Parsed(link.read())
            with contextlib.suppress(ProtocolError):
                parsed.feed(b"".join(records))
                assert isinstance(parsed.value[0], m.Message)
            refused += not parsed.done
    assert refused > 2000
