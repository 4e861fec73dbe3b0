"""The launcher's word on a rank that failed, which may never have joined to say so itself."""

import asyncio
import time

from flodl_py._base.salt import Salt
from flodl_py._net.address import parse_address
from flodl_py._net.failure_report import report_failure


class RankEnding:
    def __init__(self, rank: int, relay: str, salt: Salt) -> None:
        """As its process starts."""
        self._rank = rank
        self._relay = parse_address(relay, "FLODL_RELAY")
        self._salt = salt
        self._began = time.monotonic()
        self._last_line = b""

    def note_line(self, line: bytes) -> None:
        self._last_line = line

    async def report(self, status: int) -> None:
        if status > 0:  # one that a signal has killed is lost, and its last line says nothing
            last = self._last_line.decode(errors="replace").strip()
            line = f"exit status {status}" + f", after: {last}" * bool(last)
            age_s = time.monotonic() - self._began
            await asyncio.to_thread(
                report_failure, self._relay, self._salt, self._rank, line, age_s
            )
