"""The plans of a group's last rounds, by their calls, so that a repeated round needs no new one."""

from collections.abc import Mapping
from typing import NamedTuple

from flodl_py._base.limits import MAX_KNOWN_PLANS
from flodl_py._protocol.records import AttemptPlan, Call, Contribution


class _Known(NamedTuple):
    plan: AttemptPlan
    terms: dict[int, tuple[object, ...]]


class KnownPlans:
    def __init__(self) -> None:
        self._by_call: dict[Call, _Known] = {}

    def find(
        self, call: Call, offered: Mapping[int, Contribution], members: tuple[int, ...]
    ) -> AttemptPlan | None:
        """The plan of the last such call, if it had these members and such contributions."""
        known = self._by_call.get(call)
        if known and known.plan.outcome.members == members and known.terms == _terms(offered):
            return known.plan
        return None

    def keep(self, call: Call, offered: Mapping[int, Contribution], plan: AttemptPlan) -> None:
        self.forget(call)
        if not (plan.outcome.absent or plan.outcome.rejected):
            self._by_call[call] = _Known(plan, _terms(offered))
        if len(self._by_call) > MAX_KNOWN_PLANS:
            del self._by_call[next(iter(self._by_call))]

    def forget(self, call: Call) -> None:
        self._by_call.pop(call, None)

    def clear(self) -> None:
        self._by_call.clear()


def _terms(offered: Mapping[int, Contribution]) -> dict[int, tuple[object, ...]]:
    return {rank: each.terms for rank, each in offered.items()}
