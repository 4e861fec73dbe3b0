"""The values that messages carry: what a round is, how it is planned, and how it ended."""

import sys
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import replace

from flodl_py import errors
from flodl_py._base.limits import MAX_NOTE_BYTES, MAX_RANKS, MAX_SCHEMA_BYTES
from flodl_py._protocol.histories import Branch, History
from flodl_py._reduce.chunk_codec import ChunkCodec
from flodl_py._reduce.error_feedback import Feedback
from flodl_py._reduce.fold import Fold
from flodl_py._reduce.layout import Chunk, chunks_of, layout_of
from flodl_py._reduce.ops import Op
from flodl_py._reduce.owner import ChunkOwner
from flodl_py._reduce.wires import Wire

Rank: TypeAlias = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
Count: TypeAlias = Annotated[int, Meta(ge=0)]
Amount: TypeAlias = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Name: TypeAlias = Annotated[str, Meta(max_length=255)]
# Who gets an all-to-all's next bytes, and how many.
Sends: TypeAlias = tuple[tuple[Rank, Count], ...]

WORLD = 0  # the group of all members
BY_A_RELAY = 0  # as an attempt's incarnation; a controller's count from 1
CONTROLLER = ""  # as a chunk's owner, in place of a host's id

FailureKind: TypeAlias = Literal[
    "config", "authentication", "protocol", "schema", "deadline", "lost", "evicted", "drained",
    "peer",
]  # fmt: skip


class MissedRoundsError(errors.FlodlError):
    """Rounds went by while this rank sat out. The next one waits for it."""


class DrainedError(errors.EvictedError):
    """Someone asked for it, so the rank should not connect again."""


_ERRORS: dict[FailureKind, type[errors.FlodlError]] = {
    "config": errors.ConfigError,
    "authentication": errors.AuthenticationError,
    "protocol": errors.ProtocolError,
    "schema": errors.SchemaMismatchError,
    "deadline": errors.DeadlineError,
    "lost": errors.ConnectionLostError,
    "drained": DrainedError,
    "evicted": errors.EvictedError,
}


class Failure(Struct, frozen=True):
    """An error on its way to the process that should raise it."""

    kind: FailureKind
    text: str
    rank: int = -1

    @staticmethod
    def of(error: Exception) -> "Failure":
        kinds = (kind for kind, cls in _ERRORS.items() if isinstance(error, cls))
        return Failure(next(kinds, "protocol"), str(error))

    @staticmethod
    def evicted(reason: str) -> "Failure":
        return Failure(
            "evicted",
            f"The run went on without this rank: {reason}. Connect again to rejoin at the "
            "next admit().",
        )

    def error(self) -> errors.FlodlError:
        if self.kind == "peer":
            return errors.PeerFailedError(self.text, self.rank)
        return _ERRORS[self.kind](self.text)


class JoinRequest(Struct, frozen=True):
    """A process's request for a place in the run."""

    rank: Rank | None = None  # None takes the lowest free one
    strict: bool = False
    restarted: bool = False  # by a launcher, so it must not wait for a run that has finished
    world_size: Count | None = None  # what a flodl rank believes
    carries_on: bool = False  # it holds a run's state, so it need not wait for others to form one
    trains: bool = False  # when drained, it finishes its window and leaves by itself
    flexible: bool = False  # if its rank is taken, any free one will do


class SubgroupRef(Struct, frozen=True, rename={"session": "seat"}):
    """A member's further connection, for one subgroup."""

    run: Name
    session: Count  # of its first connection
    group: Annotated[int, Meta(gt=WORLD)]
    ranks: tuple[Rank, ...]


class Call(Struct, frozen=True, array_like=True):
    """What all ranks of a round must agree on."""

    op: Op
    schema: Annotated[bytes, Meta(max_length=MAX_SCHEMA_BYTES)]
    wire: Wire = "f32"
    root: Rank = 0
    feedback: Name | None = None  # the key under which rounding errors are carried
    slices: Count = 0  # of a reduce_scatter: each member keeps one, so none may be missing
    contents: Name = ""  # which tensors these are; a feedback key forgets any others' errors
    always_rounds: bool = False  # the result to the wire, even on one host

    def supersedes(self, other: "Call") -> bool:
        return self.feedback == other.feedback and self.contents != other.contents

    @property
    def errors_key(self) -> "Call":
        """Where it names its contents, its errors outlast a change of wire or of exact tensors."""
        return replace(self, schema=b"", wire="f32", always_rounds=False) if self.contents else self


class Contribution(Struct, frozen=True, array_like=True):
    """What one rank brings to a round, apart from its payload."""

    number: Count
    weight: Amount = 0.0
    contributes: bool = True  # if not, it sends no payload
    premultiplied: bool = False  # by its weight, as flodl ranks do
    note: Annotated[bytes, Meta(max_length=MAX_NOTE_BYTES)] = b""
    grace_s: Amount | None = None  # this long after the offer, the round goes on without the late
    follows: bool = False  # it has lost track, so it is left out if the others call something else
    sends: Sends = ()  # its payload is just these bytes, whatever the call's schema
    room: Count | None = None  # a vote's `sends` go only if all ranks have room for theirs

    def payload_bytes(self, call: Call) -> int:
        if self.sends:
            return sum(nbytes for _, nbytes in self.sends)
        return layout_of(call.schema).nbytes if self.contributes else 0

    @property
    def terms(self) -> tuple[object, ...]:
        """All of it that a plan depends on."""
        return self.weight, self.contributes, self.premultiplied, self.sends, self.room


