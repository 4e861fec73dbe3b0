"""The controller's side of one attempt: it sends the plan, and owns or forwards chunks."""

from flodl_py._controller.context import Context
from flodl_py._protocol.messages import Expect, Part, Reduced, Start
from flodl_py._protocol.planning import branches
from flodl_py._protocol.records import CONTROLLER, AttemptPlan, Call, Contribution
from flodl_py._reduce.dtypes import Bytes
from flodl_py._reduce.error_feedback import Feedback, Residual
from flodl_py._reduce.owner import ChunkOwner


class Attempt:
    def __init__(self, plan: AttemptPlan, context: Context) -> None:
        self.plan = plan
        self.offered: tuple[Call, dict[int, Contribution]] | None = None  # unless it was resumed
        self.residual: Residual | None = None
        self.holders: set[str] = set()
        self.broken = ""  # why it will not complete, unless it already has
        self._context = context
        self._owner: ChunkOwner | None = None
        self._slice_homes = plan.slice_homes()

    def start(self, feedback: Feedback) -> None:
        """May raise MemoryError, before any host has heard of it."""
        if CONTROLLER in self.plan.owners and self.plan.call.op != "all_to_all":
            chunk_codec = self.plan.chunk_codec(feedback)
            self._owner, self.residual = self.plan.chunk_owner(chunk_codec), chunk_codec.residual
        self._send_plan()

    def give_up(self, why: str) -> None:
        self.broken, self._owner = self.broken or why, None

    def take_chunk(self, message: Part | Reduced, payload: Bytes | None) -> None:
        """Fold it or pass it on. May raise SumOverflowError."""
        plan, index = self.plan, message.index
        if isinstance(message, Reduced):
            for host in plan.detoured:
                if host != plan.owner(index):
                    self._send_result(host, index, payload)
        elif self._owner is None:
            self._context.hosts.send(message.to or plan.owner(index), message, payload)
        elif parts := self._owner.add(message.host, index, payload):
            result = self._owner.finish(index, parts)
            for share in plan.shares:
                self._send_result(share.host, index, result)

    def _send_result(self, host: str, index: int, result: Bytes | None) -> None:
        homes = self._slice_homes
        is_needed = not homes or homes[index % len(homes)] == host
        self._context.hosts.send(host, Reduced(self.plan.id, index), result if is_needed else None)

    def _send_plan(self) -> None:
        """A plan grows with the hosts, so past a few of them the relays pass it on."""
        context, plan = self._context, self.plan
        hosts, fan_out = tuple(share.host for share in plan.shares), context.sizing.fan_out
        linked = context.router.interlinked(hosts) if len(hosts) > fan_out else ()
        untold = dict.fromkeys(hosts)
        for host, onward in branches(linked, fan_out):
            context.hosts.send(host, Start(plan, onward))
            del untold[host]
            for other in onward:
                context.hosts.send(other, Expect(plan.id))
                del untold[other]
        for host in untold:
            context.hosts.send(host, Start(plan))
