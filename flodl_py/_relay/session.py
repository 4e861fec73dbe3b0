"""What the relay knows of one local rank."""

from collections import deque
from dataclasses import dataclass, field

from flodl_py._base.limits import MAX_SUBGROUPS
from flodl_py._net.shared_memory import Segment
from flodl_py._protocol.actions import Action, Peer
from flodl_py._protocol.messages import Offer, Quit
from flodl_py._protocol.records import WORLD, JoinRequest, SubgroupRef
from flodl_py._relay.block_queue import BlockQueue


@dataclass
class Pending:
    """An offer that has had no answer yet."""

    offer: Offer
    queue: BlockQueue
    reported: bool = False  # to the controller, over the current link

    @property
    def number(self) -> int:
        return self.offer.contribution.number


@dataclass(eq=False)
class RankSession:
    number: int
    peer: Peer
    request: JoinRequest
    can_map: bool  # shared memory
    attached_at: float
    rank: int | None = None  # once it is admitted
    pending: Pending | None = None
    sitting_out: bool = False
    ring_key: int | None = None  # of the segments that it has been handed
    result_key: int | None = None
    unanswered: int = 0  # `Add` messages
    lost_at: float | None = None  # set while something watches its process
    is_stopped: bool = False  # as the controller has been told
    subgroup: SubgroupRef | None = None  # set on a subgroup's session, with its parent's number
    subgroups: dict[int, "RankSession"] = field(default_factory=dict)  # by group
    quits: deque[Quit] = field(default_factory=lambda: deque(maxlen=MAX_SUBGROUPS))

    @property
    def group(self) -> int:
        return self.subgroup.group if self.subgroup else WORLD


class ShareSegment(Action):
    """Hand a rank the segment that a later message will name."""

    peer: Peer
    segment: Segment