class AttemptId(Struct, frozen=True, order=True, array_like=True):
    """If a relay began the attempt, `incarnation` is 0 and `attempt` is its plan's basis."""

    run: str
    group: Count
    number: Count
    incarnation: Count
    attempt: Count

    @property
    def is_leased(self) -> bool:
        return self.incarnation == BY_A_RELAY and not self.attempt


class Outcome(Struct, frozen=True, omit_defaults=True):
    """How a round ended, the same for every rank. The controller's stored state holds one."""

    run: str
    group: Count
    number: Count
    members: tuple[Rank, ...]
    ranks: tuple[Rank, ...] = ()
    mass: Amount = 0.0
    rejected: tuple[Rank, ...] = ()
    absent: tuple[Rank, ...] = ()
    notes: dict[int, bytes] = {}
    attempt: AttemptId | None = None  # None if the controller decided it alone
    failure: Failure | None = None
    knocking: bool = False  # a rank waits for `admit`, or followed and was left out
    checkpoint_due: bool = False
    drained: tuple[Rank, ...] = ()  # who is asked to leave

    def includes(self, rank: int) -> bool:
        return rank in self.members and rank not in self.absent


class RoundSummary(Struct, frozen=True, array_like=True):
    """A committed round, for the status."""

    outcome: Outcome
    op: Op
    nbytes: int
    weights: dict[int, float]
    wait_s: float
    transfer_s: float
    attempts: int


class HostShare(Struct, frozen=True, array_like=True):
    host: str
    ranks: tuple[Rank, ...]  # who waits for the result
    scales: dict[int, float]  # who contributes, in the order of the fold, and times what


class AttemptPlan(Struct, frozen=True, array_like=True):
    """Everything that decides the bits of one attempt's result."""

    id: AttemptId
    call: Call
    shares: tuple[HostShare, ...]
    owners: tuple[str, ...]  # repeated over the chunks
    chunk_bytes: int
    window_chunks: int  # how far a host's parts may run ahead of its results
    divisor: float
    narrow_result: bool  # round the result to the wire's type
    screens_ranks: bool
    outcome: Outcome  # what a commit will announce
    detoured: tuple[str, ...] = ()  # hosts that reach the owners through the controller
    sends: dict[int, Sends] = {}  # by rank
    basis: Count = 0  # the round since which the plan has stood, if relays may repeat it unasked

    def is_like(self, other: "AttemptPlan") -> bool:
        """Whether the two move the same bytes, and give the same bits."""
        return replace(self, id=other.id, outcome=other.outcome, basis=other.basis) == other

    def fold(self) -> Fold:
        call = self.call
        return Fold(call.op, call.wire, self.divisor, self.narrow_result, self.screens_ranks)

    def chunk_codec(self, feedback: Feedback) -> ChunkCodec:
        chunks = self.chunks()
        if self.call.contents:
            feedback.drop(self.call.supersedes)
        carries = self.call.feedback is not None and self.narrow_result and chunks
        residual = feedback.residual(self.call.errors_key, chunks) if carries else None
        return ChunkCodec(self.fold(), chunks, residual)

    def chunk_owner(self, chunk_codec: ChunkCodec) -> ChunkOwner:
        return ChunkOwner(chunk_codec, {share.host: len(share.scales) for share in self.shares})

    def share_of(self, host: str) -> HostShare:
        return next(share for share in self.shares if share.host == host)

    def partners(self, host: str) -> set[str]:
        """The relays with which this one exchanges chunks directly."""
        direct = {share.host for share in self.shares}.difference(self.detoured)
        if host not in direct:
            return set()
        return (direct if host in self.owners else direct.intersection(self.owners)) - {host}

    def chunks(self) -> tuple[Chunk, ...]:
        """None at all if nobody contributes."""
        anyone = any(share.scales for share in self.shares)
        return chunks_of(self.call.schema, self.chunk_bytes, self.call.slices) if anyone else ()

    def owner(self, chunk_index: int) -> str:
        return self.owners[chunk_index % len(self.owners)]

    def slice_homes(self) -> list[str]:
        """The host of each slice of a reduce_scatter, which alone is sent that slice's results."""
        homes = {rank: share.host for share in self.shares for rank in share.ranks}
        return [homes[rank] for rank in sorted(homes)] if self.call.slices else []

    @property
    def contributors(self) -> list[int]:
        return [rank for share in self.shares for rank in share.scales]


class Bandwidth(Struct, frozen=True):
    """What measuring a link found."""

    bytes_per_s: Annotated[float, Meta(gt=0, le=sys.float_info.max)]  # of the slower direction
    round_trip_s: Amount  # to the farthest helper


CHECKPOINT_VERSION = 3
BASE_FILE = "base.safetensors"  # the frozen tensors, which the controller stores only once


class StoredFile(Struct, frozen=True):
    nbytes: Count
    sha256: Name


class Manifest(Struct, frozen=True):
    """One checkpoint, whose files the controller stores and never reads. It is stored too."""

    run: Name
    lineage: Name  # the same for as long as a training goes on, through every resume
    step: Count
    finished: bool
    files: dict[Name, StoredFile]
    samples: Count | None = None
    branches: tuple[Branch, ...] = ()
    epoch: Amount | None = None  # for a list of checkpoints; None in a loop that counts steps

    @property
    def history(self) -> History:
        return History(self.lineage, self.finished, self.samples, self.step, self.branches)


class ProcessId(Struct, frozen=True):
    namespace: str  # two processes with the same one mean the same by `pid`
    pid: Count
