"""Ranks that share only a key-value store learn who is on which host, and agree on a salt.

Rank 0 leads. The others post their `RankInfo`, and each gets a `RendezvousResult` back.
"""

import contextlib
import hashlib
import os
import secrets
import socket
import time
from functools import partial

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import Salt
from flodl_py._net.process import namespace
from flodl_py._protocol.records import Failure
from flodl_py._rendezvous.typed_store import TypedStore
from flodl_py.errors import AuthenticationError, ConfigError, DeadlineError, FlodlError

_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
_HPKE_INFO = b"flodl salt"
_SEAL_VERSION = 2  # a note that names none is of version 1


class RankInfo(msgspec.Struct):
    host: str  # the same for ranks that can share a relay
    address: str | None  # from which it reaches the store
    public_key: bytes
    salt_digest: str | None  # of the salt that it was given
    connects: bool = msgspec.field(name="speaks")  # so it counts in the controller's world size
    seal_version: int = 1


class ControllerEndpoint(msgspec.Struct):
    """Where the controller is."""

    host: str
    port: int
    hosts_the_store: bool  # then the name by which a rank reaches that works too, even through NAT
    world_size: int
    alone: bool


class RendezvousResult(msgspec.Struct, rename={"rendezvous_id": "meeting", "endpoint": "site"}):
    rendezvous_id: str
    endpoint: ControllerEndpoint | None = None
    beside_the_controller: bool = False
    sealed_salt: bytes = b""
    seal_version: int = 1
    refusal: Failure | None = None


def _check_seal_version(theirs: int, their_rank: int, own_rank: int) -> None:
    if theirs != _SEAL_VERSION:
        raise ConfigError(
            f"Rank {their_rank} uses version {theirs} of the salt's exchange, but rank {own_rank} "
            f"uses version {_SEAL_VERSION}. Install the same version of flodl-py everywhere."
        )


def host_identity() -> str:
    """Ranks share a relay if they share a loopback interface and a user."""
    network = namespace("net") or secrets.token_hex(8)  # a relay of its own is never wrong
    parts = [socket.gethostname(), str(os.geteuid()), network]
    return hashlib.sha256(" ".join(parts).encode(errors="replace")).hexdigest()


class Participant:
    def __init__(
        self,
        store: TypedStore,
        rank: int,
        address: str | None,
        salt: Salt | None,
        *,
        connects: bool,
    ) -> None:
        self._store = store
        self._rank = rank
        self._key = X25519PrivateKey.generate()
        self._own_salt = salt
        digest = hashlib.sha256(b"flodl meeting" + salt.secret).hexdigest()[:16] if salt else None
        public_key = self._key.public_key().public_bytes_raw()
        self._info = RankInfo(host_identity(), address, public_key, digest, connects, _SEAL_VERSION)
        self.rendezvous_id = ""

    def collect_infos(self, size: int) -> list[RankInfo]:
        """For rank 0. A fresh name keeps out what ranks posted before a restart."""
        self.rendezvous_id = secrets.token_hex(8)
        self._store.post("meeting", self.rendezvous_id)
        return [self._info, *(self._info_of(rank) for rank in range(1, size))]

    def agree_on_salt(self, infos: list[RankInfo]) -> Salt:
        for rank, info in enumerate(infos):
            if info.salt_digest != self._info.salt_digest:
                if info.salt_digest and self._info.salt_digest:
                    found = f"Ranks 0 and {rank} have different salts"
                else:
                    found = f"Only one of ranks 0 and {rank} has a salt"
                advice = "Set the same FLODL_SALT or FLODL_SALT_FILE on every host, or on none."
                raise ConfigError(f"{found}. {advice}")
            if self._own_salt is None:
                _check_seal_version(info.seal_version, rank, 0)
        return self._own_salt or Salt.generate()

    def refuse(self, infos: list[RankInfo], error: FlodlError) -> None:
        """For rank 0, so that every rank raises the error and none waits."""
        result = RendezvousResult(self.rendezvous_id, refusal=Failure.of(error))
        for info in infos[1:]:
            self._store.post(info.public_key.hex(), result)
        self._await_readers(infos)

    def post_results(self, infos: list[RankInfo], endpoint: ControllerEndpoint, salt: Salt) -> None:
        """For rank 0. A new salt is sealed for each rank, so reading the store does not show it."""
        for info in infos[1:]:
            result = RendezvousResult(self.rendezvous_id, endpoint, info.host == self._info.host)
            if self._own_salt is None:
                theirs = X25519PublicKey.from_public_bytes(info.public_key)
                result.sealed_salt = _HPKE.encrypt(salt.secret, theirs, _HPKE_INFO)
                result.seal_version = _SEAL_VERSION
            self._store.post(info.public_key.hex(), result)
        self._await_readers(infos)

    def _await_readers(self, infos: list[RankInfo]) -> None:
        """The store may be rank 0's own, and end as soon as it lets go."""
        until = time.monotonic() + Deadlines.from_environment().connect_s
        with contextlib.suppress(DeadlineError):
            for rank in range(1, len(infos)):
                look = partial(self._store.peek, f"{self.rendezvous_id}/left/{rank}", bool)
                self._store.wait(rank, look, until)

    def await_result(self) -> tuple[RendezvousResult, ControllerEndpoint, Salt]:
        result = self._store.wait(0, self._post_info)
        self._store.post(f"{result.rendezvous_id}/left/{self._rank}", True)
        if result.endpoint is None:
            raise (result.refusal or Failure("protocol", "Rank 0's answer is empty.")).error()
        if self._own_salt:
            return result, result.endpoint, self._own_salt
        _check_seal_version(result.seal_version, 0, self._rank)
        try:
            secret = _HPKE.decrypt(result.sealed_salt, self._key, _HPKE_INFO)
        except InvalidTag:
            raise AuthenticationError(
                "The salt from rank 0 was altered in the store. Set FLODL_SALT on every host."
            ) from None
        return result, result.endpoint, Salt(secret)

    def _info_of(self, rank: int) -> RankInfo:
        key = f"{self.rendezvous_id}/{rank}"
        return self._store.wait(rank, partial(self._store.peek, key, RankInfo))

    def _post_info(self) -> RendezvousResult | None:
        """The store may still name an earlier rendezvous, so the info follows each new name."""
        if result := self._store.peek(self._info.public_key.hex(), RendezvousResult):
            return result
        rendezvous_id = self._store.peek("meeting", str)
        if rendezvous_id and rendezvous_id != self.rendezvous_id:
            self.rendezvous_id = rendezvous_id
            self._store.post(f"{rendezvous_id}/{self._rank}", self._info)
        return None
