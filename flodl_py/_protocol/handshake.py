"""The mutual proof of the salt that opens every native connection, and the keys it yields."""

import secrets
import struct
from collections.abc import Callable
from enum import IntEnum
from hmac import compare_digest

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flodl_py._base.salt import Salt
from flodl_py._protocol.frames import Framing
from flodl_py._protocol.parsing import Parser, read
from flodl_py._protocol.record_protection import KEY_BYTES, Encrypted, Signed
from flodl_py.errors import AuthenticationError, ProtocolError

MAGIC = b"FLPY"
VERSION = 5
_GREETING = struct.Struct("<HB?24s")  # version, service, encrypt, nonce; it follows the magic
_PROOF_BYTES = 32
_REFUSED = bytes(_PROOF_BYTES)


class Service(IntEnum):
    CONTROLLER = 1
    RELAY = 2
    PEER = 3  # a relay, to other relays


class _Keys:
    """All derived from the salt and both greetings, so none serves on another connection."""

    def __init__(self, salt: Salt, dialer: bytes, listener: bytes) -> None:
        derive = HKDF(SHA256(), 4 * KEY_BYTES, salt=dialer + listener, info=b"flodl-py session")
        material = derive.derive(salt.secret)
        self.dialer_proof, self.listener_proof, to_listener, to_dialer = (
            material[start : start + KEY_BYTES] for start in range(0, len(material), KEY_BYTES)
        )
        encrypt = _GREETING.unpack(dialer)[2] or _GREETING.unpack(listener)[2]
        protection = Encrypted if encrypt else Signed
        self.to_listener, self.to_dialer = protection(to_listener), protection(to_dialer)


def _greeting(service: Service, loopback: bool) -> bytes:
    encrypt = service is not Service.RELAY or not loopback
    return _GREETING.pack(VERSION, service, encrypt, secrets.token_bytes(24))


def _read_greeting(magic: bytes) -> Parser[bytes]:
    if magic != MAGIC:
        raise ProtocolError(
            f"Expected a flodl-py peer, but it began with {magic!r}. Check the address and port."
        )
    return bytes((yield from read(_GREETING.size)))


def _check_greeting(greeting: bytes, service: Service) -> None:
    version, their_service, _, _ = _GREETING.unpack(greeting)
    if version != VERSION:
        raise ProtocolError(
            f"Expected protocol version {VERSION}, but the peer speaks {version}. "
            "Install the same flodl-py release on every machine."
        )
    if their_service != service and Service.PEER in (service, their_service):
        raise ProtocolError(
            "A relay's address for other relays (--peer-listen, --advertise) is mixed up with "
            "another address."
        )
    if their_service != service:
        raise ProtocolError(
            "The controller's and the relay's addresses are mixed up: ranks dial their relay "
            "(FLODL_RELAY), and relays dial the controller (--controller)."
        )


def _wrong_salt(peer: str) -> AuthenticationError:
    return AuthenticationError(
        f"The {peer} holds a different salt. Set FLODL_SALT or FLODL_SALT_FILE to the "
        "controller's salt on every machine, or paste a new line from `flodl invite`."
    )


def dial(
    send: Callable[[bytes], None], salt: Salt, service: Service, *, loopback: bool
) -> Parser[Framing]:
    ours = _greeting(service, loopback)
    send(MAGIC + ours)
    theirs = yield from _read_greeting(bytes((yield from read(len(MAGIC)))))
    _check_greeting(theirs, service)
    keys = _Keys(salt, ours, theirs)
    send(keys.dialer_proof)
    if not compare_digest((yield from read(_PROOF_BYTES)), keys.listener_proof):
        raise _wrong_salt(service.name.lower())
    return Framing(outgoing=keys.to_listener, incoming=keys.to_dialer)


def accept(
    send: Callable[[bytes], None],
    salt: Salt,
    service: Service,
    magic: bytes,
    *,
    loopback: bool,
    stands_by: bool = False,
) -> Parser[Framing]:
    """The listener's side, once it has read `magic`. The dialer proves itself first."""
    theirs = yield from _read_greeting(magic)
    if stands_by and _GREETING.unpack(theirs)[1] == Service.CONTROLLER:
        service = Service.CONTROLLER
    ours = _greeting(service, loopback)
    send(MAGIC + ours)  # before the check, so that the peer can name a mismatch too
    _check_greeting(theirs, service)
    keys = _Keys(salt, theirs, ours)
    if not compare_digest((yield from read(_PROOF_BYTES)), keys.dialer_proof):
        send(_REFUSED)
        raise _wrong_salt("peer")
    send(keys.listener_proof)
    return Framing(outgoing=keys.to_dialer, incoming=keys.to_listener)
