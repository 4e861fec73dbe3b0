"""How a training began, and how this process was started. A resume tells where they differ."""

from dataclasses import dataclass, field

from msgspec import Struct


class Start(Struct, frozen=True):
    """Of the training, through every resume. Stored in checkpoints."""

    origin: str = ""  # the run whose checkpoint it began with
    settings: dict[str, str] = {}  # of the optimizer and the scheduler, before the first step
    trained: tuple[str, ...] = ()  # the tensors that its origin had trained


@dataclass
class Launch:
    origin: str = ""  # that `--from` names
    length: dict[str, str] = field(default_factory=dict)  # of the script's loop, by its unit
    # If this rank has read a checkpoint, these are compared as the loop begins.
    stored_length: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
