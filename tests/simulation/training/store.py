"""Stands in for the controller's checkpoint service, which needs an event loop and a disk."""

from dataclasses import dataclass

import msgspec

from flodl_py._localsgd.snapshot import Header, TrainingSnapshot
from flodl_py._protocol.control_messages import CheckpointInfo
from flodl_py._protocol.records import Manifest
from flodl_py.errors import ConfigError


@dataclass
class Checkpoint:
    manifest: Manifest
    header: bytes
    arrays: dict

    def open(self):
        arrays = {name: array.copy() for name, array in self.arrays.items()}
        return TrainingSnapshot(msgspec.json.decode(self.header, type=Header), arrays)


class Store:
    def __init__(self, world, *, keeps_checkpoints):
        self.keeps_checkpoints = keeps_checkpoints
        self.newest = None
        self.displaced = []  # of other histories
        self.lost = []  # with the machine that held them
        self.was_away = False  # for longer than ranks wait
        self.is_full = False
        self.finished = set()  # lineages
        self._world = world

    def find(self, lineage):
        manifest = self.newest and self.newest.manifest
        is_finished = lineage in self.finished or bool(manifest and manifest.finished)
        return CheckpointInfo(self.keeps_checkpoints, is_finished, manifest, "state")

    def take(self, checkpoint):
        self._world.controller.machine.ask_for_checkpoint(False)
        if self.is_full:
            raise ConfigError("No space left on device")
        newest, history = self.newest and self.newest.manifest.history, checkpoint.manifest.history
        if newest and newest.outranks(history):
            self.displaced += [checkpoint] * (not history.is_part_of(newest))
            return
        if newest and not newest.is_part_of(history):
            self._world.reach("a checkpoint was displaced")
            self.displaced.append(self.newest)
        self.newest = checkpoint
