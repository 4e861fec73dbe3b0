"""What a script gets within one of `run.steps`: its number, its share and the loader's batches."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from typing import Any

from msgspec.structs import replace

from flodl_py._base.logs import get_logger
from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.ranges import Ranges, length
from flodl_py._localsgd.step_loop import StepLoop, StepShape
from flodl_py._training.step_watch import FirstInput, Milestones
from flodl_py._training.user_objects import UserObjects


class StepFeed:
    def __init__(self, objects: UserObjects, local: LocalState) -> None:
        self._objects = objects
        self._local = local
        self._cursor = Cursor()  # as the step was taken
        self._draws = 0  # in this step
        self._drawn: list[int] = []  # in each that may not be committed yet
        self._first: _FirstStep | None = None
        self._input: FirstInput | None = None
        self._milestones = Milestones(objects)
        objects.batches.is_endless = True

    @property
    def first_input(self) -> int:
        return self._input.digest if self._input and not self._drawn else 0

    def begin_step(self) -> None:
        self._input = self._input or FirstInput(self._objects.tensors.model)
        if self._local.takes_some_steps:
            self._milestones.begin_step()

    def end_step(self) -> bool:
        """Returns whether it was a milestone that no other rank has seen."""
        assert self._input
        self._input.close()
        return self._milestones.end_step()

    @property
    def _loop(self) -> StepLoop:
        assert self._local.replicated.steps
        return self._local.replicated.steps

    def draws_in(self, steps: int) -> int:
        """The last so many."""
        return sum(self._drawn[-steps:]) if steps else 0

    def take(self, cursor: Cursor) -> tuple[int, int] | None:
        """The next step's number, and this rank's samples of it."""
        loop, local = self._loop, self._local
        if (places := cursor.batch(0, loop.batch)) is None:
            return None
        self._cursor, self._draws = cursor, 0
        if self._first:
            self._first.close()
        self._first = None if loop.shape else _FirstStep(self._objects)
        return loop.number(cursor, local.replicated.ledger, local.counter.batches), length(places)

    def share(self, batch_size: int) -> int:
        if self._first:
            self._first.batch = self._first.batch or batch_size
        shape, slices = self._loop.shape, self._cursor.slices
        if not (shape and slices):
            return batch_size
        return max(round((slices[0] or shape.least) * batch_size / shape.batch), 1)

    def next_batch(self) -> Any:
        batches, steps = self._objects.batches, self._local.counter.batches
        if not self._draws:
            self._drawn = [*self._drawn, 0][-max(steps, 1) :]
        coming = list(islice(self._coming(), batches.profile.prefetch + 2))
        queue = tuple(span for places in coming for span in places)
        slices, taken = tuple(map(length, coming)), self.draws_in(steps)
        batch = batches.take(
            replace(self._local.cursor, queue=queue, skip=0, slices=slices, batches=taken)
        )
        assert batch
        self._draws += 1
        self._drawn[-1] += 1
        return batch.value

    def note_optimizer_step(self) -> None:
        if self._first:
            self._first.note_optimizer_step()

    def shape(self) -> StepShape:
        objects, first = self._objects, self._first
        assert first
        batch = objects.batches.profile.batch if self._draws or not first.batch else first.batch
        least = objects.least_share(batch) if self._draws or first.batch else 0
        if not least and self._local.options.policy == "exact":
            least = batch
            get_logger("training").warning(
                "the script never asks for its share of a step, so one rank takes them all",
                fix="Draw run.share(batch_size) samples, or call run.next_batch().",
            )
        return StepShape(batch, least, self._draws, first.backwards)

    def close(self) -> None:
        for each in (self._first, self._input):
            if each:
                each.close()

    def _coming(self) -> Iterator[Ranges]:
        """This rank's batches from the next one on, as far as its queue tells."""
        loop, drawn = self._loop, self._draws
        if not loop.shape:
            batch = self._objects.batches.profile.batch
            yield from (((draw * batch, (draw + 1) * batch),) for draw in count(drawn))
        for ahead in count():
            if not loop.shape or (places := self._cursor.batch(ahead, loop.batch)) is None:
                return
            draws = (
                range(loop.shape.draws) if ahead else range(drawn, max(loop.shape.draws, drawn + 1))
            )
            if not draws:
                return
            yield from (loop.samples(places, draw) for draw in draws)


class _FirstStep:
    """Watches how the script makes a step."""

    def __init__(self, objects: UserObjects) -> None:
        self.batch = 0  # that it asked for a share of
        self._counts = Counter[str]()  # of gradients that were added to each weight's
        self._before_a_step: int | None = None
        items: Iterator[Any] = (x for x in objects.tensors.items.values() if x.is_trainable)
        self._hooks = [
            item.tensor.register_post_accumulate_grad_hook(partial(self._count, item.name))
            for item in items
            if item.tensor.is_leaf
        ]

    @property
    def backwards(self) -> int:
        """1 if it goes back and forth between backward and its optimizers, as a GAN does."""
        return 1 if self._counts else self._before_a_step or 1

    def note_optimizer_step(self) -> None:
        if self._before_a_step is None:
            self._before_a_step = max(self._counts.values(), default=1)
            self._counts.clear()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _count(self, name: str, _: object) -> None:
        self._counts[name] += 1
