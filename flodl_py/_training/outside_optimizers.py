"""Optimizers that `join` was not given, and that train nothing of the model's.

Ranks can match their tensors only by class and shapes, so one is shared only if it is unlike any
other, steps in every batch, and does so on all ranks.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import xxhash
from torch.optim import Optimizer

from flodl_py._base.logs import get_logger
from flodl_py._training.optimizer_settings import parameters_of
from flodl_py._training.tensor_index import TensorIndex

_BATCHES = 6  # in a row, which one that takes turns with another seldom has


@dataclass
class _Record:
    signature: str
    first: int  # these two are batches
    last: int
    is_odd: bool = False


class OutsideOptimizers:
    def __init__(self, tensors: TensorIndex) -> None:
        self._tensors = tensors
        self._records: WeakKeyDictionary[Optimizer, _Record] = WeakKeyDictionary()
        self._has_warned = False

    @property
    def candidate(self) -> str:
        """The signature of one that this rank would share."""
        steady = (x for x in self._records.values() if x.last - x.first + 1 >= _BATCHES)
        return min((x.signature for x in steady if not (x.is_odd or self._is_known(x))), default="")

    def note_step(self, optimizer: Optimizer, batch: int) -> None:
        if not (record := self._records.get(optimizer)):
            shapes = repr([(tuple(x.shape), x.dtype) for x in parameters_of(optimizer)])
            signature = f".{type(optimizer).__name__}-{xxhash.xxh32_hexdigest(shapes.encode())}"
            record = self._records[optimizer] = _Record(signature, batch, batch)
        if batch == record.first:  # it may last no longer, as an attack's does
            return
        twins = [
            x
            for x in self._records.values()
            if x.signature == record.signature and x.last > x.first
        ]
        record.is_odd |= batch > record.last + 1 or any(twin is not record for twin in twins)
        record.last = batch
        if record.is_odd:
            self._warn(optimizer)
        elif self._is_known(record):
            self.share(record.signature)

    def share(self, signature: str) -> None:
        for optimizer, record in self._records.items():
            if record.signature == signature and record.last > record.first and not record.is_odd:
                named = {f"{signature}.{i}": x for i, x in enumerate(parameters_of(optimizer))}
                self._tensors.include_as(named)

    def _is_known(self, record: _Record) -> bool:
        return self._tensors.knows(f"{record.signature}.0")

    def _warn(self, optimizer: Optimizer) -> None:
        if not self._has_warned:
            self._has_warned = True
            get_logger("training").warning(
                "an optimizer trains tensors outside the model in only some batches, so they are "
                "not shared",
                optimizer=type(optimizer).__name__,
                shapes=str([list(each.shape) for each in parameters_of(optimizer)[:4]]),
                fix="Pass join() a list of all the optimizers.",
            )
