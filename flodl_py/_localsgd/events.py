"""What the script, or a signal, does to a rank. Each ends in a `Return`, as its docstring says."""

from dataclasses import dataclass
from typing import TypeAlias


class JoinWanted:
    """Returns once this rank holds the run's state."""


@dataclass(slots=True)
class EpochWanted:
    """Ends the epoch that the script was in. Returns the next one, or None after the last."""

    count: int  # of the script's epochs


class LoaderOpened:
    """Returns the epoch to which the loader belongs."""


@dataclass(slots=True)
class BatchWanted:
    """Ends the batch before. Returns whether the last `TakeBatch` gave the script's next one."""

    epoch: int


class Stepped:
    """An optimizer has stepped the model."""


@dataclass(slots=True)
class Busy:
    """The script enters or leaves `run.busy()`."""

    begins: bool


class Signalled:
    """SIGTERM has come, so the rank should finish its window and leave."""


@dataclass(slots=True)
class GaveUp:
    """A framework stopped this rank, by a decision that the others need not share."""

    ends_epochs: bool  # else the rank skips through them, and ends with the others


class LoopLeft:
    """The loop over the epochs is over, by its end, a `break` or an exception."""


Event: TypeAlias = (
    JoinWanted | EpochWanted | LoaderOpened | BatchWanted | Stepped | Busy | Signalled | GaveUp
    | LoopLeft
)  # fmt: skip
