"""An attempt that has nothing to move, such as a barrier or a vote."""

from flodl_py._protocol.messages import Done
from flodl_py._protocol.records import Outcome
from flodl_py._relay.attempt import HostAttempt
from flodl_py._relay.session import RankSession


class NoPayload(HostAttempt):
    def done(self, session: RankSession, outcome: Outcome, segment: int | None) -> Done:
        return Done(outcome, spans=() if self.plan.call.op == "all_to_all" else None)
