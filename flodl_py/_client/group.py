"""The collectives, as the caller sees them."""

import contextlib
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self, get_args

from flodl_py._base import arguments
from flodl_py._base.limits import MAX_NOTE_BYTES
from flodl_py._client.exchange import Exchange, exchange_with_room
from flodl_py._client.runner import NO_PAYLOAD, PLAIN, RoundRunner
from flodl_py._client.session import Session, group_number
from flodl_py._client.tensors import Tensor, as_list
from flodl_py._client.votes import FirstError
from flodl_py._protocol.records import Call, Contribution
from flodl_py._reduce.dtypes import Array
from flodl_py._reduce.layout import encode_schema
from flodl_py._reduce.ops import Op, ReduceOp
from flodl_py._reduce.wires import Wire
from flodl_py.errors import ConfigError

_WIRES, _OPS = get_args(Wire), get_args(ReduceOp)
_BARRIER = Call("barrier", encode_schema([]))


@dataclass(frozen=True)
class Round:
    """How a collective ended. It is the same on every rank."""

    __module__ = "flodl_py"  # for pickles

    number: int  # counts the group's collectives, from 1
    mass: float  # the sum of the weights of `ranks`
    ranks: tuple[int, ...]  # whose tensors the result stands for
    rejected: tuple[int, ...]  # who was left out of an average for NaN or infinity
    _notes: dict[int, bytes] = field(default_factory=dict, repr=False, compare=False)


def _close(session: Session, lock: threading.Lock, clean: bool) -> None:
    # Only the thread that holds the lock may write, or give up the result that it is reading.
    if lock.acquire(blocking=False):
        try:
            session.close(clean=clean)
        finally:
            lock.release()
    else:
        session.interrupt()


def _close_when_dropped(session: Session, lock: threading.Lock) -> None:
    _close(session, lock, clean=not hasattr(sys, "last_value"))  # set by an uncaught exception


