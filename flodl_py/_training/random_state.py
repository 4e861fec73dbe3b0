"""Gives each rank random numbers of its own while it trains, and leaves the script's alone outside.

Ranks with one seed would draw the same dropout masks and batches, and a resumed run those of its
first epoch. Between epochs, though, a script may count on every rank drawing alike.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash


class RandomState:
    def __init__(self) -> None:
        self._as_epoch_began: dict[str, Any] | None = None
        self._script: dict[str, Any] | None = None  # while the rank's own is in use
        self._pending: dict[str, Any] | None = None
        self._devices = contextlib.ExitStack()  # gives the script its generators there back

    def state(self, *, in_epoch: bool) -> dict[str, Any]:
        """For a rank that will run this epoch from its start."""
        return self._pending or (in_epoch and self._as_epoch_began) or self._script or _capture()

    def load_later(self, state: dict[str, Any]) -> None:
        """As the next epoch begins, so that the script's set-up draws what it drew before."""
        self._pending = state

    def begin_epoch(self) -> None:
        self.end_own()
        if self._pending:
            _restore(self._pending)
        self._pending, self._as_epoch_began = None, _capture()

    @contextlib.contextmanager
    def own(self, *place: int) -> Iterator[None]:
        """Seeded by the script's state, and by a `place` that no other rank or time has."""
        if self._script is not None:
            yield
            return
        self._script = script = _capture()
        seed = xxhash.xxh32_intdigest(script["torch"].numpy().tobytes() + repr(place).encode())
        # Not `torch.manual_seed`, which takes a lock that a data worker may be forked with.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._devices.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            torch.cuda.manual_seed_all(seed)
        if torch.backends.mps.is_available():
            self._devices.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            if self._script is script:
                self.end_own()

    def end_own(self) -> None:
        if self._script is not None:
            _restore(self._script)
            self._devices.close()
            self._script = None


def _capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }


def _restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    torch.set_rng_state(state["torch"])
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
