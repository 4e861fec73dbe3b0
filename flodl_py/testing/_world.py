"""A world of threads, and the faults that a test can put in its way."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar, get_args

from flodl_py._base.arguments import check_choice, checked_number, checked_whole
from flodl_py._base.limits import MAX_RANKS
from flodl_py._client.fault_injector import Point
from flodl_py._client.group import Group
from flodl_py.errors import ConfigError, ConnectionLostError, DeadlineError, PeerFailedError
from flodl_py.testing._hub import Hub, Traffic

T = TypeVar("T")


class LocalWorld:
    """Ranks 0 to `size` - 1, each with a real `Group`, and with no daemon or socket.

    It behaves like one host. Each rank keeps its group from one `run` to the next.
    """

    def __init__(self, size: int, *, strict: bool = False, timeout_s: float = 60.0) -> None:
        if not 1 <= checked_whole(size, "size") <= MAX_RANKS:
            raise ConfigError(f"size must be from 1 to {MAX_RANKS}, but is {size}.")
        self._timeout_s = min(checked_number(timeout_s, "timeout_s"), threading.TIMEOUT_MAX)
        if self._timeout_s <= 0:
            raise ConfigError(f"timeout_s must be above 0, but is {timeout_s}.")
        self._hub = Hub(size, strict)
        self._groups = [Group(session) for session in self._hub.sessions]
        for group, session in zip(self._groups, self._hub.sessions, strict=True):
            group._runner.faults = session.faults

    @property
    def traffic(self) -> list[Traffic]:
        """The rounds of the latest `run` or `errors`, in order."""
        return list(self._hub.traffic)

    def run(self, function: Callable[[Group], T]) -> list[T]:
        """Call `function(group)` on every rank at once, and return the results by rank.

        If any raise, this raises the lowest rank's error that is not a mere consequence of another.
        """
        futures = self._call_everywhere(function)
        if errors := [error for future in futures if (error := future.exception())]:
            raise min(errors, key=lambda error: isinstance(error, PeerFailedError | DeadlineError))
        return [future.result() for future in futures]

    def errors(self, function: Callable[[Group], object]) -> list[BaseException | None]:
        """Like `run`, but returns what each rank raised, or None."""
        return [future.exception() for future in self._call_everywhere(function)]

    def inject(self, rank: int, at: Point, error: Exception | None = None, skip: int = 0) -> None:
        """Make `rank` fail once with `error`, after it has passed this point `skip` times.

        | `at`      | The place in an exchange                                        |
        |-----------|-----------------------------------------------------------------|
        | "start"   | Before the sizes are swapped                                    |
        | "reserve" | As the rank makes room, before the vote                         |
        | "chunk"   | When a chunk has arrived                                        |
        | "send"    | Its link dies as it sends a chunk                               |
        | "receive" | Its link dies once it has sent a chunk, before it gets its own  |
        """
        check_choice("at", at, get_args(Point))
        if checked_whole(skip, "skip") < 0:
            raise ConfigError(f"skip must be 0 or more, but is {skip}.")
        if error is None:
            kind = ConnectionLostError if at in ("send", "receive") else RuntimeError
            error = kind(f"A fault was injected at {at!r} on rank {rank}.")
        if not isinstance(error, Exception):
            raise ConfigError(f"error must be an exception, but is {error!r}.")
        self._hub.sessions[self._checked(rank)].faults.arm(at, error, skip)

    def cut(self, rank: int) -> None:
        """Kill this rank's link now. Its calls raise `ConnectionLostError`, and it is lost."""
        error = ConnectionLostError(f"The link of rank {rank} was cut.")
        self._hub.sessions[self._checked(rank)].end(error)

    def _checked(self, rank: int) -> int:
        if not 0 <= checked_whole(rank, "rank") < len(self._groups):
            raise ConfigError(f"rank must be from 0 to {len(self._groups) - 1}, but is {rank}.")
        return rank

    def _call_everywhere(self, function: Callable[[Group], T]) -> list[Future[T]]:
        hub = self._hub
        hub.traffic.clear()
        hub.idle.clear()
        futures = [Future[T]() for _ in self._groups]
        threads = [
            threading.Thread(
                target=self._call, args=(function, *pair), name=f"rank {rank}", daemon=True
            )
            for rank, pair in enumerate(zip(self._groups, futures, strict=True))
        ]
        try:
            for thread in threads:
                thread.start()
            late = wait(futures, self._timeout_s).not_done
            if ranks := [rank for rank, future in enumerate(futures) if future in late]:
                raise DeadlineError(
                    f"Ranks {ranks} were still running after {self._timeout_s:g} s, so every link "
                    "was cut. Look for a deadlock, or raise timeout_s."
                )
        except BaseException:
            for rank in range(len(futures)):
                self.cut(rank)
            raise
        for thread in threads:
            thread.join()
        return futures

    def _call(self, function: Callable[[Group], T], group: Group, future: Future[T]) -> None:
        try:
            future.set_result(function(group))
        except BaseException as error:
            future.set_exception(error)
        with self._hub.changed:
            self._hub.idle.add(group.rank)
            self._hub.changed.notify_all()
