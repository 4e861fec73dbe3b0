"""When two histories of one run meet, the one with more work wins, and the other is kept."""

from collections.abc import Mapping
from typing import Protocol, TypeVar

from msgspec.structs import replace

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.saving import save_on_own_disk
from flodl_py._protocol.histories import History, branched
from flodl_py._protocol.records import Outcome


class _Status(Protocol):
    @property
    def current(self) -> bool: ...
    @property
    def spec(self) -> int: ...
    @property
    def history(self) -> History: ...


S = TypeVar("S", bound=_Status)


def history_of(state: ReplicatedState) -> History:
    return History(
        state.lineage, state.finished, state.ledger.samples, state.windows, state.branches
    )


def claim(local: LocalState) -> History:
    """For a note in a roll call, which has room for only the last branch."""
    history = history_of(local.replicated)
    return replace(history, branches=history.branches[-1:])


def contenders(statuses: Mapping[int, S]) -> dict[int, S]:
    """The ranks to elect a donor from: the current ones, unless another has more work than they."""
    current = {rank: status for rank, status in statuses.items() if status.current}
    rivals = {
        rank: status
        for rank, status in statuses.items()
        if not current or any(_displaces(status, other) for other in current.values())
    }
    most = max((_work(status.history) for status in rivals.values()), default=None)
    return {rank: each for rank, each in rivals.items() if _work(each.history) == most} or current


def _work(history: History) -> tuple[bool, int]:
    return history.finished, history.samples or 0


def _displaces(rival: _Status, current: _Status) -> bool:
    theirs, ours = rival.history, current.history
    is_another = rival.spec == current.spec and theirs.branches != ours.branches
    return is_another and not ours.finished and _work(theirs) > _work(ours)


def branch_off(state: ReplicatedState, roll: Outcome) -> None:
    """On all ranks, as they go on from a donor that was not current: others may have, too."""
    state.branches = branched(state.branches, f"{roll.run}.{roll.number}", state.ledger.samples)


async def keep_if_displaced(local: LocalState, winner: ReplicatedState) -> None:
    """Before this rank takes up the `winner`."""
    ours, theirs = history_of(local.replicated), history_of(winner)
    if not (ours.is_part_of(theirs) or ours.branches == theirs.branches):
        fields = {"samples_here": ours.samples, "samples_there": theirs.samples}
        await a.Log("warning", "the run has two histories, and this rank's gives way", fields)
        await save_on_own_disk(local)
