"""Requests to the controller's control service, directly or through a relay, and their answers.

Each request gets one answer.
"""

from flodl_py._protocol.histories import History
from flodl_py._protocol.messages import Message
from flodl_py._protocol.overview import Overview
from flodl_py._protocol.records import Count, Manifest, Name, Rank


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