class Group:
    """The ranks of a run. Get one from `flodl_py.connect()`.

    Every member must call the same collectives in the same order. A call waits for late ranks,
    and changes its tensors only once the round is committed, so after an error they are as they
    were. KeyboardInterrupt during a call takes this rank out of the run.
    """

    def __init__(self, _session: Session) -> None:
        self._session = _session
        self._runner = RoundRunner(_session)
        self._lock = threading.Lock()
        self._subgroups_lock = threading.Lock()
        self._subgroups = Counter[tuple[tuple[int, ...], str]]()  # made since a certain round
        self._counted_from = _session.last.number if hasattr(_session, "last") else 0
        self._parent: Group | None = None  # kept, since dropping it would leave the run
        self._first_error: FirstError | None = None  # while an agreement runs its steps
        weakref.finalize(self, _close_when_dropped, _session, self._lock)

    @property
    def rank(self) -> int:
        return self._session.rank

    @property
    def members(self) -> tuple[int, ...]:
        """The live ranks, sorted, as of the last round."""
        return self._session.last.members

    def average(
        self,
        tensors: Iterable[Tensor],
        weight: float = 1.0,
        wire: Wire = "f32",
        feedback: str | None = None,
    ) -> Round:
        """Replace `tensors` by the sum of weight x tensor over the sum of the weights.

        A rank with weight 0 sends nothing and still gets the result. So does a rank whose tensors
        hold NaN or infinity: it is named in `rejected`. With no mass at all, nothing changes.
        A `wire` other than "f32" rounds all but f64 between hosts, to send fewer bytes. What it
        rounds away is added to the next round with the same `feedback` key.
        """
        return self._average(tensors, weight, wire, feedback)

    def all_reduce(self, tensors: Iterable[Tensor], op: ReduceOp = "sum") -> Round:
        """Replace `tensors` by their sum, min, max, prod, and, or or xor over the ranks."""
        arguments.check_choice("op", op, _OPS)
        return self._in_place(op, tensors, PLAIN)

    def broadcast(self, tensors: Iterable[Tensor], root: int = 0) -> Round:
        """Replace `tensors` by the root's, bit for bit."""
        root = arguments.checked_rank(root, "root")
        contribution = Contribution(0, 1.0, root == self.rank)
        return self._in_place("broadcast", tensors, contribution, root=root)

    def all_gather(self, tensor: Tensor) -> dict[int, Tensor]:
        """A new tensor for each rank that took part, on the device of `tensor`."""
        with self._lock:
            return self._runner.gather(tensor)

    def reduce_scatter(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        """A new tensor: this member's equal slice of axis 0 of what `all_reduce` would give."""
        arguments.check_choice("op", op, _OPS)
        with self._lock:
            return self._runner.scatter(tensor, op)

    def exchange(
        self, tensors: Mapping[int, Tensor], max_chunk_bytes: int | None = None
    ) -> dict[int, Tensor]:
        """Send each rank its tensor, and return a new one from each rank that addressed this one.

        The tensors may differ only in their number of rows. No row moves until every rank has
        made room and voted yes, and at most `max_chunk_bytes` are on their way to this rank at a
        time. A rank that fails raises its own error, and the others raise `PeerFailedError`.
        """
        with self._leaving_if_interrupted(), self._lock:
            return Exchange(self._runner, self._first_error).run(tensors, max_chunk_bytes)

    def subgroup(self, ranks: Iterable[int]) -> "Group | None":
        """A group of these members, whose rounds run apart from this one's. None on other ranks.

        It waits for nobody. Each of `ranks` must make the same call, in the same order among its
        calls for those ranks and its calls of `admit`. Ranks keep their numbers.
        """
        return self._subgroup(ranks, "")

    def barrier(self) -> None:
        """Return once every live rank has called this."""
        with self._lock:
            self._runner.run(_BARRIER, PLAIN, NO_PAYLOAD)

    def admit(self) -> Round:
        """Let in the ranks that wait in `connect()`. `ranks` and `members` then include them."""
        if self._parent:
            raise ConfigError("A subgroup cannot grow. Call admit() on the whole group.")
        done = self._in_place("admit", [], PLAIN)
        self._count_subgroups_afresh()
        return done

    def close(self) -> None:
        """Leave the run. From another thread, this makes a waiting collective fail."""
        _close(self._session, self._lock, clean=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        _close(self._session, self._lock, clean)

    def __repr__(self) -> str:
        return f"<flodl_py.Group rank={self.rank} members={self.members}>"

    def _average(
        self,
        tensors: Iterable[Tensor],
        weight: float,
        wire: Wire,
        feedback: str | None = None,
        *,
        note: bytes = b"",
        grace_s: float | None = None,
    ) -> Round:
        """`note` reaches every rank with the commit. After `grace_s` the late are left out."""
        arguments.check_choice("wire", wire, _WIRES)
        arguments.check_key(feedback)
        weight = arguments.checked_weight(weight)
        if len(note) > MAX_NOTE_BYTES:
            raise ConfigError(f"A note holds {MAX_NOTE_BYTES} bytes, but this has {len(note)}.")
        contribution = Contribution(0, weight, weight > 0, note=note, grace_s=grace_s)
        return self._in_place("average", tensors, contribution, wire, feedback=feedback)

    def _all_to_all(
        self, tensors: Mapping[int, Tensor], deliver: Callable[[dict[int, Array]], None]
    ) -> None:
        with self._lock:
            exchange_with_room(self._runner, tensors, deliver)

    @contextlib.contextmanager
    def _leaving_if_interrupted(self) -> Iterator[None]:
        """For a call of several rounds, whose peers would otherwise wait for the rest."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception):
                self.__exit__(type(error), error, None)
            raise

    def _count_subgroups_afresh(self) -> None:
        """After a round at which the ranks' counts may differ: some are new, or stopped early."""
        with self._subgroups_lock:
            self._counted_from = self._session.last.number
            self._subgroups.clear()

    def _subgroup(self, ranks: Iterable[int], label: str) -> "Group | None":
        """Calls with different labels may come in any order."""
        listed = arguments.checked_ranks(ranks)
        if strangers := set(listed) - set(self.members):
            raise ConfigError(
                f"A subgroup is made of {self.members}, but got rank {min(strangers)}."
            )
        if self.rank not in listed:
            return None
        with self._subgroups_lock:
            number = group_number(self._counted_from, listed, label, self._subgroups[listed, label])
            group = Group(self._session.subgroup(number, listed))
            self._subgroups[listed, label] += 1
        group._parent, group._runner.faults = self, self._runner.faults
        return group

    def _sit_out(self, away: bool = True) -> None:
        """Rounds stop waiting for this rank. Its next call raises if any ran meanwhile."""
        with self._lock:
            self._session.sit_out(away)

    def _in_place(
        self,
        op: Op,
        tensors: Iterable[Tensor],
        contribution: Contribution,
        wire: Wire = "f32",
        root: int = 0,
        feedback: str | None = None,
        contents: str = "",
        always_rounds: bool = False,
    ) -> Round:
        tensors = as_list(tensors)
        sends = contribution.contributes
        receives = not (op == "broadcast" and sends)
        with self._lock:
            schema, packed = self._runner.stager.pack(tensors, fetch=sends, in_place=receives)
            call = Call(
                op, schema, wire, root, feedback, contents=contents, always_rounds=always_rounds
            )
            reply = self._runner.run(call, contribution, packed)
            if reply.result is not None:
                packed.write(reply.result)
                self._runner.stager.write_back(tensors)
        outcome = reply.outcome
        return Round(outcome.number, outcome.mass, outcome.ranks, outcome.rejected, outcome.notes)
