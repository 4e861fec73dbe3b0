"""The messages between ranks and daemons. docs/protocol.md shows the order they come in."""

from msgspec import Struct

from flodl_py._protocol.election import Leader, Mandate, Replica, Voter
from flodl_py._protocol.records import (
    AttemptId,
    AttemptPlan,
    Bandwidth,
    Call,
    Contribution,
    Count,
    Failure,
    JoinRequest,
    Name,
    Outcome,
    ProcessId,
    Rank,
    RoundSummary,
    SubgroupRef,
)
from flodl_py._reduce.fold import Fold
from flodl_py._reduce.ring import Turn


class Message(Struct, frozen=True, array_like=True, tag=True):
    pass


# On any connection


class Heartbeat(Message, frozen=True):
    unheard: bool = False  # from the controller, to a relay that has been silent for a while
    stalled: bool = False  # too few hosts confirm the controller's changes
    deposits: Count = 0  # how many checkpoints the controller has stored
    clock: float = 0.0  # from a relay: its own time, from which its lease is renewed


class Refused(Message, frozen=True):
    """The last message on a connection that is being closed, and why."""

    failure: Failure


class Leave(Message, frozen=True):
    clean: bool = True


# Between two daemons


class Probe(Message, frozen=True):
    """Answered at once by an `Echo`. That brings back any payload, to measure the link."""

    number: Count  # 0 only asks for a sign of life


class Echo(Message, frozen=True):
    number: Count


class Part(Message, frozen=True):
    """A host's fold of one chunk. Without a payload it only says that the host keeps up."""

    attempt: AttemptId
    index: Count
    host: Name
    to: Name | None = None  # in an all-to-all, where chunks have no owner


class Reduced(Message, frozen=True):
    attempt: AttemptId
    index: Count


class Start(Message, frozen=True):
    """From a relay, it counts only once the controller's `Expect` has named it too."""

    plan: AttemptPlan
    onward: tuple[Name, ...] = ()  # the hosts to which the receiver passes it on


class Greet(Message, frozen=True):
    """The first message in each direction between two relays."""

    host: Name
    to: Name


# Between the two ranks of a subgroup, through their relays and with no round


class Direct(Message, frozen=True):
    """A message, as its payload. It is sent again until it is `Taken`."""

    group: Count
    number: Count  # from 1
    to: Rank
    host: Name = ""  # of the sender


class Listen(Message, frozen=True):
    """From a rank. Answered by the next `Direct`."""


class Taken(Message, frozen=True):
    group: Count
    number: Count
    to: Rank
    host: Name  # of the receiver


class PeerGone(Message, frozen=True):
    """From the controller. It answers every later `Direct` or `Listen`."""

    group: Count
    failure: Failure


# From a rank to its relay


class Hello(Message, frozen=True):
    request: JoinRequest
    fd_receiver: Name | None = None  # where to send shared memory
    process: ProcessId | None = None
    subgroup: SubgroupRef | None = None


class ProxyHello(Message, frozen=True, tag="Vouch"):
    """Opens a connection whose heartbeats stand for a rank that the relay cannot see."""

    session: Count


class AskLastRound(Message, frozen=True):
    """On a connection of its own, since flodl's protocol cannot say. Answered by `LastRound`."""

    rank: Rank  # which speaks that protocol


class Offer(Message, frozen=True):
    group: Count
    call: Call
    contribution: Contribution
    eager: bool = True  # block 0 is in this frame, and more follow without being asked for


class Block(Message, frozen=True):
    """The next block of the payload."""

    sweep: Count
    index: Count


class Added(Message, frozen=True):
    """Answers the oldest `Add` that has had no answer."""

    finite: bool  # its own values
    overflow: bool = False  # of a sum that it has finished


class SitOut(Message, frozen=True):
    """Do not wait for this rank until its next offer. Passed on to the controller."""

    group: Count
    session: Count
    away: bool = True  # False takes it back


# From a relay to a rank


class Attached(Message, frozen=True):
    session: Count
    fd_sender: Name | None  # who will send shared memory, if any can be shared
    needs_proxy: bool


class LastRound(Message, frozen=True):
    ranks: tuple[Rank, ...]  # that took part


class Want(Message, frozen=True):
    """Send the blocks below `stop`. A new `sweep` starts again at block 0."""

    sweep: Count
    stop: Count


class Add(Message, frozen=True):
    """Add the chunks from `start` to `stop` into the host's fold, in shared memory."""

    segment: int
    fold: Fold
    turn: Turn
    chunk_bytes: int
    longest: Count  # of an all-to-all's payloads, which its chunks span; else 0
    start: Count
    stop: Count


class Result(Message, frozen=True):
    """A piece of a result that is not yet committed, for a rank without shared memory."""

    offset: Count
    total: Count


class Done(Message, frozen=True):
    outcome: Outcome
    order: tuple[Rank, ...] = ()  # whose payloads a gathered result holds
    nbytes: Count = 0
    segment: int | None = None  # None if the result was streamed
    offset: Count = 0  # in the segment
    spans: tuple[tuple[Rank, Count, Count], ...] | None = None  # who sent what, in an all-to-all


# From a relay to the controller


class Enter(Message, frozen=True):
    """The first of a subgroup's ranks to say so creates it."""

    subgroup: SubgroupRef


