"""What the machine asks of its driver about the run's checkpoints."""

from collections.abc import Mapping
from typing import TypeAlias

from flodl_py._localsgd.lazy_array import Values
from flodl_py._localsgd.procedure import Action, T
from flodl_py._localsgd.snapshot import TrainingSnapshot
from flodl_py._protocol.messages import CheckpointInfo
from flodl_py._protocol.records import Manifest

Files: TypeAlias = object  # of a checkpoint; the machine only hands them back to the driver


class CheckpointAction(Action[T]):
    """On the run's checkpoints."""


class Encode(CheckpointAction[Files]):
    snapshot: TrainingSnapshot


class FindCheckpoint(CheckpointAction[CheckpointInfo]):
    """Ask the controller for the run's newest."""

    lineage: str


class Download(CheckpointAction[tuple[TrainingSnapshot, str]]):
    """A run's newest checkpoint, and its path."""

    run: str
    held: Mapping[str, Values]  # by this rank, which then need not come over the network


class Upload(CheckpointAction[None]):
    manifest: Manifest  # whose files the driver fills in
    files: Files


class WriteLocally(CheckpointAction[str]):
    """To a new state folder on this rank's own disk. Gives the folder."""

    manifest: Manifest
    files: Files


class MarkFinished(CheckpointAction[None]):
    lineage: str
