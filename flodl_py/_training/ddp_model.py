"""The model of an inner group's member. The first notes what it writes, and the others get that."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct

from flodl_py._localsgd.flat_buffer import FlatBuffer
from flodl_py._localsgd.model_tensor import Fragment, ModelTensor, Piece
from flodl_py._reduce.dtypes import BY_NAME, NAMES, Array, DType
from flodl_py._training.ddp_channel import DdpChannel
from flodl_py._training.flat_model import FlatModel
from flodl_py._training.tensor_index import TensorIndex


class Rows(NamedTuple):
    """A `Piece`, by its tensor's name."""

    name: str
    span: tuple[int, int] | None = None
    start: int = 0


class Layout(Struct, frozen=True, array_like=True):
    """A fragment, as one member describes it to the others."""

    dtype: str
    size: int
    rows: list[Rows]

    @staticmethod
    def of(fragment: Fragment) -> "Layout":
        rows = [
            Rows(item.name, (span.start, span.stop) if span else None, start)
            for item, span, start in fragment.pieces
        ]
        return Layout(NAMES[fragment.dtype], fragment.size, rows)


class Writes(Struct, frozen=True, array_like=True):
    """The fragments that follow a directive. Each is described once, and then has a number."""

    numbers: tuple[int, ...] = ()
    new: dict[int, Layout] = {}
    known: tuple[int, ...] = ()  # if any is new, all that may come again


class MemberModel(FlatModel):
    def __init__(self, tensors: TensorIndex, channel: DdpChannel) -> None:
        super().__init__(tensors)
        self._channel = channel
        self._unsent: dict[Fragment, None] = {}
        self._numbers: WeakKeyDictionary[Fragment, int] = WeakKeyDictionary()
        self._next_number = count()
        self._received: dict[int, Fragment] = {}

    def write(self, fragment: Fragment, values: Array) -> None:
        super().write(fragment, values)
        self._unsent[fragment] = None

    def rebase(self, fragment: Fragment, old: Array, new: Array) -> None:
        super().rebase(fragment, old, new)
        self._unsent[fragment] = None

    def announce(self, *, everything: bool) -> Writes:
        """What `send` will send."""
        if everything:
            self._unsent = dict.fromkeys(_fragments(self._replicated()))
        new = {next(self._next_number): each for each in self._unsent if each not in self._numbers}
        self._numbers.update({each: number for number, each in new.items()})
        return Writes(
            tuple(self._numbers[each] for each in self._unsent),
            {number: Layout.of(each) for number, each in new.items()},
            tuple(self._numbers.values()) if new else (),
        )

    def send(self) -> None:
        fragments, self._unsent = self._unsent, {}
        for fragment in fragments:
            self._channel.share_tensor(self._segments(fragment).gather())

    def receive(self, writes: Writes) -> None:
        if writes.new:
            held = self._received | {n: self._fragment(x) for n, x in writes.new.items()}
            self._received = {number: held[number] for number in writes.known}
        for number in writes.numbers:
            segments = self._segments(self._received[number])
            self._channel.share_tensor(segments.flat)
            segments.scatter()

    def _replicated(self) -> Iterable[ModelTensor]:
        """The tensors that every member holds whole."""
        return self.items.values()

    def _fragment(self, layout: Layout) -> Fragment:
        pieces = [
            Piece(self.items[name], slice(*span) if span else None, start)
            for name, span, start in layout.rows
        ]
        return Fragment(BY_NAME[layout.dtype], slice(0, layout.size), pieces)


def _fragments(items: Iterable[ModelTensor]) -> Iterator[Fragment]:
    by_dtype: dict[DType, list[ModelTensor]] = {}
    for item in items:
        by_dtype.setdefault(item.dtype, []).append(item)
    for alike in by_dtype.values():
        yield from (x for x in FlatBuffer("watched", alike, pads=False).fragments() if x.size)
