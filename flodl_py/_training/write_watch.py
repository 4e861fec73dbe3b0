"""Notices weights that the script writes to between steps, as by a clamp or `load_state_dict`.

A tensor's version counter is free to read, but misses a write through `.data`, and counts one that
was undone. So now and then, and between epochs, a checksum has the last word.
"""

from operator import attrgetter

import torch

from flodl_py.worker._shards import local_part
from flodl_py.worker._values import checksums

_STEPS_A_CHECKSUM = 128  # which keeps its two passes over the weights far below 1% of the steps
_EARLY_STEPS = (1, 4, 16)
_REMEMBERED_STEPS = 4 * _STEPS_A_CHECKSUM
_version = attrgetter("_version")


class WriteWatch:
    def __init__(self) -> None:
        self._weights: dict[str, torch.Tensor] = {}
        self._versions: list[int] | None = None  # None within a step
        self._sums: dict[str, int] = {}
        self._undone: set[str] = set()  # whose version has moved and whose values have not
        self._last_written: dict[str, int] = {}  # in which step
        self._steps = 0
        self._is_between_epochs = True
        self._was_written_between = False

    @property
    def recent(self) -> set[str]:
        oldest = self._steps - _REMEMBERED_STEPS
        return {name for name, step in self._last_written.items() if step > oldest}

    @property
    def trainable(self) -> list[bool]:
        return [weight.requires_grad for weight in self._weights.values()]

    def watch(self, weights: dict[str, torch.Tensor]) -> None:
        """Another tensor under a known name is a write too."""
        self.look()
        for name, weight in weights.items():
            if self._weights.get(name, weight) is not weight:
                self._last_written[name] = self._steps
                self._was_written_between |= self._is_between_epochs
        self._weights = {name: each for name, each in weights.items() if not each.is_inference()}
        self.mark(with_sums=True)

    def pop_between_epochs(self) -> bool:
        """Whether a write was made there, since the last call."""
        self.look()
        was_written, self._was_written_between = self._was_written_between, False
        return was_written

    def forget(self) -> None:
        """The writes so far, which a repair has undone."""
        self._last_written.clear()

    def after_window(self, *, is_between_epochs: bool) -> None:
        self._is_between_epochs, self._was_written_between = is_between_epochs, False
        self.mark(with_sums=is_between_epochs)

    def before_step(self) -> None:
        self.look()
        self._is_between_epochs = False
        self._versions = None

    def after_step(self) -> None:
        self._steps += 1
        is_early = self._steps in _EARLY_STEPS
        self.mark(with_sums=is_early or not self._steps % _STEPS_A_CHECKSUM)

    def mark(self, *, with_sums: bool) -> None:
        """What the weights hold now is not the script's own writing."""
        self._versions = list(map(_version, self._weights.values()))
        self._sums = {}
        if with_sums:
            self._sums = self._sums_of([n for n, w in self._weights.items() if w.requires_grad])

    def look(self) -> None:
        """For writes since the last `mark`."""
        versions = list(map(_version, self._weights.values()))
        if self._versions is None or (versions == self._versions and not self._sums):
            return
        rows = zip(self._weights, versions, self._versions, strict=True)
        moved = {name for name, now, before in rows if now != before}
        sums = self._sums_of(list(self._sums))
        changed = {name for name, value in sums.items() if value != self._sums[name]}
        self._undone |= (moved & sums.keys()) - changed
        written = changed | (moved - self._undone)
        self._was_written_between |= self._is_between_epochs and bool(written)
        self._last_written |= dict.fromkeys(written, self._steps)
        self._versions, self._sums = versions, sums

    def _sums_of(self, names: list[str]) -> dict[str, int]:
        sums = checksums(local_part(self._weights[name]) for name in names)
        return dict(zip(names, sums, strict=True))
