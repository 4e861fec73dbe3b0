"""The caller's own steps, under the same agreement as an exchange."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Self, TypeVar

from flodl_py._client.group import Group
from flodl_py._client.votes import Beginning, FirstError, collect_votes, gone, settle
from flodl_py.errors import ConfigError, SchemaMismatchError

T = TypeVar("T")


class Agreement:
    """Runs steps so that they succeed on every rank or raise on every rank, and none hangs.

    A rank that fails raises its own first error. Every other raises `PeerFailedError` with the
    lowest failed `rank` and its `step`. The ranks' states may then differ, so every later `run`
    raises the same, until `set_up` succeeds. The group itself stays usable.

    `run` and `set_up` are collectives. KeyboardInterrupt or SystemExit in one closes the group.
    """

    def __init__(self, group: Group) -> None:
        if not isinstance(group, Group):
            raise ConfigError(
                f"An Agreement needs a Group from connect(), but got {type(group).__name__}."
            )
        self._group = group
        self._members = group.members
        self._first_error = FirstError(group.rank)
        self._recorded: Exception | None = None
        self._resources = ExitStack()

    def run(self, steps: Iterable[Callable[[], T]]) -> list[T]:
        """Call the steps in order, numbered from 0, and return their results.

        A step may call any collective of the group. It costs no round of its own: there is one
        vote before the first step and one after the last.
        """
        first_error, results = self._first_error, []

        def run_steps() -> None:
            if not isinstance(steps, Iterable):
                raise ConfigError(f"run takes an iterable of steps, not {type(steps).__name__}.")
            first_error.step = 0
            for step in steps:
                results.append(_checked(step)())
                if first_error.error:  # the step caught it, but the peers have been told
                    return
                first_error.step += 1
            first_error.step = None

        if lost := set(self._members).difference(self._group.members):
            first_error.fail(gone(min(lost), None).error())
        with self._call(first_error, stages=None):
            self._attempt(run_steps)
        return results

    def set_up(self, *stages: Callable[[ExitStack], object]) -> None:
        """Release what the last set-up took, forget any failure, and call the stages in order.

        A stage puts what it takes on the stack that it is given. None starts before all ranks have
        finished the one before. If one fails on any rank, every rank unwinds its stack.
        """

        def run_stage(number: int) -> None:
            self._first_error.step = number
            _checked(stages[number])(self._resources)

        with self._call(FirstError(self._group.rank), len(stages)):
            try:
                self._attempt(self.close)
                for number in range(len(stages)):
                    self._attempt(partial(run_stage, number))
            except BaseException:
                self.close()
                raise

    def record(self, error: Exception) -> None:
        """Keep an error that has no caller to go to, such as a background thread's.

        The next `run` or `set_up` raises it here and `PeerFailedError` elsewhere, before any step
        on any rank. The call after that runs as usual. Of several errors, the first is kept.
        """
        if not isinstance(error, Exception):
            raise ConfigError(f"record takes an exception, but got {type(error).__name__}.")
        if self._recorded is None:
            self._recorded = error

    def close(self) -> None:
        """Release what `set_up` took on this rank. The group stays open."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _call(self, first_error: FirstError, stages: int | None) -> Iterator[None]:
        group = self._group
        if group._first_error:
            raise ConfigError(
                "An Agreement cannot be called from a step on the same group. "
                "Call the inner steps directly: the outer agreement covers them."
            )
        with group._leaving_if_interrupted():
            self._begin(first_error, stages)
            first_error.step, self._members = None, group.members
            self._first_error = group._first_error = first_error
            try:
                yield
            finally:
                group._first_error = None

    def _begin(self, first_error: FirstError, stages: int | None) -> None:
        # No step has run when this vote fails, so a copy takes the error and nothing is poisoned.
        entry = FirstError(first_error.rank, None, first_error.error, first_error.complaint)
        if self._recorded is not None and not entry.error:
            entry.fail(self._recorded)
            self._recorded = None
        with self._group._lock:
            vote = Beginning(entry.complaint, stages)
            votes = collect_votes(self._group._runner, entry, vote, _name(stages))
        for rank, vote in sorted(votes.items()):
            if vote.stages != stages:
                raise SchemaMismatchError(
                    f"Rank {first_error.rank} called {_name(stages)}, but rank {rank} called "
                    f"{_name(vote.stages)}. Make every rank make the same calls."
                )

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self._first_error.fail(error)
        with self._group._lock:
            try:
                settle(self._group._runner, self._first_error, self._members)
            except Exception:
                self._group._count_subgroups_afresh()
                raise


def _name(stages: int | None) -> str:
    return "Agreement.run()" if stages is None else f"Agreement.set_up() with {stages} stages"


def _checked(step: T) -> T:
    if not callable(step):
        raise ConfigError(f"A step must be callable, but is {type(step).__name__}.")
    return step
