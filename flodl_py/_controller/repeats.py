"""Plans that relays repeat without waiting to be told, and the chunks that they send meanwhile.

A plan stands once two rounds of a call have had it. A relay whose ranks then offer the same again
begins at once, under an id that names the plan. The controller still plans every round. It gives
the attempt that id only if its plan is the same, and nothing has disturbed the relays' start.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from flodl_py._protocol.known_plans import KnownPlans
from flodl_py._protocol.messages import Part, Reduced
from flodl_py._protocol.records import BY_A_RELAY, AttemptPlan, Call, Contribution
from flodl_py._reduce.dtypes import Bytes


class Repeats:
    def __init__(self) -> None:
        self._known = KnownPlans()
        self._begun: set[int] = set()  # the bases on which relays have begun this round
        self._early: list[tuple[Part | Reduced, Bytes | None]] = []  # the windows bound them

    def note_begun(self, basis: int) -> None:
        self._begun.add(basis)

    def hold(self, message: Part | Reduced, payload: Bytes | None) -> None:
        if message.attempt.incarnation == BY_A_RELAY and message.attempt.attempt in self._begun:
            self._early.append((message, payload))

    def revise(
        self, call: Call, contributions: Mapping[int, Contribution], plan: AttemptPlan
    ) -> AttemptPlan:
        known = self._known.find(call, contributions, plan.outcome.members)
        if not (known and len(plan.shares) > 1 and plan.chunks() and plan.is_like(known)):
            return plan
        if self._begun != {known.basis}:
            return replace(plan, basis=known.basis or plan.id.number)
        begun = replace(plan.id, incarnation=BY_A_RELAY, attempt=known.basis)
        outcome = replace(plan.outcome, attempt=begun)
        return replace(plan, id=begun, outcome=outcome, basis=known.basis)

    def take_early(self) -> list[tuple[Part | Reduced, Bytes | None]]:
        """As an attempt starts or a round ends. No later attempt of the round can be a repeat."""
        early, self._early, self._begun = self._early, [], set()
        return early

    def keep(
        self, call: Call, contributions: Mapping[int, Contribution], plan: AttemptPlan
    ) -> None:
        self._known.keep(call, contributions, plan)

    def disturb(self) -> None:
        """A relay may have given up what it had begun, or chunks may have been lost."""
        self._known.clear()
