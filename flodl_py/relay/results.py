"""The buffer that a round's result is gathered in, apart from every input."""

from collections.abc import Callable

import numpy as np

from flodl_py.wire.actions import Outbox
from flodl_py.wire.shared_memory import Segment


class ResultBuffer:
    """Reused from round to round, but never while a rank may still be reading it.

    A rank that is lost while it reads may only be stopped. It keeps the old buffer, intact.
    """

    def __init__(self, create_shared: Callable[[int], Segment], outbox: Outbox) -> None:
        self.readers: set[int] = set()  # seats
        self._create_shared = create_shared
        self._outbox = outbox
        self._segment: Segment | None = None
        self._unsharable_bytes = float("inf")

    def take(self, nbytes: int, *, shared: bool) -> Segment:
        """May raise MemoryError."""
        shared = shared and nbytes < self._unsharable_bytes
        old = self._segment
        if old and not self.readers and len(old.array) >= nbytes and (old.key or not shared):
            return old
        old = self._segment = None  # its pages may be needed for the new one
        self.readers = set()
        if shared:
            try:
                self._segment = self._create_shared(nbytes)
            except OSError as error:
                self.stop_sharing(nbytes, error)
        self._segment = self._segment or Segment(np.empty(nbytes, np.uint8))
        return self._segment

    def stop_sharing(self, nbytes: int, error: OSError) -> None:
        if self._unsharable_bytes == float("inf"):
            self._outbox.log(
                "warning",
                "shared memory is too small, so results go over the socket",
                why=error.strerror,
                hint="enlarge /dev/shm, for example with docker run --shm-size",
            )
        self._unsharable_bytes = min(self._unsharable_bytes, nbytes)
        self._segment = None
