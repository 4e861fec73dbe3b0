"""How the members of an inner group talk between two batches. The first member is the primary.

They use a gloo group of their own, because the primary may spend hours waiting for a run, which
the user's group would take for a hang, and because reading a directive from a GPU would stall it.
"""

import contextlib
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.distributed_c10d import _get_process_group_store

from flodl_py._reduce.dtypes import U8, Array
from flodl_py._training.batches import Place
from flodl_py.errors import ConfigError, ConnectionLostError

_FRAME_WORDS = 512  # holds most directives, so that one collective carries them and the answers
_HEAD_WORDS = 5  # the directive's length, and the counts of `Answers`
_PATIENCE = timedelta(days=20)  # with the primary. One that has died is noticed by its socket.

_made: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # channels, by the user's group


class Answers(NamedTuple):
    """Whether any member says so."""

    signalled: bool = False
    dry: bool = False  # its stream has ended
    stops: bool = False
    leaves: bool = False  # its script has left the loop


def _as_bytes(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.reshape(-1).view(U8))


def _timeout_of(group: Any) -> timedelta:
    """So that a frozen follower fails its group as soon as it would fail a step of DDP."""
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):  # a backend that does not say
        return dist.constants.default_pg_timeout
    return timeout


class DdpChannel:
    def __init__(self, group: object) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise ConfigError(
                "inner_group must be a torch.distributed.ProcessGroup that this process is in, "
                f"such as dist.group.WORLD, but is {group!r}."
            )
        self.ranks = ranks = sorted(dist.get_process_group_ranks(group))
        self.place = Place(ranks.index(dist.get_rank()), len(ranks))
        self.primary = ranks[0]
        self._theirs = group
        self._failure = ""  # the first, after which the members may be in different collectives
        # Not by `new_group`, whose names differ between processes that are in different groups.
        _made[group] = count = _made.get(group, 0) + 1
        store = PrefixStore(f"flodl/channel/{count}", _get_process_group_store(group))
        timeout = _timeout_of(group) if self.is_primary else _PATIENCE
        self._ours: Any = dist.ProcessGroupGloo(store, *self.place, timeout)

    @property
    def is_primary(self) -> bool:
        return self.place.member == 0

    def gather(self, number: int) -> list[int]:
        numbers = np.zeros(self.place.members, np.int64)
        numbers[self.place.member] = number
        self._sum(numbers)
        return list(numbers.tolist())

    def any(self, flags: list[bool]) -> list[bool]:
        """For each, whether it is set on any member."""
        self._sum(counts := np.array(flags, np.int64))
        return list(map(bool, counts))

    def exchange(
        self, directive: bytes, answers: Answers, timeout_s: float | None = None
    ) -> tuple[bytes, Answers]:
        """Only the primary gives a `directive`, so a sum carries it."""
        frame = np.zeros(_FRAME_WORDS, np.int64)
        frame[:_HEAD_WORDS] = len(directive), *answers
        body = frame[_HEAD_WORDS:].view(U8)
        body[: len(directive)] = np.frombuffer(directive[: len(body)], U8)
        self._sum(frame, timeout_s)
        if (length := int(frame[0])) > len(body):
            body = np.frombuffer(bytearray(directive or length), U8)
            self.share_arrays([body])
        return body[:length].tobytes(), Answers(*map(bool, frame[1:_HEAD_WORDS]))

    def share_arrays(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            with self._members_alive():
                if array.size:
                    self._ours.broadcast(_as_bytes(array), 0).wait()

    def share_tensor(self, flat: torch.Tensor) -> None:
        """From a device it goes by the user's group, which is the quick one."""
        with self._members_alive():
            if flat.is_cpu:
                self._ours.broadcast(flat.view(torch.uint8), 0).wait()
            else:
                dist.broadcast(flat.view(torch.uint8), self.primary, self._theirs)

    def merge(self, array: Array) -> None:
        """Into the primary's. Each byte is zero on all members but one, so a sum keeps its bits."""
        with self._members_alive():
            if array.size:
                self._ours.reduce(_as_bytes(array), 0).wait()

    def _sum(self, numbers: Array, timeout_s: float | None = None) -> None:
        options = dist.AllreduceOptions()
        if timeout_s:
            options.timeout = timedelta(seconds=timeout_s)
        with self._members_alive():
            self._ours.allreduce([torch.from_numpy(numbers)], options).wait()

    @contextlib.contextmanager
    def _members_alive(self) -> Iterator[None]:
        if not self._failure:
            try:
                yield
                return
            except RuntimeError as error:
                self._failure = str(error)
        raise ConnectionLostError(
            f"A member of this inner_group is gone or frozen: {self._failure}. Start all its "
            "members again, and they rejoin the run."
        )
