"""What the relay knows of one local rank."""

from collections import deque
from dataclasses import dataclass, field

from flodl_py._base.limits import MAX_SUBGROUPS
from flodl_py._net.shared_memory import Segment
from flodl_py._protocol.actions import Action, Outbox, Peer
from flodl_py._protocol.messages import Direct, Offer, Quit, Taken
from flodl_py._protocol.records import WORLD, Failure, JoinRequest, SubgroupRef
from flodl_py._reduce.dtypes import Bytes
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


@dataclass
class Outgoing:
    """A direct message that has not been taken."""

    message: Direct
    payload: Bytes | None
    beats: int = 0  # since it was first sent


@dataclass
class PairEnd:
    """Of a subgroup of two, for its direct messages."""

    outgoing: Outgoing | None = None
    listens: bool = False
    taken: Taken | None = None  # the last message that this end got
    other_host: str | None = None
    failure: Failure | None = None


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
    keys: dict[bool, int | None] = field(default_factory=dict)  # of its ring, and of its result
    unanswered: int = 0  # `Add` messages
    lost_at: float | None = None  # set while something watches its process
    is_stopped: bool = False  # as the controller has been told
    subgroup: SubgroupRef | None = None  # set on a subgroup's session, with its parent's number
    subgroups: dict[int, "RankSession"] = field(default_factory=dict)  # by group
    quits: deque[Quit] = field(default_factory=lambda: deque(maxlen=MAX_SUBGROUPS))
    pair: PairEnd = field(default_factory=PairEnd)
    # By group, which the rank may not have entered yet.
    unread: dict[int, tuple[Direct, Bytes | None]] = field(default_factory=dict)

    @property
    def waits(self) -> bool:
        """For the relay, which then owes it heartbeats."""
        return bool(self.pending or self.rank is None or self.pair.outgoing or self.pair.listens)

    @property
    def group(self) -> int:
        return self.subgroup.group if self.subgroup else WORLD

    def share(self, segment: Segment, outbox: Outbox, *, is_ring: bool) -> None:
        """Before a message that names the segment."""
        if self.keys.get(is_ring) != segment.key:
            self.keys[is_ring] = segment.key
            outbox.append(ShareSegment(self.peer, segment))


class ShareSegment(Action):
    """Hand a rank the segment that a later message will name."""

    peer: Peer
    segment: Segment
