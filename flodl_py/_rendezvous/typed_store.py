"""Typed notes in a key-value store, such as torch's."""

import math
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import msgspec

from flodl_py.errors import DeadlineError, ProtocolError

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.002, 0.25


class KeyValueStore(Protocol):
    def set(self, key: str, value: Any) -> None: ...
    def get(self, key: str) -> bytes: ...
    def check(self, keys: list[str]) -> bool: ...


class TypedStore:
    """A store that holds typed notes, and the time that there is to meet on it."""

    def __init__(self, store: KeyValueStore, host: str | None, timeout_s: float) -> None:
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

    def wait(self, rank: int, look: Callable[[], T | None], until: float = math.inf) -> T:
        started = time.monotonic()
        while (found := look()) is None:
            if (now := time.monotonic()) > min(self.give_up, until):
                raise DeadlineError(
                    f"Rank {rank} did not answer within the timeout of {self.timeout_s:g} s. "
                    "Check that every rank has started."
                )
            time.sleep(min(_FIRST_PAUSE_S + (now - started) / 16, _LONGEST_PAUSE_S))
        return found
