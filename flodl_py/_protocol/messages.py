"""Every message of the native protocol. docs/protocol.md shows the order they come in."""

from typing import TypeAlias

from msgspec import Struct

from flodl_py._protocol.election import Leader, Mandate, Replica, Voter
from flodl_py._protocol.histories import History
from flodl_py._protocol.overview import Overview
from flodl_py._protocol.records import (
    AttemptId,
    AttemptPlan,
    Bandwidth,
    Call,
    Contribution,
    Count,
    Failure,
    JoinRequest,
    Manifest,
    Name,
    Outcome,
    ProcessId,
    Rank,
    SubgroupRef,
)


class Message(Struct, frozen=True, array_like=True, tag=True):
    pass


# On any connection


class Heartbeat(Message, frozen=True):
    unheard: bool = False  # from the controller, to a relay that has been silent for a while
    stalled: bool = False  # too few hosts confirm the controller's changes
    deposits: Count = 0  # how many checkpoints the controller has stored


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


class Greet(Message, frozen=True):
    """The first message in each direction between two relays."""

    host: Name
    to: Name


# From a rank to its relay


class Hello(Message, frozen=True):
    request: JoinRequest
    fd_receiver: Name | None = None  # where to send shared memory
    process: ProcessId | None = None
    subgroup: SubgroupRef | None = None


class ProxyHello(Message, frozen=True, tag="Vouch"):
    """Opens a connection whose heartbeats stand for a rank that the relay cannot see."""

    session: Count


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

    finite: bool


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


class Want(Message, frozen=True):
    """Send the blocks below `stop`. A new `sweep` starts again at block 0."""

    sweep: Count
    stop: Count


class Add(Message, frozen=True):
    """Add the chunks from `start` to `stop` into the host's fold, in shared memory."""

    ring: int  # the segment's key
    chunk_bytes: int
    slot_bytes: int
    position: Count  # among the host's contributors
    scale: float
    screen: bool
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
    sizes: tuple[Count, ...] = ()  # of the payloads of an all-to-all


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


class Start(Message, frozen=True):
    plan: AttemptPlan


class Directory(Message, frozen=True):
    """Where other relays listen, or None for one that does not."""

    addresses: dict[str, Name | None]
    gone: tuple[Name, ...] = ()
    whole: bool = False


class MeasureLink(Message, frozen=True, tag="Sound"):
    """Measure this host's link, with these hosts at the other end. Answered by `LinkMeasured`."""

    helpers: tuple[Name, ...]


class Decided(Message, frozen=True):
    """The commit of an attempt, or an outcome that needed none."""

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


# To the controller's control service, directly or through a relay. Each request gets one answer.


class Request(Message, frozen=True):
    pass


class Inquire(Request, frozen=True):
    """Answered by `CheckpointInfo`."""

    run: Name
    lineage: Name = ""


class Fetch(Request, frozen=True):
    """Of the checkpoint that the last `CheckpointInfo` described. Answered by a `Piece`."""

    file: Name
    offset: Count


class Deposit(Request, frozen=True):
    """A `Receipt` answers it and each `Piece`, and names the file whose next piece is wanted."""

    manifest: Manifest


class Piece(Request, frozen=True):
    pass


class Finish(Request, frozen=True):
    """In place of a last deposit, where none is kept. Answered by a `Receipt`."""

    lineage: Name


class RankFailed(Request, frozen=True):
    """For the status, from a rank as it exits or from its launcher. Answered by a `Receipt`."""

    rank: Rank
    line: Name
    age_s: float  # of its process


class Rescued(Request, frozen=True):
    """A rank has saved to its own disk, since none is kept. Answered by a `Receipt`."""

    advice: str


class AskCheckpoint(Request, frozen=True):
    """Answered by a `Receipt`, once a checkpoint that began after this is stored."""


class AskRuns(Request, frozen=True):
    """From a standby, which then copies each run to the side with less work. Answered by `Runs`."""

    host: Name
    held: dict[Name, History]  # of its newest checkpoint of each run


class Runs(Message, frozen=True):
    names: tuple[str, ...] | None  # that have a checkpoint, or None where none is kept


class AskStatus(Request, frozen=True):
    """Answered by `Status`."""


class AskHistory(Request, frozen=True):
    """Answered by a `HistoryCopy`."""


class HistoryCopy(Message, frozen=True):
    encoded: bytes  # the curves and events, which a standby goes on from if it takes over


class AskDrain(Request, frozen=True):
    """Answered by `Drained`, once the ranks have left."""

    host: Name | None  # None for all of them


class AskInvitation(Request, frozen=True):
    """Answered by `Invited`."""


class Invited(Message, frozen=True):
    code: Name


class Status(Message, frozen=True):
    overview: Overview


class Drained(Message, frozen=True):
    count: Count
    remaining: Count
    turned_away: Count  # ranks of launchers, which were not in the run
    keeps_checkpoints: bool
    checkpoint: str = ""  # the last that was sent meanwhile, if it was stored
    finished: bool = False
    failure: str = ""  # if it was not
    rescue: str = ""  # what a rank that saved to its own disk says of that


class CheckpointInfo(Message, frozen=True, tag="Shelved"):
    keeps_checkpoints: bool
    finished: bool
    manifest: Manifest | None = None
    path: str = ""
    others: tuple[str, ...] = ()  # the runs that have a checkpoint, if this one has none
    displaced: int = 0  # the number of a checkpoint that was stored later, and has less work


class Receipt(Message, frozen=True):
    path: str = ""  # of the run's newest, once the checkpoint is whole
    wanted: Name = ""  # until then
    warning: str = ""  # if that is of another history


AnyMessage: TypeAlias = (
    Heartbeat | Refused | Leave
    | Probe | Echo | Part | Reduced | Greet
    | Hello | ProxyHello | Offer | Block | Added | SitOut
    | Attached | Want | Add | Result | Done
    | HostHello | Join | Left | Enter | Quit | Offers | Linked | LinkMeasured | Held | Abort
    | Welcome | Admitted | Dismiss | Start | Directory | MeasureLink | Decided | Missed
    | Replicate | Replicated | Seek | Located | AskVote | Vote | AskRuns | Runs | Stopped
    | Lease | Leased | Retire
    | Inquire | Fetch | Deposit | Piece | Finish | AskCheckpoint | CheckpointInfo | Receipt
    | AskStatus | Status | AskDrain | Drained | AskInvitation | Invited | RankFailed | Rescued
    | AskHistory | HistoryCopy
)  # fmt: skip
