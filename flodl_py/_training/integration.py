"""All that a callback may use of training beyond the public names. `make lint` holds them to it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from typing import Any

from flodl_py._localsgd.evaluation_part import Part
from flodl_py._localsgd.events import BackwardEnded, GaveUp
from flodl_py._localsgd.interval import Policy
from flodl_py._localsgd.lazy_array import whole
from flodl_py._localsgd.outer_step import UNNAMED
from flodl_py._localsgd.ranges import positions
from flodl_py._reduce.dtypes import Array
from flodl_py._training.accelerate_state import launcher_hidden
from flodl_py._training.batches import batches_of as check_loader
from flodl_py._training.driver import TrainingDriver
from flodl_py._training.extra_state import check_extra
from flodl_py._training.optimizer_settings import load_settings, settings_of
from flodl_py._training.order import order_of as check_sampler
from flodl_py._training.resized_sampler import ResizedSampler
from flodl_py._training.run import Run, checked_min_batch
from flodl_py._training.signals import sigterm_status
from flodl_py._training.user_objects import Accumulated

__all__ = [
    "UNNAMED",
    "Accumulated",
    "Policy",
    "ResizedSampler",
    "RunControl",
    "check_extra",
    "check_loader",
    "check_sampler",
    "checked_min_batch",
    "launcher_hidden",
    "load_settings",
    "settings_of",
    "sigterm_status",
]


class RunControl:
    """Where this rank stands in the epoch, as of the batch that it took last, and how to stop."""

    def __init__(self, run: Run) -> None:
        assert isinstance(run._driver, TrainingDriver)
        self._driver = run._driver

    @property
    def is_dry(self) -> bool:
        """It holds no further batch, so taking one would close its window."""
        return self._driver.local.batches_left <= 0

    @property
    def is_exact(self) -> bool:
        """By the script's policy, which then asks for one process's result before speed."""
        return self._driver.local.options.policy == "exact"

    @property
    def is_abandoned(self) -> bool:
        """The ranks that trained have all given up, for a reason that this one rested through."""
        return self._driver.machine.sync.is_abandoned

    @property
    def committed(self) -> tuple[int, int]:
        """The run's epoch, and all ranks' batches of it, as of the last window."""
        ledger = self._driver.local.replicated.ledger
        return ledger.epoch, ledger.done // self._driver.local.counter.batch

    @property
    def positions(self) -> list[int]:
        """In the epoch's order, of the batch's samples. One that only stands in has none."""
        batches = self._driver._objects.batches
        return positions(batches.cursor.batch(0, batches.profile.batch) or ())

    def indices(self, places: list[int]) -> list[int]:
        """In the dataset, of the samples at these positions."""
        return self._driver._objects.batches.indices(places)

    @property
    def averages_gradients(self) -> bool:
        return self._driver.machine.gradients.is_on

    def weigh(self, weight: float) -> None:
        """This rank's part in the step's gradient, if not its samples. Call before backward."""
        self._driver.machine.gradients.weigh(weight)

    def accumulating(self) -> AbstractContextManager[None]:
        """Inside, backward averages no gradients, since more of the step is to come."""
        return self._driver.hooks.accumulating()

    def remark(self, *values: float) -> None:
        """They go to the other ranks with the gradients. Call before the step's last backward."""
        self._driver.machine.gradients.remark = tuple(map(float, values))

    def average_gradients(self) -> list[tuple[float, ...]]:
        """Unless the step's last backward has, since there may be none. Gives all the remarks."""
        gradients = self._driver.machine.gradients
        if gradients.is_on and gradients.is_pending:
            self._driver.send(BackwardEnded())
        return gradients.remarks

    def expect_delay(self) -> None:
        """Every rank calls it as some begin to evaluate or save. Under "exact" they are waited for.

        A step without one of them would not be one process's.
        """
        self._driver.machine.gradients.is_patient = self.is_exact

    def batches_done(self, in_hand: int = 0) -> float:
        """By all ranks, as far as this one can tell. `in_hand` of its own are not trained yet."""
        return self._driver.machine.batches_done(in_hand)

    def steps(self, count: int, at_end: Callable[[], None]) -> Iterator[Any]:
        """This rank's batches, one for each of its steps. The run is still on in `at_end`."""
        with closing(self._driver.steps(count, at_end)) as steps:
            for _ in steps:
                yield self._driver.next_batch()

    def begin_evaluation(self) -> bool:
        """Agrees the weights. True on one of the ranks that call it together: the leader if any."""
        self._driver.begin_evaluation()
        callers, local = self._driver.machine.sync.spans, self._driver.local
        leader = local.replicated.leader
        return local.rank == (leader if leader in callers else min(callers, default=None))

    def end_evaluation(self, result: bytes) -> list[bytes]:
        """All ranks wait until then. Gives the results that are not empty."""
        return _results(self._driver.end_evaluation(result))

    def overhear(self, hear: Callable[[list[bytes]], None]) -> None:
        """It gets the results of each evaluation that this rank did not ask for."""
        self._driver.replica.overhear = lambda parts: hear(_results(parts))

    def agreed_weights(self) -> dict[str, Array]:
        """A copy of all that the windows send, without this rank's work since the last one."""
        anchors, items = self._driver.replica.weights.anchors, self._driver._objects.tensors.items
        shared = self._driver.local.replicated.shared
        return {name: whole(anchors.agreed(items[name])).copy() for name in shared}

    def load_weights(self, weights: Mapping[str, Array]) -> None:
        for name, values in weights.items():
            self._driver._objects.tensors.items[name].overwrite(values)

    @property
    def is_stopped(self) -> bool:
        """Some rank has ended the training for all."""
        return self._driver.local.stops or self._driver.local.replicated.stopped

    def stop(self) -> None:
        self._driver.stop()

    def give_up(self) -> None:
        """Call before skipping the epochs that are left. Other ranks may go on with them."""
        self._driver.send(GaveUp(ends_epochs=False))

    def finish(self, epochs: Iterator[int]) -> None:
        """End the training after this epoch. Only leaving the loop would count as a departure."""
        self._driver.send(GaveUp(ends_epochs=True))
        next(epochs, None)


def _results(parts: list[Part]) -> list[bytes]:
    return [part.result for part in parts if part.result]
