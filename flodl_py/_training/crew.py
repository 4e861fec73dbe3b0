"""A DDP group as one replica. Its speaker is an ordinary rank, and the other members follow it.

Each time the script asks for an epoch or a batch, the speaker's trainer decides, and one order
tells the followers what it decided and what it changed. So they need no clock and no connection.
"""

import contextlib
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
import numpy as np
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from flodl_py._base.run_name import find_run_name
from flodl_py._client.connecting import find_replica_destination
from flodl_py._protocol.records import Failure
from flodl_py._reduce.dtypes import BY_NAME, Array
from flodl_py._training import tree
from flodl_py._training.feed import IterableFeed
from flodl_py._training.huddle import Answers, Huddle
from flodl_py._training.inner import extra_state, load_extra, load_settings, settings_of
from flodl_py._training.inventory import Description
from flodl_py._training.link import Link
from flodl_py._training.metrics import Metrics
from flodl_py._training.parts import Parts
from flodl_py._training.ranges import Ranges
from flodl_py._training.signals import Drain
from flodl_py._training.state import Options, State
from flodl_py._training.trainer import Trainer
from flodl_py.errors import ConfigError, ConnectionLostError, FlodlError

T = TypeVar("T")
_Kind: TypeAlias = Literal["go on", "end", "exit", "fail"]


class _Order(msgspec.Struct, array_like=True):
    kind: _Kind
    failure: Failure | None = None
    rank: int = -1
    seed: int = 0
    epoch: int | None = None
    cursor: tuple[Ranges, int] = ((), 0)  # of the batch
    written: tuple[str, ...] = ()  # the model's tensors that follow the order
    changes: Any = None  # a tree, whose arrays follow too
    arrays: dict[str, Description] = {}


