"""One direction of a connection: each record is bound to its key and its place in the stream."""

import hmac
from typing import Protocol

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from flodl_py._base.limits import GIB, KIB
from flodl_py._protocol.parsing import Buffer
from flodl_py.errors import AuthenticationError

TAG_BYTES = 16
KEY_BYTES = 32
_NONCE_BYTES = 12
_IN_PLACE_BYTES = 4 * KIB  # from here on, skipping a zero fill is worth a second call
_REKEY_BYTES = 64 * GIB  # well inside AES-GCM's bound on data under one key


class RecordProtection(Protocol):
    def wrap(self, data: Buffer) -> tuple[Buffer, ...]:
        """The record for `data`, `TAG_BYTES` longer. It may refer to `data` and not copy it."""

    def unwrap(self, record: memoryview) -> Buffer: ...


def _forged() -> AuthenticationError:
    return AuthenticationError(
        "A frame failed authentication: it was altered, replayed or reordered on the way, and "
        "was not used. Look for a proxy or faulty hardware on the path."
    )


class _Gcm:
    """AES-128-GCM with counter nonces."""

    def __init__(self, key: bytes, rekey_bytes: int = _REKEY_BYTES) -> None:
        self._key = key
        self._rekey_bytes = rekey_bytes
        self._count = 0
        self._rekey()

    def _rekey(self) -> None:
        self._key = hmac.digest(self._key, b"next key", "sha256")
        self._cipher = AESGCM(self._key[:16])
        self._bytes_left = self._rekey_bytes

    def _next_nonce(self, size: int) -> bytes:
        if self._bytes_left <= 0:
            self._rekey()
        self._bytes_left -= size
        self._count += 1
        return self._count.to_bytes(_NONCE_BYTES, "little")


class Signed(_Gcm):
    """For loopback: the tag alone (GMAC), so that a record is not copied."""

    def wrap(self, data: Buffer) -> tuple[Buffer, ...]:
        nonce = self._next_nonce(len(data))
        return data, self._cipher.encrypt(nonce, b"", data)

    def unwrap(self, record: memoryview) -> Buffer:
        data = record[:-TAG_BYTES]
        nonce = self._next_nonce(len(data))
        try:
            self._cipher.decrypt(nonce, record[-TAG_BYTES:], data)
        except InvalidTag:
            raise _forged() from None
        return data


class Encrypted(_Gcm):
    """Between hosts."""

    def wrap(self, data: Buffer) -> tuple[Buffer, ...]:
        nonce = self._next_nonce(len(data))
        if len(data) < _IN_PLACE_BYTES:
            return (self._cipher.encrypt(nonce, data, None),)
        record = np.empty(len(data) + TAG_BYTES, np.uint8).data
        self._cipher.encrypt_into(nonce, data, None, record)
        return (record,)

    def unwrap(self, record: memoryview) -> Buffer:
        size = len(record) - TAG_BYTES
        nonce = self._next_nonce(size)
        try:
            if size < _IN_PLACE_BYTES:
                return self._cipher.decrypt(nonce, record, None)
            data = np.empty(size, np.uint8).data
            self._cipher.decrypt_into(nonce, record, None, data)
        except InvalidTag:
            raise _forged() from None
        return data
