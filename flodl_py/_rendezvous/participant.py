"""Ranks that share only a key-value store learn who is on which host, and agree on a salt.

Rank 0 leads. The others hand in a card, and each gets its orders back.
"""

import contextlib
import hashlib
import os
import secrets
import socket
import time
from functools import partial
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import Salt
from flodl_py._protocol.records import Failure
from flodl_py._rendezvous.typed_store import Board
from flodl_py.errors import AuthenticationError, ConfigError, DeadlineError, FlodlError

_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
_HPKE_INFO = b"flodl salt"
_SEAL_VERSION = 2  # a note that names none is of version 1


class Card(msgspec.Struct):
    host: str  # the same for ranks that can share a relay
    address: str | None  # from which it reaches the store
    public_key: bytes
    salt_digest: str | None  # of the salt that it was given
    speaks: bool  # it will connect, and so counts in the controller's world size
    seal_version: int = 1


class Site(msgspec.Struct):
    """Where the controller is."""

    host: str
    port: int
    hosts_the_store: bool  # then the name by which a rank reaches that works too, even through NAT
    world_size: int
    alone: bool


class Orders(msgspec.Struct):
    meeting: str
    site: Site | None = None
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
    parts = [socket.gethostname(), str(os.geteuid())]
    try:
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/net").readlink()))
    except OSError:
        parts.append(secrets.token_hex(8))  # a relay of its own is never wrong
    return hashlib.sha256(" ".join(parts).encode(errors="replace")).hexdigest()


class Attendee:
    def __init__(
        self, board: Board, rank: int, address: str | None, salt: Salt | None, *, speaks: bool
    ) -> None:
        self._board = board
        self._rank = rank
        self._key = X25519PrivateKey.generate()
        self._own_salt = salt
        digest = hashlib.sha256(b"flodl meeting" + salt.secret).hexdigest()[:16] if salt else None
        public_key = self._key.public_key().public_bytes_raw()
        self._card = Card(host_identity(), address, public_key, digest, speaks, _SEAL_VERSION)
        self.meeting = ""

    def collect_cards(self, size: int) -> list[Card]:
        """For rank 0. A fresh name keeps out the cards of ranks from before a restart."""
        self.meeting = secrets.token_hex(8)
        self._board.post("meeting", self.meeting)
        return [self._card, *(self._card_of(rank) for rank in range(1, size))]

    def agree_on_salt(self, cards: list[Card]) -> Salt:
        for rank, card in enumerate(cards):
            if card.salt_digest != self._card.salt_digest:
                if card.salt_digest and self._card.salt_digest:
                    found = f"Ranks 0 and {rank} have different salts"
                else:
                    found = f"Only one of ranks 0 and {rank} has a salt"
                advice = "Set the same FLODL_SALT or FLODL_SALT_FILE on every host, or on none."
                raise ConfigError(f"{found}. {advice}")
            if self._own_salt is None:
                _check_seal_version(card.seal_version, rank, 0)
        return self._own_salt or Salt.generate()

    def refuse(self, cards: list[Card], error: FlodlError) -> None:
        """For rank 0, so that every rank raises the error and none waits."""
        for card in cards[1:]:
            self._board.post(card.public_key.hex(), Orders(self.meeting, refusal=Failure.of(error)))
        self._see_off(cards)

    def give_orders(self, cards: list[Card], site: Site, salt: Salt) -> None:
        """For rank 0. A new salt is sealed for each rank, so reading the store does not show it."""
        for card in cards[1:]:
            orders = Orders(self.meeting, site, card.host == self._card.host)
            if self._own_salt is None:
                theirs = X25519PublicKey.from_public_bytes(card.public_key)
                orders.sealed_salt = _HPKE.encrypt(salt.secret, theirs, _HPKE_INFO)
                orders.seal_version = _SEAL_VERSION
            self._board.post(card.public_key.hex(), orders)
        self._see_off(cards)

    def _see_off(self, cards: list[Card]) -> None:
        """The store may be rank 0's own, and end as soon as it lets go."""
        until = time.monotonic() + Deadlines.from_environment().connect_s
        with contextlib.suppress(DeadlineError):
            for rank in range(1, len(cards)):
                look = partial(self._board.peek, f"{self.meeting}/left/{rank}", bool)
                self._board.wait(rank, look, until)

    def await_orders(self) -> tuple[Orders, Site, Salt]:
        orders = self._board.wait(0, self._hand_in_card)
        self._board.post(f"{orders.meeting}/left/{self._rank}", True)
        if orders.site is None:
            raise (orders.refusal or Failure("protocol", "Rank 0's orders are empty.")).error()
        if self._own_salt:
            return orders, orders.site, self._own_salt
        _check_seal_version(orders.seal_version, 0, self._rank)
        try:
            secret = _HPKE.decrypt(orders.sealed_salt, self._key, _HPKE_INFO)
        except InvalidTag:
            raise AuthenticationError(
                "The salt from rank 0 was altered in the store. Set FLODL_SALT on every host."
            ) from None
        return orders, orders.site, Salt(secret)

    def _card_of(self, rank: int) -> Card:
        return self._board.wait(rank, lambda: self._board.peek(f"{self.meeting}/{rank}", Card))

    def _hand_in_card(self) -> Orders | None:
        """The store may still name an earlier meeting, so the card follows each new name."""
        if orders := self._board.peek(self._card.public_key.hex(), Orders):
            return orders
        meeting = self._board.peek("meeting", str)
        if meeting and meeting != self.meeting:
            self.meeting = meeting
            self._board.post(f"{meeting}/{self._rank}", self._card)
        return None
