"""When a wait is worth another log line."""

_MAX_GAP_FACTOR = 6


class LogBackoff:
    """Due once a wait has lasted `first_s`, and then at gaps that grow to six times that."""

    def __init__(self, first_s: float) -> None:
        self._first_s = first_s
        self._said_at = float("-inf")

    def due(self, since: float, now: float) -> bool:
        last = max(self._said_at, since)
        gap_s = min(max(last - since, self._first_s), _MAX_GAP_FACTOR * self._first_s)
        if now - last < gap_s:
            return False
        self._said_at = now
        return True
