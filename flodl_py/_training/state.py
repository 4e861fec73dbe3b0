"""All of a training's state on one rank, and the one form in which it is sent and stored."""

import secrets
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash
from msgspec import Struct

from flodl_py._localsgd.counter import StepCounter
from flodl_py._localsgd.interval import Policy
from flodl_py._localsgd.ledger import Ledger
from flodl_py._localsgd.outer_step import Outer
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.spec import RunSpec
from flodl_py._reduce.dtypes import Array
from flodl_py._reduce.wires import Wire
from flodl_py._training import state_codec
from flodl_py._training.extra_state import extra_state, load_extra
from flodl_py._training.optimizer_settings import load_settings, settings_of
from flodl_py._training.replica import Replica
from flodl_py._training.user_objects import UserObjects

OPTIMIZER = "optimizer"  # the prefix of its arrays' names


@dataclass(frozen=True)
class TrainingOptions:
    policy: Policy
    outer: Outer
    wire: Wire
    gamma: float


class Header(Struct, frozen=True):
    """Stored in checkpoints. Each `Any` is a tree, whose tensors are among the arrays."""

    terms: RunSpec
    progress: ReplicatedState
    settings: Any  # of the optimizer's groups
    schedule: Any
    extra: Any
    optimizer: Any  # None if nobody asked for it
    in_epoch: bool = False  # the script has run what it does at this epoch's start


@dataclass
class Parcel:
    header: Header
    arrays: dict[str, Array]


class State:
    def __init__(self, objects: UserObjects, options: TrainingOptions, run: str) -> None:
        self.objects = objects
        self.options = options
        self.feed, self.inner, self.schedule = objects.batches, objects.inner, objects.schedule
        self.meter = StepCounter(self.feed.profile)
        self.resets = 0  # times that more than a window's result was written
        tensors = objects.tensors
        self.names = list(tensors.items)
        stepped = set(self.inner.names())
        shared = tuple(n for n, item in tensors.items.items() if n in stepped and item.is_trainable)
        self.replica = Replica(tensors, shared, lossy=options.wire != "f32")
        self.declared = frozenset(shared)  # what this rank last asked the windows to send
        ledger = Ledger(self.feed.sampling.size)
        ledger.begin_epoch(0)
        self.progress = ReplicatedState(secrets.token_hex(8), self.feed.seed, ledger, shared)
        self.terms = RunSpec(
            run,
            tensors.descriptions,
            self.feed.sampling,
            type(objects.optimizer).__name__,
            "none" if objects.scheduler is None else type(objects.scheduler).__name__,
            {
                name: "average" if value is None else str(value)
                for name, value in vars(options).items()
            },
        )
        self.is_fresh = True  # it has been part of no run
        self.lacks_optimizer = True
        self.epoch: int | None = None  # the one that the script is in
        self._settings: tuple[list[dict[str, Any]], bool] | None = None  # a donor's, and in_epoch
        self._header({}, with_optimizer=False)  # so that what cannot be sent is refused now

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(self.progress), self.replica.digest)

    def pack(self, *, with_optimizer: bool) -> Parcel:
        """Good until the next window."""
        arrays = self.replica.arrays()
        return Parcel(self._header(arrays, with_optimizer=with_optimizer), arrays)

    def _header(self, arrays: dict[str, Array], *, with_optimizer: bool) -> Header:
        schedule = self.schedule.state(self.progress.period) if self.schedule else None
        return Header(
            self.terms,
            self.progress,
            state_codec.flatten(
                settings_of(self.objects.optimizer), "param_groups", arrays, lenient=True
            ),
            state_codec.flatten(schedule, "scheduler", arrays, lenient=True),
            state_codec.flatten(extra_state(self.objects.extra), "extra_state", arrays),
            state_codec.flatten(self.inner.state(), OPTIMIZER, arrays) if with_optimizer else None,
            self.epoch == self.progress.ledger.epoch,
        )

    def unpack(self, parcel: Parcel) -> None:
        header, arrays = parcel.header, parcel.arrays
        missed_an_epoch = self.progress.ledger.epoch != header.progress.ledger.epoch
        self.progress = header.progress
        self.resets += 1
        self.replica.adopt(arrays, self.progress.shared)
        if self.objects.extra is not None:
            load_extra(self.objects.extra, state_codec.rebuild(header.extra, arrays))
        if self.progress.windows:  # before that, each rank's own are as good
            if self.lacks_optimizer and header.optimizer is not None:
                self.inner.load(state_codec.rebuild(header.optimizer, arrays))
            if self.schedule:
                self.schedule.load_later(state_codec.rebuild(header.schedule, arrays))
            elif self.is_fresh or missed_an_epoch:
                self._settings = state_codec.rebuild(header.settings, arrays), header.in_epoch

    def take_up_settings(self) -> None:
        """Call before an epoch and at its first batch.

        A script may change its rate by hand in between, and a donor's may include that change.
        """
        if self._settings:
            settings, in_epoch = self._settings
            load_settings(self.objects.optimizer, settings)
            if self.epoch is not None or not in_epoch:
                self._settings = None

    def drop_work(self) -> None:
        self.resets += 1
        self.replica.restore(everything=True)
        self.meter.reset()
        self.inner.drop_gradients()
        self.declared = frozenset(self.progress.shared)
        self.lacks_optimizer |= self.inner.cleanse()
