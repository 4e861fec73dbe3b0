"""The tensors of one rank's exchange: those that it sends, and the room for those that it gets."""

import math
import sys
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np

from flodl_py._base.arguments import checked_rank
from flodl_py._base.limits import GIB, KIB, MAX_ROUND_BYTES, MIB
from flodl_py._base.memory import available_bytes
from flodl_py._client.tensors import Stager, Tensor, as_torch, is_torch
from flodl_py._reduce.dtypes import BY_NAME, NAMES, U8, Array, Bytes
from flodl_py.errors import ConfigError, FlodlError

_UNCHECKED_BYTES = 64 * MIB  # below this, asking for the free memory would slow the exchange
_HEADROOM = 2  # times what a rank sends, or got last time, for which it has room at once
_SMALL_BYTES = 512 * KIB


class NoRoomError(FlodlError, MemoryError):
    """This rank cannot hold what it is sent."""


class RowType(NamedTuple):
    """What all tensors of an exchange have in common."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return BY_NAME[self.dtype].itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(['n', *map(str, self.shape)])}]"


class ExchangeBuffers:
    def __init__(self, tensors: Mapping[int, Tensor], stager: Stager) -> None:
        if not isinstance(tensors, Mapping):
            raise ConfigError(
                f"exchange takes a mapping from rank to tensor, but got {type(tensors).__name__}."
            )
        given = {checked_rank(rank, "A destination"): tensors[rank] for rank in tensors}
        for rank, tensor in given.items():
            _check_tensor(rank, tensor)
        arrays = stager.arrays(list(given.values()), fetch=True, in_place=False)
        self.outgoing = dict(zip(given, arrays, strict=True))
        self.row = _common_row(self.outgoing)
        if (nbytes := sum(array.nbytes for array in arrays)) > MAX_ROUND_BYTES:
            raise ConfigError(
                f"A rank sends at most {MAX_ROUND_BYTES // GIB} GiB in an exchange, but these "
                f"tensors hold {nbytes} bytes. Split the rows over several calls."
            )
        self._model: Tensor = next(iter(given.values()), None)
        self.is_torch = is_torch(self._model)
        self.is_on_device = self.is_torch and not cast(Tensor, self._model).is_cpu
        self.sources: dict[int, Bytes] = {}
        self.targets: dict[int, Bytes] = {}
        self._checked_bytes = 0
        self._room: Array | None = None
        self._incoming: dict[int, Array] = {}
        self._results: dict[int, Tensor] = {}

    def likely_room(self, rank: int, last_bytes: int, cap_bytes: int | None) -> int | None:
        """For the others' rows, before their sizes are known. None if that much is not free."""
        sent_bytes = sum([array.nbytes for array in self.outgoing.values()])
        room_bytes = _HEADROOM * max(sent_bytes, last_bytes, _SMALL_BYTES)
        room_bytes = min(room_bytes, cap_bytes or MAX_ROUND_BYTES, MAX_ROUND_BYTES)
        needed = room_bytes + (self.outgoing[rank].nbytes if rank in self.outgoing else 0)
        try:
            _check_room(needed)
            np.empty(needed, U8)  # which a limit on the address space would refuse
        except MemoryError:
            return None
        self._checked_bytes = needed
        return room_bytes

    def reserve(
        self, rank: int, row: RowType | None, rows: Mapping[int, int], peers_use_torch: bool
    ) -> None:
        """Allocate the result, and put this rank's own rows there."""
        if row is None:
            return
        if (nbytes := sum(rows.values()) * row.nbytes) > self._checked_bytes:
            _check_room(nbytes)  # else the peers count on this rank already
        # One allocation takes far fewer page faults than several, and malloc reuses it sooner.
        self._room, stop = np.empty((sum(rows.values()), *row.shape), BY_NAME[row.dtype]), 0
        for source in sorted(rows):
            start, stop = stop, stop + rows[source]
            self._incoming[source] = self._room[start:stop]
            self.targets[source] = _bytes_of(self._incoming[source])
            if self.is_on_device:
                self._results[source] = self._model.new_empty((rows[source], *row.shape))
        if self._model is None:
            self.is_torch = peers_use_torch and sys.modules.get("torch") is not None
        if not self.is_on_device:
            wrap = as_torch if self.is_torch else np.asarray
            self._results = {source: wrap(array) for source, array in self._incoming.items()}
        if rank in self.outgoing:
            np.copyto(self._incoming[rank], self.outgoing[rank])

    def flatten(self, rank: int) -> None:
        """For chunks, which cut the rows anywhere. So nothing is left to allocate after a vote."""
        leaving = {target: array for target, array in self.outgoing.items() if target != rank}
        copies = [a for a in leaving.values() if not (a.flags.c_contiguous and a.dtype.isnative)]
        if copies:
            _check_room(sum(array.nbytes for array in (*copies, *self._incoming.values())))
        for target, array in leaving.items():
            native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            self.sources[target] = _bytes_of(native)

    def deliver(self) -> dict[int, Tensor]:
        """The result, once `targets` are filled."""
        if self.is_on_device:
            for source, array in self._incoming.items():
                self._results[source].copy_(as_torch(array))
        return self._results

    def release(self) -> None:
        """An error's traceback keeps this object, and may itself be kept for long."""
        for held in (self.outgoing, self.sources, self.targets, self._incoming, self._results):
            held.clear()
        self._room = None


def _check_tensor(rank: int, tensor: Tensor) -> None:
    if is_torch(tensor):
        from flodl_py.worker._staging import check_tensor

        check_tensor(rank, tensor, in_place=False)
    elif not isinstance(tensor, np.ndarray | np.generic):
        raise ConfigError(
            f"The rows for rank {rank} must be a numpy array or a torch tensor, "
            f"not {type(tensor).__name__}."
        )
    if not tensor.ndim:
        raise ConfigError(f"The tensor for rank {rank} has no axis of rows. Try .reshape(1).")


def _common_row(arrays: Mapping[int, Array]) -> RowType | None:
    ranks: dict[RowType, int] = {}
    for rank, array in arrays.items():
        name = NAMES.get(array.dtype) or (
            None if array.dtype.isnative else NAMES.get(array.dtype.newbyteorder("="))
        )
        if name is None:
            raise ConfigError(
                f"The tensor for rank {rank} has dtype {array.dtype}, which a round cannot carry."
            )
        ranks.setdefault(RowType(name, array.shape[1:]), rank)
    if len(ranks) > 1:
        sides = " and ".join(f"{row} for rank {rank}" for row, rank in list(ranks.items())[:2])
        raise ConfigError(
            f"The tensors of an exchange may differ only in their number of rows, but are {sides}."
        )
    return next(iter(ranks), None)


def _check_room(needed: int) -> None:
    """The kernel grants more than it has, and kills the process that then uses it."""
    if needed > _UNCHECKED_BYTES and needed > (available := available_bytes()):
        raise NoRoomError(
            f"This rank needs {needed} bytes for the exchange, but has {available} free. "
            "max_chunk_bytes does not shrink the result: send it fewer rows in one call."
        )


def _bytes_of(array: Array) -> Bytes:
    return array.reshape(-1).view(U8)
