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
_HEAD_WORDS = 4  # the directive's length, and the counts of `Answers`
_PATIENCE = timedelta(days=20)  # with the primary. One that has died is noticed by its socket.

_made: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # channels, by the user's group


class Answers(NamedTuple):
    """Whether any member says so."""

    signalled: bool = False
    dry: bool = False  # its stream has ended
    stops: bool = False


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
        ranks = sorted(dist.get_process_group_ranks(group))
        self.place = Place(ranks.index(dist.get_rank()), len(ranks))
        self.primary = ranks[0]
        self._theirs = group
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

    def exchange(self, directive: bytes, answers: Answers) -> tuple[bytes, Answers]:
        """Only the primary gives an `directive`, so a sum carries it."""
        frame = np.zeros(_FRAME_WORDS, np.int64)
        frame[:_HEAD_WORDS] = len(directive), *answers
        body = frame[_HEAD_WORDS:].view(U8)
        body[: len(directive)] = np.frombuffer(directive[: len(body)], U8)
        self._sum(frame)
        if (length := int(frame[0])) > len(body):
            body = np.frombuffer(bytearray(directive or length), U8)
            self.share_arrays([body])
        return body[:length].tobytes(), Answers(*map(bool, frame[1:_HEAD_WORDS]))

    def share_arrays(self, arrays: Iterable[Array]) -> None:
        with self._members_alive():
            for array in arrays:
                if array.size:
                    self._ours.broadcast(_as_bytes(array), 0).wait()

    def share_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """From a device they go by the user's group, which is the quick one."""
        pending: list[tuple[Any, torch.Tensor, torch.Tensor]] = []
        with self._members_alive():
            for tensor in (tensor.detach() for tensor in tensors if tensor.numel()):
                flat = (dense := tensor.contiguous()).view(-1).view(torch.uint8)
                if tensor.is_cpu:
                    work = self._ours.broadcast(flat, 0)
                else:
                    work = dist.broadcast(flat, self.primary, self._theirs, async_op=True)
                pending.append((work, tensor, dense))
            for work, tensor, dense in pending:
                work.wait()
                if dense is not tensor:
                    tensor.copy_(dense)

    def _sum(self, numbers: Array) -> None:
        with self._members_alive():
            self._ours.allreduce([torch.from_numpy(numbers)]).wait()

    @contextlib.contextmanager
    def _members_alive(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ConnectionLostError(
                f"A member of this inner_group is gone or frozen: {error}. Start all its members "
                "again, and they rejoin the run."
            ) from None
