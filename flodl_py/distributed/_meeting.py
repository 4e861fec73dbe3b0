"""Ranks that share only a key-value store learn who is on which host, and agree on a salt.

Rank 0 leads. The others hand in a card, and each gets its orders back. No part needs torch.
"""

import hashlib
import os
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from flodl_py.errors import AuthenticationError, ConfigError, DeadlineError, ProtocolError
from flodl_py.wire.salt import Salt, find_salt

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.002, 0.25
_NONCE = bytes(12)  # each key seals one message


class Store(Protocol):
    def set(self, key: str, value: Any) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...


class Board:
    """A store that holds typed notes, and the time that there is to meet on it."""

    def __init__(self, store: Store, host: str | None, timeout_s: float) -> None:
        self.host = host  # where this rank reaches the store, if that is over the network
        self.timeout_s = timeout_s
        self.give_up = time.monotonic() + timeout_s
        self._store = store

    def post(self, key: str, note: object) -> None:
        self._store.set(f"flodl/{key}", msgspec.json.encode(note))

    def peek(self, key: str, kind: type[T]) -> T | None:
        if not self._store.check([f"flodl/{key}"]):
            return None
        try:
            return msgspec.json.decode(self._store.get(f"flodl/{key}"), type=kind)
        except msgspec.DecodeError as error:
            raise ProtocolError(
                f"Another rank's note in the store is unreadable: {error}. Install the same "
                "version of flodl-py everywhere."
            ) from None

    def wait(self, rank: int, look: Callable[[], T | None]) -> T:
        started = time.monotonic()
        while (found := look()) is None:
            if (now := time.monotonic()) > self.give_up:
                raise DeadlineError(
                    f"Rank {rank} did not answer within the timeout of {self.timeout_s:g} s. "
                    "Check that every rank has started."
                )
            time.sleep(min(_FIRST_PAUSE_S + (now - started) / 16, _LONGEST_PAUSE_S))
        return found


class Card(msgspec.Struct):
    host: str  # the same for ranks that can share a relay
    address: str | None  # from which it reaches the store
    public_key: bytes
    salt_digest: str | None  # of the salt in its environment


class Orders(msgspec.Struct):
    meeting: str
    starter: int = 0  # the rank that starts this host's relay
    controller_host: str | None = None  # None is the store's host, as each rank knows it
    controller_port: int = 0
    leader_key: bytes = b""
    sealed_salt: bytes = b""
    refusal: str | None = None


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
    def __init__(self, board: Board, rank: int, address: str | None) -> None:
        self._board = board
        self._rank = rank
        self._key = X25519PrivateKey.generate()
        self._own_salt = own = find_salt()
        digest = hashlib.sha256(b"flodl meeting" + own.secret).hexdigest()[:16] if own else None
        self._card = Card(
            host_identity(), address, self._key.public_key().public_bytes_raw(), digest
        )
        self.meeting = ""

    def collect_cards(self, size: int) -> list[Card]:
        """For rank 0. A fresh name keeps out the cards of ranks from before a restart."""
        self.meeting = secrets.token_hex(8)
        self._board.post("meeting", self.meeting)
        cards = [self._card, *(self._card_of(rank) for rank in range(1, size))]
        for rank, card in enumerate(cards):
            if card.salt_digest != self._card.salt_digest:
                if card.salt_digest and self._card.salt_digest:
                    found = f"Ranks 0 and {rank} have different salts"
                else:
                    found = f"Only one of ranks 0 and {rank} has a salt"
                advice = "Set the same FLODL_SALT or FLODL_SALT_FILE on every host, or on none."
                self.refuse(cards, f"{found}. {advice}")
        return cards

    def refuse(self, cards: list[Card], why: str) -> NoReturn:
        """For rank 0, so that every rank raises the error and none waits."""
        for card in cards[1:]:
            self._board.post(card.public_key.hex(), Orders(self.meeting, refusal=why))
        raise ConfigError(why)

    def give_orders(self, cards: list[Card], host: str | None, port: int) -> Salt:
        """For rank 0. A new salt is sealed for each rank, so reading the store does not show it."""
        salt = self._own_salt or Salt.generate()
        starters: dict[str, int] = {cards[0].host: 0}
        for rank, card in enumerate(cards[1:], 1):
            orders = Orders(self.meeting, starters.setdefault(card.host, rank), host, port)
            if self._own_salt is None:
                orders.leader_key = self._card.public_key
                orders.sealed_salt = self._box(card.public_key).encrypt(_NONCE, salt.secret, None)
            self._board.post(card.public_key.hex(), orders)
        return salt

    def await_orders(self) -> tuple[Orders, Salt]:
        orders = self._board.wait(0, self._hand_in_card)
        if orders.refusal:
            raise ConfigError(orders.refusal)
        if self._own_salt:
            return orders, self._own_salt
        try:
            secret = self._box(orders.leader_key).decrypt(_NONCE, orders.sealed_salt, None)
        except (InvalidTag, ValueError):
            raise AuthenticationError(
                "The salt from rank 0 was altered in the store. Set FLODL_SALT on every host."
            ) from None
        return orders, Salt(secret)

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

    def _box(self, their_key: bytes) -> AESGCM:
        shared = self._key.exchange(X25519PublicKey.from_public_bytes(their_key))
        return AESGCM(hashlib.sha256(b"flodl salt" + shared).digest())
