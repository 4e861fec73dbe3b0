import random

import pytest

from flodl_py import AuthenticationError, FlodlError, ProtocolError
from flodl_py._base.salt import Salt
from flodl_py._protocol import handshake
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.parsing import read
from flodl_py._protocol.record_protection import Encrypted, Signed
from tests.harness.parsing import Parsed, mutations

SALT = Salt(bytes(range(16)))


class Side:
    def __init__(self, listens, salt=SALT, service=Service.RELAY, loopback=True):
        self.sent, self.error, self._heard = bytearray(), None, 0

        def accept():
            magic = bytes((yield from read(4)))
            return (
                yield from handshake.accept(
                    self.sent.extend, salt, service, magic, loopback=loopback
                )
            )

        dial = handshake.dial(self.sent.extend, salt, service, loopback=loopback)
        self.parsed = Parsed(accept() if listens else dial)

    def hear(self, stream):
        news, self._heard = bytes(stream[self._heard :]), len(stream)
        if self.error is None:
            try:
                self.parsed.feed(news)
            except FlodlError as error:
                self.error = error


def meet(dialer, listener):
    for _ in range(2):
        listener.hear(dialer.sent)
        dialer.hear(listener.sent)
    return dialer, listener


@pytest.mark.parametrize(
    ("service", "loopback", "protection"),
    [
        (Service.RELAY, True, Signed),
        (Service.RELAY, False, Encrypted),
        (Service.CONTROLLER, True, Encrypted),
    ],
)
def test_only_a_rank_on_loopback_goes_unencrypted(service, loopback, protection):
    dialer, listener = meet(Side(False, service=service), Side(True, SALT, service, loopback))
    ours, theirs = dialer.parsed.value, listener.parsed.value
    assert isinstance(ours.outgoing, protection)
    record = memoryview(b"".join(ours.outgoing.wrap(b"hello")))
    with pytest.raises(AuthenticationError):  # each direction has its own key
        ours.incoming.unwrap(record)
    assert theirs.incoming.unwrap(record) == b"hello"


def test_both_sides_learn_of_a_wrong_salt_and_the_listener_proves_nothing():
    dialer, listener = meet(Side(False, Salt(bytes(16))), Side(True))
    assert isinstance(dialer.error, AuthenticationError)
    assert isinstance(listener.error, AuthenticationError)
    assert listener.sent.endswith(bytes(32))
    assert SALT.secret not in dialer.sent + listener.sent


def test_both_sides_learn_that_a_rank_dialled_the_controller():
    for side in meet(Side(False), Side(True, service=Service.CONTROLLER)):
        assert isinstance(side.error, ProtocolError)
        assert "mixed up" in str(side.error)


def test_another_version_is_named_and_answered():
    greeting = Side(False).sent
    greeting[4] = 9
    listener = Side(True)
    listener.hear(greeting)
    assert "the peer speaks 9" in str(listener.error)
    assert listener.sent.startswith(b"FLPY\x05\x00")


@pytest.mark.parametrize("listens", [False, True])
def test_a_recorded_handshake_cannot_be_replayed_or_mutated_into_success(listens):
    recording = bytes(meet(Side(False), Side(True))[not listens].sent)
    for attempt in (recording, *mutations(recording, random.Random(1), 500)):
        side = Side(listens)
        side.hear(attempt)
        assert not side.parsed.done
