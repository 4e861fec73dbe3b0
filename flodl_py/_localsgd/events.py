"""What the script, or a signal, does to a rank."""

from msgspec import Struct


class Event(Struct):
    """It starts a procedure, which ends in a `Return`."""


class JoinWanted(Event):
    """Returns once this rank holds the run's state."""


class EpochWanted(Event):
    """Ends the epoch that the script was in. Returns the next one, or None after the last."""

    count: int  # of the script's epochs


class StepsWanted(Event):
    """Before the first `EpochWanted` of a loop that counts steps, which is one epoch."""

    count: int


class LoaderOpened(Event):
    """Returns the epoch to which the loader belongs."""


class BatchWanted(Event):
    """Ends the batch before. Returns whether the last `TakeBatch` gave the script's next one."""

    epoch: int


class Stepped(Event):
    """An optimizer has stepped the model."""

    rate: float = 1.0  # as a part of the script's full one


class GradientsReady(Event):
    """Backward is done with the first of the machine's buckets."""

    count: int


class BackwardEnded(Event):
    """Returns once the gradients are the whole batch's, unless this rank has fallen behind."""

    is_stale: bool = False  # a gradient has grown since its bucket was ready


class EvaluationWanted(Event):
    """Returns, with the agreed weights in the model, the span of the batches for this rank."""

    key: int = 1  # alike, and not 0, on ranks that evaluate the same thing


class ScriptLed(Event):
    """Its step has changed settings, as at a milestone, that the other ranks' must follow."""


class Evaluated(Event):
    """Returns the parts of all the ranks that shared the evaluation."""

    result: bytes


class StopWanted(Event):
    """The training is to end on all ranks."""


class Busy(Event):
    """The script enters or leaves `run.busy()`."""

    begins: bool


class Signalled(Event):
    """SIGTERM has come, so the rank should finish its window and leave."""


class GaveUp(Event):
    """A framework stopped this rank, by a decision that the others need not share."""

    ends_epochs: bool  # else the rank skips through them, and ends with the others


class LoopLeft(Event):
    """The loop over the epochs is over, by its end, a `break` or an exception."""
