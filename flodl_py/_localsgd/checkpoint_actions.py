"""What the machine asks of its driver about the run's checkpoints."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from flodl_py._localsgd.lazy_array import Values
from flodl_py._localsgd.procedure import Action, T
from flodl_py._localsgd.snapshot import TrainingSnapshot
from flodl_py._protocol.control_messages import CheckpointInfo
from flodl_py._protocol.records import Manifest
from flodl_py.errors import FlodlError

Files: TypeAlias = object  # of a checkpoint; the machine only hands them back to the driver


class BaseWantedError(FlodlError):
    """The frozen tensors were left out, as stored already. The next `Encode` includes them."""


class Rescue(NamedTuple):
    folder: str
    command: str  # that goes on from it, or exports it


class CheckpointAction(Action[T]):
    """On the run's checkpoints."""


class Encode(CheckpointAction[Files]):
    """Copies the snapshot, so that the script may go on."""

    snapshot: TrainingSnapshot


class FindCheckpoint(CheckpointAction[CheckpointInfo]):
    """Ask the controller for the run's newest."""

    lineage: str


class Download(CheckpointAction[tuple[TrainingSnapshot, str]]):
    """A checkpoint, whose arrays are read from this rank's disk, and its path."""

    run: str  # for its newest, or RUN:NUMBER
    held: Mapping[str, Values]  # by this rank, which then need not come over the network


class Upload(CheckpointAction[None]):
    manifest: Manifest  # whose files the driver fills in
    files: Files


class WriteLocally(CheckpointAction[Rescue]):
    """To a state folder on this rank's own disk."""

    manifest: Manifest
    snapshot: TrainingSnapshot
    digest: int  # of the state


class FindRescue(CheckpointAction[Rescue | None]):
    """A folder on this rank's own disk that holds more of the run's work than `manifest`."""

    manifest: Manifest


class TellOfRescue(CheckpointAction[None]):
    """For whoever has asked the controller to stop the run."""

    advice: str


class MarkFinished(CheckpointAction[None]):
    lineage: str
