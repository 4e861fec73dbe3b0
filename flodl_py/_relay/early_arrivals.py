"""What reaches a host before its attempt can start: other relays' parts, and half of a start.

A plan that comes through other relays can be stale, or ahead of the controller's own messages. So
it is used only once the controller has named it, which keeps the order of the controller's link.
"""

from flodl_py._protocol.messages import Part
from flodl_py._protocol.records import AttemptId, AttemptPlan
from flodl_py._reduce.dtypes import Bytes


class EarlyArrivals:
    def __init__(self) -> None:
        self._parts: list[tuple[Part, Bytes | None]] = []  # of one attempt; its window bounds them
        self._plan: AttemptPlan | None = None
        self._expected: AttemptId | None = None
        self._expected_at = 0.0

    def keep_part(self, part: Part, payload: Bytes | None) -> None:
        if self._parts and self._parts[0][0].attempt < part.attempt:
            self._parts = []
        if not self._parts or self._parts[0][0].attempt == part.attempt:
            self._parts.append((part, payload))

    def take_parts(self) -> list[tuple[Part, Bytes | None]]:
        parts, self._parts = self._parts, []
        return parts

    def keep_plan(self, plan: AttemptPlan) -> None:
        if self._plan is None or plan.id > self._plan.id:
            self._plan = plan

    def expect(self, attempt: AttemptId | None, now: float = 0.0) -> None:
        self._expected, self._expected_at = attempt, now

    def named_plan(self) -> AttemptPlan | None:
        return self._plan if self._plan and self._plan.id == self._expected else None

    def overdue(self, before: float) -> AttemptId | None:
        """Once, the attempt whose plan has been awaited since then."""
        expected = self._expected if self._expected_at <= before else None
        if expected:
            self._expected_at = float("inf")
        return expected

    def forget_up_to(self, number: int) -> None:
        if self._expected and self._expected.number <= number:
            self._expected = None
        if self._parts and self._parts[0][0].attempt.number <= number:
            self._parts = []
