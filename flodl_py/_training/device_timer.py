"""Times a rank's batches on its GPU. The host's clock would show only how long launching takes."""

from collections import deque

import torch

from flodl_py._localsgd.counter import Batch
from flodl_py._localsgd.local_state import LocalState
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.worker import _timing


class DeviceTimer:
    def __init__(self, tensors: TensorIndex, local: LocalState) -> None:
        self._tensors = tensors
        self._local = local
        self._devices: list[torch.device] = []
        self._gpu: torch.device | None = None  # one is enough, since a step ends on all
        self._start: torch.cuda.Event | None = None  # of the batch in hand
        self._queued: deque[tuple[Batch, torch.cuda.Event, torch.cuda.Event]] = deque()

    def follow_the_model(self) -> None:
        """As a loader opens, since the script may have moved it."""
        weights = (x.tensor for x in self._tensors.items.values() if x.is_weight)
        self._devices = _timing.devices_of(weights)
        self._gpu = next((device for device in self._devices if device.type == "cuda"), None)
        self._local.gpu = _timing.identity(self._gpu) if self._gpu else 0

    def begin_batch(self) -> None:
        self._start = _timing.mark(self._gpu) if self._gpu else None

    def end_batch(self) -> None:
        """Before the machine hears of it. Its time follows when the GPU has come that far."""
        if self._gpu and self._start and (batch := self._local.counter.defer_timing()):
            self._queued.append((batch, self._start, _timing.mark(self._gpu)))
            self._collect()

    def wait(self) -> None:
        """Only ahead of a copy from the device, which would wait as long and take the blame."""
        for device in self._devices:
            _timing.wait_for(device)
        self._collect()

    def _collect(self) -> None:
        while self._queued:
            batch, start, end = self._queued[0]
            if (seconds := _timing.seconds_between(start, end)) is None:
                return
            self._queued.popleft()
            self._local.counter.add_deferred_timing(batch, seconds)
