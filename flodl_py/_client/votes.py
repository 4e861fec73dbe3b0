"""How ranks learn of each other's failures, and agree on who raises what.

Ranks vote in a round whose notes are their votes. So a vote of any kind pairs with any other, and
a rank that has failed can answer its peers without knowing how far they have come.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from msgspec import Struct

from flodl_py._client.runner import RoundRunner
from flodl_py._protocol.records import Call, Contribution, Outcome
from flodl_py._reduce.dtypes import Array, Bytes
from flodl_py._reduce.layout import encode_schema
from flodl_py.errors import FlodlError, PeerFailedError, SchemaMismatchError

_LONGEST_TEXT_BYTES = 600  # leaves room in a note for a shape of 64 axes
_VOTE = Call("vote", encode_schema([]))

# All ranks of a round raise these alike, so they are more often a symptom than a cause.
SHARED_ERRORS = (PeerFailedError, SchemaMismatchError)


class Complaint(Struct, frozen=True, array_like=True):
    """A no."""

    rank: int  # who is to blame
    step: int | None
    text: str
    shared: bool = False

    def error(self) -> PeerFailedError:
        return PeerFailedError(self.text, self.rank, self.step)


class Vote(Struct, frozen=True, array_like=True, tag=True):
    complaint: Complaint | None


class Sizes(Vote, frozen=True):
    """Opens an exchange."""

    dtype: str = ""  # empty from a rank with no tensors
    row_shape: tuple[int, ...] = ()
    is_torch: bool = False
    rows: dict[int, int] | None = {}  # by destination; None if they do not fit a note
    may_fail: bool = False  # even once its rows have arrived


class Ready(Vote, frozen=True):
    """The vote of an exchange whose rows did not go with its sizes."""

    halvings: int = 0  # this rank needs 2 ** halvings chunks


class Beginning(Vote, frozen=True):
    """Opens a call of an agreement."""

    stages: int | None = None  # of a set-up


class Ending(Vote, frozen=True):
    """This rank has run all its steps, or has stopped at an error."""


B = TypeVar("B", bound=Vote)

encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Sizes | Ready | Beginning | Ending).decode


def gone(rank: int, step: int | None) -> Complaint:
    text = (
        f"Rank {rank} is needed{_in(step)}, but is gone. Start it again and call admit(), "
        "or go on with the ranks in `members`."
    )
    return Complaint(rank, step, text)


@dataclass
class FirstError:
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

    def verdict(self, votes: dict[int, Vote], lost: set[int]) -> Exception | None:
        """What this rank must raise after a vote. A cause outranks the symptoms that it had."""
        complaints = [vote.complaint for vote in votes.values() if vote.complaint]
        causes = [complaint for complaint in complaints if not complaint.shared]
        symptoms = [complaint for complaint in complaints if complaint.shared]
        found_at = {symptom.rank: symptom.step for symptom in symptoms}
        causes += [gone(rank, found_at.get(rank, self.step)) for rank in lost]
        if self.complaint and not (self.complaint.shared and causes):
            return self.error
        if not (causes or symptoms):
            return None
        return min(causes or symptoms, key=lambda complaint: complaint.rank).error()


def votes_of(outcome: Outcome) -> dict[int, Vote]:
    votes = {}
    for rank, note in outcome.notes.items():
        try:
            votes[rank] = _decode(note)
        except (msgspec.DecodeError, UnicodeDecodeError):  # the note of another collective
            continue
    return votes


def collect_votes(
    runner: RoundRunner, first_error: FirstError, vote: B, purpose: str
) -> dict[int, B]:
    """Every member's vote, if all say yes. The caller holds the group's lock."""
    return collect_votes_and_blocks(runner, first_error, vote, purpose, {}, None)[0]


def collect_votes_and_blocks(
    runner: RoundRunner,
    first_error: FirstError,
    vote: B,
    purpose: str,
    blocks: Mapping[int, Array],
    room_bytes: int | None,
) -> tuple[dict[int, B], dict[int, Bytes] | None]:
    """The blocks go with the votes, if every rank has named room for all that it is sent."""
    members = runner.session.last.members
    try:
        own = Contribution(0, 1.0, note=encode(vote), room=room_bytes)
        arrived = runner.all_to_all(blocks, _VOTE, own)
    except FlodlError as error:
        raise first_error.fail(error) from None
    outcome = runner.session.last
    votes = votes_of(outcome)
    if verdict := first_error.verdict(votes, set(members).difference(outcome.ranks)):
        first_error.fail(verdict)
        raise verdict
    alike = {rank: theirs for rank, theirs in votes.items() if isinstance(theirs, type(vote))}
    if strays := [rank for rank in members if rank not in alike]:
        raise first_error.fail(
            SchemaMismatchError(
                f"Rank {runner.session.rank} called {purpose}, but rank {strays[0]} did not. "
                "Make every rank make the same calls in the same order."
            )
        )
    return alike, arrived


def settle(runner: RoundRunner, first_error: FirstError, members: tuple[int, ...]) -> None:
    """Wait until all of `members` have ended or are gone, and raise if any failed.

    Until then this rank answers every round, which fails whatever collective its peers are in.
    The caller holds the group's lock.
    """
    own = Contribution(0, 1.0, note=encode(Ending(first_error.complaint)))
    while True:
        try:
            runner.all_to_all({}, _VOTE, own)
        except SHARED_ERRORS:
            pass  # a round that failed still delivers its notes
        except FlodlError as error:
            raise first_error.fail(error) from None
        outcome = runner.session.last
        votes = votes_of(outcome)
        present = set(members).intersection(outcome.ranks)
        if all(isinstance(votes.get(rank), Ending) for rank in present):
            break
    verdict = first_error.verdict(votes, set(members) - present)
    if verdict is None and outcome.failure:
        verdict = outcome.failure.error()
    if verdict:
        first_error.fail(verdict)
        raise verdict


def _in(step: int | None) -> str:
    return "" if step is None else f" in step {step}"


def _clipped(what: object) -> str:
    try:
        text = str(what)
    except Exception:  # a broken __str__ must not keep this rank from voting
        text = "(no message)"
    return text.encode(errors="replace")[:_LONGEST_TEXT_BYTES].decode(errors="ignore")
