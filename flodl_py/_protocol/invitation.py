"""Trading an invitation's code for the salt, on the controller's port and in one round trip.

The guest sends a fresh public key, and the controller seals the salt to it. Each message carries a
MAC under the code, which never crosses. A code is too long to guess from a recording, and one that
leaks after its use opens no recording, since the guest's private key is gone.
"""

import base64
import hmac
import re
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from flodl_py._base.salt import SALT_BYTES, Salt
from flodl_py._protocol.parsing import Parser, read
from flodl_py.errors import AuthenticationError, ConfigError, ProtocolError

MAGIC = b"FLI1"
LIFETIME_S = 600
MAX_INVITATIONS = 256  # that are open, and that are remembered at all
_CODE_BYTES = 15  # 120 bits, which are 24 characters of base 32
_KEY_BYTES = _MAC_BYTES = 32
_SEALED_BYTES = _KEY_BYTES + SALT_BYTES + 16  # with the sender's key and a tag
_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)


class Verdict(IntEnum):
    GRANTED = 0
    UNKNOWN = 1
    USED = 2
    EXPIRED = 3


_REFUSALS: dict[int, str] = {
    Verdict.UNKNOWN: "The controller does not know this code: it is mistyped, or the controller "
    "has restarted since.",
    Verdict.USED: "This code has been used, and each works once. Whoever used it has the salt.",
    Verdict.EXPIRED: f"This code has expired, since each lasts {LIFETIME_S // 60} minutes.",
}


def parse_code(text: str) -> bytes:
    """In any case, with whatever punctuation a chat adds, and with 0 and 1 misread for o and l."""
    letters = re.sub(r"[\W_]", "", text)
    if not re.fullmatch(r"[A-Za-z0-7]{24}", letters):
        found = len(letters) if len(letters) != 24 else "other characters"
        raise ConfigError(
            f"A code has 24 letters and digits up to 7, but this one has {found}. Paste the whole "
            "line that `flodl invite` printed."
        )
    return base64.b32decode(letters, casefold=True, map01="L")


def _mac(code: bytes, purpose: bytes, data: bytes) -> bytes:
    return hmac.digest(code, MAGIC + purpose + data, "sha256")


def redeem(send: Callable[[bytes], None], code: bytes) -> Parser[Salt]:
    """The guest's side."""
    key = X25519PrivateKey.generate()
    public = key.public_key().public_bytes_raw()
    send(MAGIC + public + _mac(code, b"request", public))
    *magic, verdict = yield from read(len(MAGIC) + 1)
    if bytes(magic) != MAGIC or verdict > max(Verdict):
        raise ProtocolError("What answers is no flodl-py controller. Check the address and port.")
    if verdict != Verdict.GRANTED:
        raise AuthenticationError(f"{_REFUSALS[verdict]} Run `flodl invite` for a new one.")
    grant = bytes((yield from read(_SEALED_BYTES + _MAC_BYTES)))
    sealed, mac = grant[:_SEALED_BYTES], grant[_SEALED_BYTES:]
    if not hmac.compare_digest(mac, _mac(code, b"grant", public + sealed)):
        raise AuthenticationError(
            "The answer was altered on the way, or does not come from the controller that made "
            "this code. Nothing was stored."
        )
    return Salt(_HPKE.decrypt(sealed, key, MAGIC))


@dataclass
class _Invitation:
    code: bytes = field(repr=False)
    expires_at: float
    is_used: bool = False

    def verdict(self, now: float) -> Verdict:
        if self.is_used:
            return Verdict.USED
        return Verdict.GRANTED if now < self.expires_at else Verdict.EXPIRED


class Invitations:
    """The controller's side. They are only in memory, so no restart revives a used one."""

    def __init__(self, salt: Salt, clock: Callable[[], float]) -> None:
        self._salt = salt
        self._clock = clock
        self._issued: deque[_Invitation] = deque()

    def issue(self) -> str:
        now = self._clock()
        if len(self._issued) == MAX_INVITATIONS:
            spent = [each for each in self._issued if each.verdict(now) is not Verdict.GRANTED]
            if not spent:
                raise ConfigError(
                    f"{MAX_INVITATIONS} codes are open, which is the limit. Use one, or wait for "
                    "it to expire."
                )
            self._issued.remove(spent[0])
        self._issued.append(_Invitation(code := secrets.token_bytes(_CODE_BYTES), now + LIFETIME_S))
        return "-".join(re.findall(".{6}", base64.b32encode(code).decode().lower()))

    def answer(self, send: Callable[[bytes], None]) -> Parser[Verdict]:
        """Once the magic has been read."""
        request = bytes((yield from read(_KEY_BYTES + _MAC_BYTES)))
        public, mac = request[:_KEY_BYTES], request[_KEY_BYTES:]
        verdict, grant = Verdict.UNKNOWN, b""
        for invitation in self._issued:
            if hmac.compare_digest(mac, _mac(invitation.code, b"request", public)):
                if (verdict := invitation.verdict(self._clock())) is Verdict.GRANTED:
                    invitation.is_used = True
                    guest = X25519PublicKey.from_public_bytes(public)
                    sealed = _HPKE.encrypt(self._salt.secret, guest, MAGIC)
                    grant = sealed + _mac(invitation.code, b"grant", public + sealed)
                break
        send(MAGIC + bytes([verdict]) + grant)
        return verdict
