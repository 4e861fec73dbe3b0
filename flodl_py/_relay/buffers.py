"""The memory that a group's rounds run in: the ring of the host's fold, and the result."""

from collections.abc import Callable

import numpy as np

from flodl_py._net.shared_memory import Segment
from flodl_py._protocol.actions import Outbox


class SharedMemory:
    """The relay's source of it, and its one notice that there is too little."""

    def __init__(self, create: Callable[[int], Segment], outbox: Outbox) -> None:
        self.create = create
        self._outbox = outbox
        self._noticed = False

    def notice(self, error: OSError) -> None:
        if not self._noticed:
            self._noticed = True
            self._outbox.log(
                "warning",
                "cannot use shared memory, so payloads go over the socket",
                why=error.strerror,
                hint="enlarge /dev/shm, for example with docker run --shm-size",
            )


class Buffer:
    """Reused from attempt to attempt, but never while a rank may still be using it.

    A rank that is lost midway may only be stopped. It keeps the old buffer, which nobody else sees.
    """

    def __init__(self, memory: SharedMemory) -> None:
        self.readers: set[int] = set()  # sessions
        self.writers: set[int] = set()
        self._memory = memory
        self._segment: Segment | None = None
        self._unsharable_bytes = float("inf")

    def take(self, nbytes: int, *, shared: bool) -> Segment:
        """May raise MemoryError."""
        shared = shared and nbytes < self._unsharable_bytes
        old = self._segment
        is_free = not (self.readers or self.writers)
        if old and is_free and len(old.array) >= nbytes and (old.key or not shared):
            return old
        old = self._segment = None  # its pages may be needed for the new one
        self.readers, self.writers = set(), set()
        if shared:
            try:
                self._segment = self._memory.create(nbytes)
            except OSError as error:
                self.stop_sharing(nbytes, error)
        self._segment = self._segment or Segment(np.empty(nbytes, np.uint8))
        return self._segment

    def stop_sharing(self, nbytes: int, error: OSError) -> None:
        self._memory.notice(error)
        self._unsharable_bytes = min(self._unsharable_bytes, nbytes)
        self._segment = None