def join_as_crew(
    group: object, given: tuple[Any, Any, Any, Any, Any, Any], options: Options, metrics: Metrics
) -> "Speaker | Follower":
    huddle = Huddle(group)
    parts = Parts(*given, huddle.place)
    sizes = [size // huddle.place.members for size in huddle.gather(parts.feed.profile.batch)]
    if len(set(sizes)) > 1:
        raise ConfigError(
            f"The members of an inner_group need one batch size, but have {sizes}. DDP weighs "
            "them all alike."
        )
    return Speaker(huddle, parts, options, metrics) if huddle.speaks else Follower(huddle, parts)


class Speaker:
    def __init__(self, huddle: Huddle, parts: Parts, options: Options, metrics: Metrics) -> None:
        self._huddle = huddle
        self._drain = Drain()
        self._told = (-1, -1, -1)  # the counts of changes, as of the last order
        with self._sharing_failure():
            destination = find_replica_destination(speaks=True)
            assert destination
            self._state = State(parts, options, find_run_name())
            self._trainer = Trainer(Link(destination), self._state, metrics, self._drain)
        self._tell("go on")

    @property
    def rank(self) -> int:
        return self._trainer.rank

    @property
    def is_leader(self) -> bool:
        return self._trainer.is_leader

    def epochs(self, count: int) -> Iterator[int]:
        return self._announced(self._trainer.epochs(count))

    def batches(self) -> Iterator[Any]:
        return self._announced(self._trainer.batches())

    def busy(self) -> contextlib.AbstractContextManager[None]:
        return self._trainer.busy()

    def _announced(self, values: Generator[T, None, None]) -> Iterator[T]:
        with contextlib.closing(values):
            while True:
                with self._sharing_failure():
                    found = list(islice(values, 1))
                if self._tell("go on" if found else "end").dry or not found:
                    return
                yield found.pop()

    @contextlib.contextmanager
    def _sharing_failure(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            order = _Order("exit")
            if isinstance(error, FlodlError) and type(error) is not FlodlError:
                order = _Order("fail", Failure.of(error))
            elif isinstance(error, Exception):
                text = f"The first member of this inner_group failed: {error!r}"
                order = _Order("fail", Failure("peer", text, self._huddle.speaker))
            with contextlib.suppress(ConnectionLostError):
                self._huddle.exchange(msgspec.msgpack.encode(order), Answers())
            raise

    def _tell(self, kind: _Kind) -> Answers:
        arrays: dict[str, Array] = {}
        with self._sharing_failure():
            order = self._write_order(kind, arrays)
        _, answers = self._huddle.exchange(msgspec.msgpack.encode(order), Answers())
        self._huddle.share_arrays(arrays.values())
        self._huddle.share_tensors(self._state.parts.tensors(order.written))
        if answers.signalled:
            self._drain.ask("SIGTERM to a member of its inner_group")
        return answers

    def _write_order(self, kind: _Kind, arrays: dict[str, Array]) -> _Order:
        state, parts = self._state, self._state.parts
        counts = (state.resets, state.replica.writes, parts.schedule.moves if parts.schedule else 0)
        was_reset, was_written, has_moved = (
            a != b for a, b in zip(counts, self._told, strict=True)
        )
        self._told = counts
        local: dict[str, object] = {"settings": settings_of(parts.optimizer)}
        if parts.schedule and has_moved:
            local["schedule"] = parts.schedule.snapshot()
        changes = [tree.flatten(local, "local", arrays, lenient=True), None]
        if was_reset:
            whole = parts.inner.state(), extra_state(parts.extra)
            changes[1] = tree.flatten(whole, "whole", arrays)
        written = tuple(state.names) if was_reset else state.progress.shared if was_written else ()
        described = {name: Description(a.dtype.name, a.shape) for name, a in arrays.items()}
        where = state.progress.seed, state.epoch, parts.feed.cursor
        return _Order(kind, None, self.rank, *where, written, changes, described)


class Follower:
    is_leader = False

    def __init__(self, huddle: Huddle, parts: Parts) -> None:
        self._huddle = huddle
        self._parts = parts
        self._drain = Drain()
        find_replica_destination(speaks=False)  # it may be needed to start the daemons
        self._obey()

    def epochs(self, count: int) -> Iterator[int]:
        epoch = None

        def before_step(optimizer: Optimizer, *_: object) -> None:
            self._parts.inner.before_step(optimizer, epoch)

        hook = register_optimizer_step_pre_hook(before_step)
        with hook, self._drain.listening(), contextlib.closing(self._parts.feed):
            while order := self._obey():
                assert order.epoch is not None
                epoch = order.epoch
                self._parts.feed.begin_epoch(order.seed, epoch)
                yield epoch

    def batches(self) -> Iterator[Any]:
        feed = self._parts.feed
        if isinstance(feed, IterableFeed):  # the group's streams end with its shortest
            while self._obey(dry=(batch := feed.take((), 0)) is None) and batch:
                yield batch.value
        else:
            while (order := self._obey()) and (batch := feed.take(*order.cursor)):
                yield batch.value

    def busy(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _obey(self, *, dry: bool = False) -> _Order | None:
        """None if the loop that asked is over."""
        encoded, answers = self._huddle.exchange(b"", Answers(self._drain.asked, dry))
        order = msgspec.msgpack.decode(encoded, type=_Order)
        if order.failure:
            raise order.failure.error()
        if order.kind == "exit":
            raise SystemExit(0)
        self.rank = order.rank
        self._take_changes(order)
        return None if order.kind == "end" or answers.dry else order

    def _take_changes(self, order: _Order) -> None:
        parts = self._parts
        arrays = {name: np.empty(d.shape, BY_NAME[d.dtype]) for name, d in order.arrays.items()}
        self._huddle.share_arrays(arrays.values())
        self._huddle.share_tensors(parts.tensors(order.written))
        local, whole = (tree.rebuild(each, arrays) for each in order.changes)
        if whole:
            parts.inner.load(whole[0])
            parts.inner.drop_gradients()
            load_extra(parts.extra, whole[1])
        if parts.schedule and "schedule" in local:
            parts.schedule.load(local["schedule"])
        load_settings(parts.optimizer, local["settings"])
