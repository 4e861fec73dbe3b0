"""A DDP group as one replica. Its primary is an ordinary rank, and the other members follow it.

Each time the script asks for an epoch or a batch, the primary's machine decides, and one directive
tells the followers what it decided and what it changed. So they need no clock and no connection.
"""

import contextlib
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

import msgspec
import numpy as np
import torch
from torch.optim import Optimizer

from flodl_py._client.connecting import find_replica_destination
from flodl_py._localsgd import lazy_array
from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.events import Signalled
from flodl_py._localsgd.gains import UNSCALED, InnerScale
from flodl_py._localsgd.inventory import Inventory
from flodl_py._localsgd.lazy_array import Values
from flodl_py._localsgd.spec import Description, TrainingOptions
from flodl_py._protocol.records import Failure
from flodl_py._reduce.dtypes import BY_NAME
from flodl_py._training import state_codec
from flodl_py._training.batches import IterableBatches
from flodl_py._training.ddp_channel import Answers, DdpChannel
from flodl_py._training.ddp_model import MemberModel, Writes
from flodl_py._training.driver import TrainingDriver
from flodl_py._training.extra_state import extra_state, load_extra
from flodl_py._training.inner_optimizer import InnerOptimizer
from flodl_py._training.metrics import Metrics
from flodl_py._training.model_survey import load_unlisted, unlisted_buffers
from flodl_py._training.optimizer_hooks import around_steps
from flodl_py._training.optimizer_settings import load_settings, settings_of
from flodl_py._training.random_state import RandomState
from flodl_py._training.signals import Sigterm
from flodl_py._training.step_scaling import Arguments, StepScaling
from flodl_py._training.tensor_index import TensorIndex
from flodl_py._training.user_objects import Given, UserObjects
from flodl_py.errors import ConfigError, ConnectionLostError, FlodlError

LEFT_ALONE = "A member of this inner_group has left the loop, or failed, without the others."

T = TypeVar("T")
_Kind: TypeAlias = Literal["go on", "end", "exit", "fail", "serve", "release", "leave"]


class Directive(msgspec.Struct, array_like=True):
    kind: _Kind
    failure: Failure | None = None
    exit_code: int = 0
    rank: int = -1
    seed: int = 0
    epoch: int | None = None
    cursor: Cursor = Cursor()  # of the batch
    scale: InnerScale = UNSCALED
    writes: Writes = Writes()
    changes: Any = None  # a tree, whose arrays follow too
    arrays: dict[str, Description] = {}
    inventory: Inventory | None = None  # with all of the tensors, if the run has amended it
    request: bytes = b""  # to serve, in a sharded group


