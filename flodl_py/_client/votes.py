"""How ranks learn of each other's failures, and agree on who raises what.

Every vote is a round whose notes are ballots. So a vote of any kind pairs with any other, and
a rank that has failed can answer its peers without knowing how far they have come.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Struct

from flodl_py._protocol.records import Call, Outcome, Stake
from flodl_py._reduce.layout import Layout, encode_schema
from flodl_py._reduce.packing import Packed
from flodl_py.errors import FlodlError, PeerFailedError, SchemaMismatchError

if TYPE_CHECKING:
    from flodl_py._client.group import Group

_LONGEST_TEXT_BYTES = 600  # leaves room in a note for a shape of 64 axes
_VOTE = Call("vote", encode_schema([]))
_NO_PAYLOAD = Packed([], Layout([]))

# All ranks of a round raise these alike, so they are more often a symptom than a cause.
SHARED_ERRORS = (PeerFailedError, SchemaMismatchError)


class Complaint(Struct, frozen=True, array_like=True):
    """A no."""

    rank: int  # who is to blame
    step: int | None
    text: str
    shared: bool = False


class Ballot(Struct, frozen=True, array_like=True, tag=True):
    complaint: Complaint | None


class Sizes(Ballot, frozen=True):
    """Opens an exchange."""

    dtype: str = ""  # empty from a rank with no tensors
    row_shape: tuple[int, ...] = ()
    is_torch: bool = False
    rows: dict[int, int] | None = {}  # by destination; None if they do not fit a note


class Ready(Ballot, frozen=True):
    """The vote of an exchange."""

    halvings: int = 0  # this rank needs 2 ** halvings chunks
    may_fail: bool = False  # even after the vote


class Beginning(Ballot, frozen=True):
    """Opens a call of an agreement."""

    stages: int | None = None  # of a set-up


class Ending(Ballot, frozen=True):
    """This rank has run all its steps, or has stopped at an error."""


B = TypeVar("B", bound=Ballot)

encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Sizes | Ready | Beginning | Ending).decode


def peer_failed(complaint: Complaint) -> PeerFailedError:
    return PeerFailedError(complaint.text, complaint.rank, complaint.step)


def gone(rank: int, step: int | None) -> Complaint:
    text = (
        f"Rank {rank} is needed{_in(step)}, but is gone. Start it again and call admit(), "
        "or go on with the ranks in `members`."
    )
    return Complaint(rank, step, text)


@dataclass
class Standing:
    """One rank's first error. With one, it votes no on everything."""

    rank: int
    step: int | None = None
    error: Exception | None = None
    complaint: Complaint | None = None

    def fail(self, error: Exception) -> Exception:
        """Returns the error that this rank must raise, which is its first."""
        if self.error is None:
            self.error, self.complaint = error, self._complaint_about(error)
        return self.error

    def _complaint_about(self, error: Exception) -> Complaint:
        if isinstance(error, PeerFailedError):
            error.step = self.step if error.step is None else error.step
            return Complaint(error.rank, error.step, _clipped(error), shared=True)
        text = (
            f"Rank {self.rank} failed{_in(self.step)}, and raises the error itself. "
            f"{type(error).__name__}: {_clipped(error)}"
        )
        return Complaint(self.rank, self.step, _clipped(text), isinstance(error, SHARED_ERRORS))

    def verdict(self, ballots: dict[int, Ballot], lost: set[int]) -> Exception | None:
        """What this rank must raise after a vote. A cause outranks the symptoms that it had."""
        complaints = [ballot.complaint for ballot in ballots.values() if ballot.complaint]
        causes = [complaint for complaint in complaints if not complaint.shared]
        symptoms = [complaint for complaint in complaints if complaint.shared]
        found_at = {symptom.rank: symptom.step for symptom in symptoms}
        causes += [gone(rank, found_at.get(rank, self.step)) for rank in lost]
        if self.complaint and not (self.complaint.shared and causes):
            return self.error
        if not (causes or symptoms):
            return None
        return peer_failed(min(causes or symptoms, key=lambda complaint: complaint.rank))


def ballots_of(outcome: Outcome) -> dict[int, Ballot]:
    ballots = {}
    for rank, note in outcome.notes.items():
        try:
            ballots[rank] = _decode(note)
        except (msgspec.DecodeError, UnicodeDecodeError):  # the note of another collective
            continue
    return ballots


def vote(group: "Group", standing: Standing, ballot: B, purpose: str) -> dict[int, B]:
    """Every member's ballot, if all say yes. The caller holds the group's lock."""
    members = group.members
    try:
        outcome = _post(group, encode(ballot))
    except FlodlError as error:
        raise standing.fail(error) from None
    ballots = ballots_of(outcome)
    if verdict := standing.verdict(ballots, set(members).difference(outcome.ranks)):
        standing.fail(verdict)
        raise verdict
    alike = {rank: theirs for rank, theirs in ballots.items() if isinstance(theirs, type(ballot))}
    if strays := [rank for rank in members if rank not in alike]:
        raise standing.fail(
            SchemaMismatchError(
                f"Rank {group.rank} called {purpose}, but rank {strays[0]} did not. "
                "Make every rank make the same calls in the same order."
            )
        )
    return alike


def settle(group: "Group", standing: Standing, members: tuple[int, ...]) -> None:
    """Wait until all of `members` have ended or are gone, and raise if any failed.

    Until then this rank answers every round, which fails whatever collective its peers are in.
    The caller holds the group's lock.
    """
    note = encode(Ending(standing.complaint))
    while True:
        try:
            outcome = _post(group, note)
        except SHARED_ERRORS:
            outcome = group._session.last  # a round that failed still delivers its notes
        except FlodlError as error:
            raise standing.fail(error) from None
        ballots = ballots_of(outcome)
        present = set(members).intersection(outcome.ranks)
        if all(isinstance(ballots.get(rank), Ending) for rank in present):
            break
    verdict = standing.verdict(ballots, set(members) - present)
    if verdict is None and outcome.failure:
        verdict = outcome.failure.error()
    if verdict:
        group._count_subgroups_afresh()
        standing.fail(verdict)
        raise verdict


@contextlib.contextmanager
def leaving_if_interrupted(group: "Group") -> Iterator[None]:
    """For a call of several rounds, whose peers would otherwise wait for the rest."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            group.__exit__(type(error), error, None)
        raise


def _post(group: "Group", note: bytes) -> Outcome:
    return group._run(_VOTE, Stake(0, 1.0, note=note), _NO_PAYLOAD).outcome


def _in(step: int | None) -> str:
    return "" if step is None else f" in step {step}"


def _clipped(what: object) -> str:
    try:
        text = str(what)
    except Exception:  # a broken __str__ must not keep this rank from voting
        text = "(no message)"
    return text.encode(errors="replace")[:_LONGEST_TEXT_BYTES].decode(errors="ignore")