class Quit(Message, frozen=True):
    """The rank has left this subgroup, and may still be in the run."""

    group: Count
    session: Count
    clean: bool


class SessionReport(Struct, frozen=True, rename={"request": "claim"}):
    request: JoinRequest
    admitted: bool


class HostHello(Message, frozen=True):
    """All that the controller needs to take this host in, or back."""

    host: Name
    name: Name
    dial: Count  # of two connections from one host, the higher is current
    sessions: dict[int, SessionReport]
    left_cleanly: tuple[int, ...]
    outcomes: tuple[Outcome, ...]  # the last one heard in each group
    held: tuple[AttemptPlan, ...]
    address: Name | None = None  # at which other relays can dial it
    links: tuple[Name, ...] = ()
    bandwidth: Bandwidth | None = None
    subgroups: tuple[Enter | Quit, ...] = ()  # said again, in case the last link lost them
    voter: Voter | None = None
    stands_by: bool = False
    port: Count = 0  # from which it has dialled: a tunnel or a proxy dials from another
    clock: float = 0.0
    taken: tuple[Taken, ...] = ()  # the last word of each pair that has lately ended here


class Replicated(Message, frozen=True):
    index: Count


class Join(Message, frozen=True):
    session: Count
    request: JoinRequest


class Left(Message, frozen=True):
    session: Count
    clean: bool
    reason: str


class Stopped(Message, frozen=True):
    """Said at each heartbeat while a rank's process is stopped, and taken back when it runs."""

    session: Count
    still: bool
    stalls: tuple[AttemptId, ...] = ()  # those that wait for its payload


class Offers(Message, frozen=True):
    group: Count
    call: Call
    contributions: dict[int, Contribution]  # by session
    basis: Count = 0  # of the plan on which the relay has begun, if it has


class AskPlan(Message, frozen=True):
    """It has not come through the other relays. Answered by `Start`."""

    attempt: AttemptId


class LeasedRounds(Message, frozen=True):
    """Rounds that the relay has decided. It tells of them before it says anything else."""

    rounds: tuple[RoundSummary, ...]


class Linked(Message, frozen=True):
    """News of this relay's link to another. A loss may have cost chunks."""

    host: Name
    up: bool


class LinkMeasured(Message, frozen=True, tag="Sounded"):
    found: Bandwidth | None


class Held(Message, frozen=True):
    attempt: AttemptId


class Abort(Message, frozen=True):
    attempt: AttemptId
    rejected: tuple[Rank, ...] = ()
    overflow: bool = False


# From the controller to a relay


class Welcome(Message, frozen=True):
    world_size: Count
    max_wait_s: float | None


class Admitted(Message, frozen=True):
    """Passed on to the rank."""

    session: Count
    rank: Rank
    last: Outcome


class Dismiss(Message, frozen=True):
    session: Count
    failure: Failure


class Expect(Message, frozen=True):
    """Start this attempt, whose plan comes through other relays."""

    attempt: AttemptId


class RoundLease(Message, frozen=True):
    """The relay may decide these groups' rounds, and no others."""

    groups: tuple[Count, ...]
    since: float  # the last time that the relay has given, by its own clock


class Directory(Message, frozen=True):
    """Where other relays listen, or None for one that does not."""

    addresses: dict[str, Name | None]
    gone: tuple[Name, ...] = ()
    whole: bool = False


class MeasureLink(Message, frozen=True, tag="Sound"):
    """Measure this host's link, with these hosts at the other end. Answered by `LinkMeasured`."""

    helpers: tuple[Name, ...]


class Commit(Message, frozen=True):
    """To a host that holds the attempt's result, and so its outcome too."""

    attempt: AttemptId


class Decided(Message, frozen=True):
    """An outcome that the host does not hold."""

    outcome: Outcome


class Missed(Message, frozen=True):
    """Answers an offer for a round that went by without the rank. Passed on to it."""

    session: Count
    last: Outcome


class Replicate(Message, frozen=True):
    """Answered by `Replicated`, once the relay has stored it."""

    replica: Replica


# Between anyone who looks for the controller, and a controller or a standby


class Seek(Message, frozen=True):
    """Answered by `Located`. Only a relay fills it in."""

    voter: Voter | None = None
    is_orphaned: bool = False  # it has no controller, and would vote
    mandate: Mandate = Mandate()
    addresses: tuple[Name, ...] = ()


class Located(Message, frozen=True):
    """Also answers a `HostHello` or a `Lease` that is not taken."""

    leader: Leader | None  # None from a standby
    addresses: tuple[Name, ...]  # where else to look


class AskVote(Message, frozen=True):
    cluster: Name
    term: Count


class Vote(Message, frozen=True):
    voter: Voter
    replica: Replica


# Between a launcher and the controller


class Lease(Message, frozen=True):
    count: Count
    ranks: tuple[Rank, ...] = ()  # to keep, after a reconnect
    name: Name = ""  # of its host
    drained: bool = False  # as an earlier controller has told it


class Leased(Message, frozen=True):
    ranks: tuple[Rank, ...]
    world_size: Count


class Retire(Message, frozen=True):
    """This leased rank will not be started again, so a run need not wait for it to form.

    From the controller it is an order, for a rank that is drained.
    """

    rank: Rank