class MemberObjects(UserObjects):
    flat_model: MemberModel

    def __init__(self, given: Given, options: TrainingOptions, channel: DdpChannel) -> None:
        self.channel = channel
        super().__init__(given, options, channel.place)
        sizes = [x // channel.place.members for x in channel.gather(self.batches.profile.batch)]
        if len(set(sizes)) > 1:
            raise ConfigError(
                f"The members of an inner_group need one batch size, but have {sizes}. Their "
                "gradients are all weighed alike."
            )

    def own_optimizer_state(self) -> dict[str, Any] | None:
        """For the followers."""
        return self.inner.state()

    def following_the_model(self) -> contextlib.AbstractContextManager[None]:
        """Around a write to this member's tensors alone."""
        return self.inner.following_the_model()

    def _bind(self, model: torch.nn.Module) -> tuple[TensorIndex, InnerOptimizer, MemberModel]:
        tensors, inner, _ = super()._bind(model)
        return tensors, inner, MemberModel(tensors, self.channel)


class _Member:
    """Every member takes every step, so they all count epochs."""

    def steps(self, count: int) -> NoReturn:
        raise ConfigError("run.steps does not work with an inner_group. Loop over run.epochs.")

    def next_batch(self) -> NoReturn:
        self.steps(0)

    def share(self, batch_size: int) -> int:
        return batch_size


class Primary(_Member):
    def __init__(self, objects: MemberObjects, options: TrainingOptions, metrics: Metrics) -> None:
        self._channel = objects.channel
        self._objects = objects
        self._told = (-1, -1)  # the counts of changes, as of the last directive
        with self._in_the_machine():
            destination = find_replica_destination(connects=True)
            assert destination
            self._driver = TrainingDriver(destination, objects, options, metrics)
        self._tell("go on")

    @property
    def rank(self) -> int:
        return self._driver.rank

    @property
    def is_leader(self) -> bool:
        return self._driver.is_leader

    def epochs(self, count: int) -> Generator[int, None, None]:
        yield from self._announced(self._driver.epochs(count))
        self._objects.flat_model.release()

    def batches(self) -> Iterator[Any]:
        return self._announced(self._driver.batches())

    def busy(self) -> contextlib.AbstractContextManager[None]:
        return self._driver.busy()

    def stop(self) -> None:
        self._driver.stop()

    def _announced(self, values: Generator[T, None, None]) -> Iterator[T]:
        with contextlib.closing(values):
            while True:
                with self._in_the_machine():
                    found = list(islice(values, 1))
                if self._tell("go on" if found else "end").dry or not found:
                    return
                yield found.pop()

    def _in_the_machine(self) -> contextlib.AbstractContextManager[None]:
        """While the followers wait."""
        return self._sharing_failure()

    @contextlib.contextmanager
    def _sharing_failure(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit):
                directive = Directive("exit", exit_code=int(bool(error.code)))
            elif isinstance(error, FlodlError) and type(error) is not FlodlError:
                directive = Directive("fail", Failure.of(error))
            else:
                text = f"The first member of this inner_group failed: {error!r}"
                directive = Directive("fail", Failure("peer", text, self._channel.primary))
            with contextlib.suppress(ConnectionLostError):
                self._say(directive)
            raise

    def _say(self, directive: Directive) -> Answers:
        return self._channel.exchange(msgspec.msgpack.encode(directive), Answers())[1]

    def _tell(self, kind: Literal["go on", "end"]) -> Answers:
        arrays: dict[str, Values] = {}
        with self._sharing_failure():
            directive = self._write_directive(kind, arrays)
        if (answers := self._say(directive)).leaves:
            raise ConnectionLostError(LEFT_ALONE)
        self._channel.share_arrays(map(lazy_array.whole, arrays.values()))
        self._objects.flat_model.send()
        if answers.signalled:
            self._driver.send(Signalled())
        if answers.stops:
            self.stop()
        return answers

    def _write_directive(self, kind: _Kind, arrays: dict[str, Values]) -> Directive:
        replica, objects, state = self._driver.replica, self._objects, self._driver.local.replicated
        moves = objects.schedules.moves if objects.schedules else 0
        counts = replica.resets, moves
        was_reset, has_moved = (a != b for a, b in zip(counts, self._told, strict=True))
        self._told = counts
        local: dict[str, object] = {"settings": settings_of(objects.inner)}
        if objects.schedules and has_moved:
            local["schedule"] = objects.schedules.snapshot()
        changes = [state_codec.flatten(local, "local", arrays, lenient=True), None]
        if was_reset:
            whole = {
                "optimizer": objects.own_optimizer_state(),
                "extra": extra_state(objects.extra),
                "unlisted": unlisted_buffers(objects.tensors.model),
                "trainable": sorted(objects.flat_model.trainable),
            }
            changes[1] = state_codec.flatten(whole, "whole", arrays)
        writes = objects.flat_model.announce(everything=was_reset)
        described = {name: Description(a.dtype.name, a.shape) for name, a in arrays.items()}
        own = self._driver.local
        where = state.seed, own.epoch, objects.batches.cursor, own.inner_scale
        inventory = state.inventory if was_reset else None
        return Directive(kind, None, 0, self.rank, *where, writes, changes, described, inventory)


class Follower(_Member):
    is_leader = False

    def __init__(self, objects: MemberObjects) -> None:
        self._channel = objects.channel
        self._objects = objects
        self._sigterm = Sigterm()
        self._random = RandomState()
        self._stops = False
        self._seed = 0
        self._epoch: int | None = None
        self._batches: int | None = None  # that it has given, while the script is in one
        find_replica_destination(connects=False)  # it may be needed to start the daemons
        self._follow()

    def epochs(self, count: int) -> Generator[int, None, None]:
        inner, scaling = self._objects.inner, StepScaling()

        def before_step(
            optimizer: Optimizer, positional: tuple[Any, ...], keywords: dict[str, Any]
        ) -> Arguments | None:
            inner.survey(optimizer, self._batches)
            if not inner.steps_the_model(optimizer):
                return None
            inner.before_step(optimizer, self._epoch)
            return scaling.begin((positional, keywords), self._scale)

        with (
            around_steps(before_step, scaling.end),
            self._sigterm.listening(),
            contextlib.closing(self._objects.batches),
        ):
            while directive := self._follow():
                assert directive.epoch is not None
                self._epoch = epoch = directive.epoch
                self._random.begin_epoch()
                self._objects.batches.begin_epoch(directive.seed, epoch)
                yield epoch
        self._objects.flat_model.release()

    def batches(self) -> Iterator[Any]:
        self._objects.follow_loader(self._epoch or 0)
        with self._random.own(self.rank, self._epoch or 0, *self._channel.place):
            for self._batches, batch in enumerate(self._take_all()):  # noqa: B020
                yield batch
        self._batches = None

    def stop(self) -> None:
        self._stops = True

    def _take_all(self) -> Iterator[Any]:
        batches = self._objects.batches
        if isinstance(batches, IterableBatches):  # the group's streams end with its shortest
            while self._follow(dry=(batch := batches.take(Cursor())) is None) and batch:
                yield batch.value
        else:
            while (directive := self._follow()) and (batch := batches.take(directive.cursor)):
                yield batch.value

    def busy(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _hear(self, answers: Answers) -> tuple[Directive, Answers]:
        """The next directive, and all members' answers."""
        encoded, answers = self._channel.exchange(b"", answers)
        directive = msgspec.msgpack.decode(encoded, type=Directive)
        if directive.failure:
            raise directive.failure.error()
        if directive.kind == "exit":
            raise self._sigterm.exit(directive.exit_code)
        if answers.leaves:
            raise ConnectionLostError(LEFT_ALONE)
        return directive, answers

    def _follow(self, *, dry: bool = False) -> Directive | None:
        """None if the loop that asked is over."""
        directive, answers = self._hear(Answers(self._sigterm.has_come, dry, self._stops))
        self.rank, self._scale = directive.rank, directive.scale
        if self._epoch is not None and directive.seed != self._seed:  # another history has won
            self._objects.batches.begin_epoch(directive.seed, self._epoch)
        self._seed = directive.seed
        self._take_changes(directive)
        return None if directive.kind == "end" or answers.dry else directive

    def _take_changes(self, directive: Directive) -> None:
        objects = self._objects
        if directive.changes[1] and not objects.is_sharded:
            objects.inner.clear_state()
        arrays = {name: np.empty(d.shape, BY_NAME[d.dtype]) for name, d in directive.arrays.items()}
        self._channel.share_arrays(arrays.values())
        if directive.writes.numbers:
            objects.tensors.look_again()
        if directive.inventory:
            objects.tensors.adopt(directive.inventory)
        if directive.writes.numbers:
            with objects.following_the_model():
                objects.flat_model.receive(directive.writes)
        local, whole = (state_codec.rebuild(each, arrays) for each in directive.changes)
        if whole:
            self._start_again(whole)
        if objects.schedules and "schedule" in local:
            objects.schedules.load(local["schedule"])
        load_settings(objects.inner, local["settings"])

    def _start_again(self, whole: dict[str, Any]) -> None:
        objects, trainable = self._objects, set(whole["trainable"])
        if whole["optimizer"] is not None:
            objects.inner.load(whole["optimizer"])
        objects.inner.drop_gradients()
        load_extra(objects.extra, whole["extra"])
        load_unlisted(objects.tensors.model, whole["unlisted"])
        for name in trainable ^ objects.flat_model.trainable:
            objects.tensors.items[name].tensor.requires_grad_(name in trainable)
