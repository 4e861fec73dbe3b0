"""An inner group whose model FSDP2 has sharded. It is a DDP group in which no member has it all.

While the primary is inside the machine, the followers wait for its directive. Meanwhile they serve
its requests to read and write their shards.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import msgspec
import torch

from flodl_py._base.deadlines import Deadlines
from flodl_py._reduce.dtypes import Array
from flodl_py._training import fsdp_requests as r
from flodl_py._training.ddp_channel import Answers
from flodl_py._training.ddp_group import LEFT_ALONE, Directive, Follower, MemberObjects, Primary
from flodl_py._training.fsdp_layout import check_layout, fsdp_modules, reshard
from flodl_py._training.fsdp_model import ShardedIndex, ShardedModel
from flodl_py._training.fsdp_optimizer import ShardedOptimizer
from flodl_py._training.optimizer_hooks import around_steps
from flodl_py._training.optimizer_settings import parameters_of
from flodl_py.errors import ConnectionLostError
from flodl_py.worker._shards import local_part
from flodl_py.worker._values import are_finite

_read_request = msgspec.msgpack.Decoder(r.Request).decode


class _MemberLostError(Exception):
    """Not a `ConnectionLostError`, which the machine would try to mend by connecting again."""


class ShardedObjects(MemberObjects):
    is_sharded = True
    inner: ShardedOptimizer

    def _bind(self, model: torch.nn.Module) -> tuple[ShardedIndex, ShardedOptimizer, ShardedModel]:
        check_layout(model, self.channel.ranks)
        self.modules = fsdp_modules(model)
        self.asker: int | None = None  # the primary's thread, while the followers wait for it
        tensors = ShardedIndex(model, parameters_of(*self.optimizers), self._ask)
        inner = ShardedOptimizer(self.optimizers, tensors, self.extra, self.channel, self._ask)
        flat_model = ShardedModel(tensors, self.channel, self._ask)
        self._never_frozen = flat_model.trainable  # since the last step
        return tensors, inner, flat_model

    def own_optimizer_state(self) -> None:
        """Each member has loaded its shards by request."""

    def following_the_model(self) -> contextlib.AbstractContextManager[None]:
        return self.inner.following_own_part()

    def note_frozen(self) -> None:
        self._never_frozen &= self.flat_model.trainable

    def begin_step(self) -> bool:
        """Returns whether a weight may have thawed, which is the same on every member."""
        reshard(self.modules)
        before, self._never_frozen = self._never_frozen, self.flat_model.trainable
        return not self._never_frozen <= before

    def serve(self, request: r.Request, *arrays: Array) -> object:
        match request:
            case r.Read(of_optimizer=True) | r.Write(of_optimizer=True):
                r.transfer(request, self.inner.named, self.channel, *arrays)
            case r.Read(layout) | r.Write(layout) | r.Rebase(layout):
                tensors = {x.name: self.tensors.items[x.name].tensor for x in layout.rows}
                r.transfer(request, tensors, self.channel, *arrays)
            case r.AreFinite(names):
                own = map(local_part, self.tensors.named(names))
                return not any(self.channel.any([not are_finite(own)]))
            case _:
                return self.inner.serve(request)
        return None

    def meet_to_leave(self, directive: bytes, answers: Answers) -> tuple[bytes, Answers]:
        """The wait is short, since an error may be this member's alone, unlike a `break`."""
        self.tensors.model.state_dict()  # which reshards even in the midst of a forward
        return self.channel.exchange(directive, answers, Deadlines.from_environment().connect_s)

    def _ask(self, request: r.Request, /, *arrays: Array) -> Any:
        if self.asker is None:
            raise _MemberLostError(LEFT_ALONE)
        if self.asker != threading.get_ident():  # two requests at once would mix their bytes
            raise RuntimeError("Only the script's thread can read or write a sharded model.")
        directive = Directive("serve", request=msgspec.msgpack.encode(request))
        try:
            if self.channel.exchange(msgspec.msgpack.encode(directive), Answers())[1].leaves:
                raise ConnectionLostError(LEFT_ALONE)
            return self.serve(request, *arrays)
        except ConnectionLostError as error:
            self.asker = None
            raise _MemberLostError(str(error)) from None


def _together(
    objects: ShardedObjects,
    epochs: Generator[int, None, None],
    on_thaw: Callable[[], object],
    on_leaving: Callable[[], None],
) -> Generator[int, None, None]:
    """The members also meet at the two other places where the primary may need the shards."""
    thread = threading.get_ident()

    def before_step(*_: object) -> None:
        if threading.get_ident() == thread and objects.begin_step():
            on_thaw()

    # Ahead of the hooks that `epochs` adds, which look at the model.
    with around_steps(before_step, objects.inner.after_step), contextlib.closing(epochs):
        for epoch in epochs:
            try:
                yield epoch
            except GeneratorExit:
                if not sys.is_finalizing():
                    on_leaving()
                raise


class ShardedPrimary(Primary):
    _objects: ShardedObjects

    def epochs(self, count: int) -> Generator[int, None, None]:
        epochs = super().epochs(count)
        return _together(self._objects, epochs, self._note_thaws, partial(self._leave, epochs))

    @contextlib.contextmanager
    def _in_the_machine(self) -> Iterator[None]:
        reshard(self._objects.modules)
        with self._sharing_failure(), self._asking():
            yield
        self._objects.note_frozen()

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        self._objects.asker = threading.get_ident()
        try:
            yield
        except _MemberLostError as error:
            raise ConnectionLostError(str(error)) from None
        finally:
            self._objects.asker = None

    def _note_thaws(self) -> None:
        with self._in_the_machine():
            self._driver.replica.weights.watch_for_thaws()
        self._say(Directive("release"))

    def _leave(self, epochs: Generator[int, None, None]) -> None:
        """It may be this replica's turn to save, for which it needs every member."""
        with contextlib.suppress(ConnectionLostError, _MemberLostError), contextlib.closing(epochs):
            self._objects.meet_to_leave(msgspec.msgpack.encode(Directive("leave")), Answers())
            try:
                with self._asking():
                    epochs.close()
            finally:
                self._say(Directive("release"))


class ShardedFollower(Follower):
    _objects: ShardedObjects

    def epochs(self, count: int) -> Generator[int, None, None]:
        hear = partial(self._hear, Answers())
        return _together(self._objects, super().epochs(count), hear, self._leave)

    def _hear(self, answers: Answers) -> tuple[Directive, Answers]:
        reshard(self._objects.modules)
        directive, heard = super()._hear(answers)
        if directive.kind == "serve":
            self._objects.tensors.look_again()
        while directive.kind == "serve":
            self._objects.serve(_read_request(directive.request))
            directive, heard = super()._hear(answers)
        if directive.kind == "leave":
            self._hear(answers)
            raise ConnectionLostError(LEFT_ALONE)
        return directive, heard

    def _take_changes(self, directive: Directive) -> None:
        super()._take_changes(directive)
        self._objects.note_frozen()

    def _leave(self) -> None:
        with contextlib.suppress(ConnectionLostError):
            encoded, _ = self._objects.meet_to_leave(b"", Answers(leaves=True))
            if msgspec.msgpack.decode(encoded, type=Directive).kind == "leave":
                self._hear(Answers())
