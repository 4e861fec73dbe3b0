"""Gives each sample of a divided step the part in the gradient that one process would.

A rank makes the gradient of the whole step as if all its samples were like this rank's. The ranks'
gradients are then averaged by what the loss is a mean over: labelled tokens, or samples.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from torch.utils.data import DataLoader

from flodl_py._training.integration import RunControl
from flodl_py.huggingface._loss import count_labels, divides_by_items, labels_tokens
from flodl_py.huggingface._patching import replaced
from flodl_py.huggingface._refusals import refusal
from flodl_py.huggingface._steps import EpochLayout


class _Remark(NamedTuple):
    weight: float
    is_in_labels: float
    loss: float


class Weighing:
    def __init__(self, trainer: Any, layout: EpochLayout, control: RunControl) -> None:
        self._trainer = trainer
        self._layout = layout
        self._micro = layout.micro_batches
        self._control = control
        self._accumulation: int = trainer.args.gradient_accumulation_steps
        self._divides_by_items: bool | None = None
        self._may_count_labels = True  # until some rank is seen to weigh by samples
        # These are of the step in hand.
        self._batches: list[Any] = []
        self._worths: list[float] = []  # of each micro-batch, in samples of a full one
        self._factors: list[float] = []  # for the losses of the micro-batches to come
        self._losses: list[torch.Tensor] = []  # that went to backward, with their factors
        self._whole_count = 1  # of micro-batches, in one process's step
        self._weight, self._is_in_labels = 0.0, False

    @contextlib.contextmanager
    def step(self, batches: list[Any]) -> Iterator[list[Any]]:
        """Gives the micro-batches to train on inside."""
        trainer = self._trainer
        if not self._micro.least:
            yield send_to_device(batches, trainer.args.device)
            return
        if self._accumulation > 1 and self._divides_by_items is None:
            self._divides_by_items = divides_by_items(trainer, batches)
        self._factors, self._losses, self._worths = [], [], [0.0] * len(batches)
        if positions := self._control.positions:
            batches = self._laid_out(batches, positions)
        self._batches = send_to_device(batches, trainer.args.device)
        with replaced(trainer, training_step=partial(self._train, trainer.training_step)):
            yield self._batches

    def _laid_out(self, batches: list[Any], positions: list[int]) -> list[Any]:
        """Where one process's micro-batches count alike but hold unequal numbers, cut as it does.

        That loads the samples again, so only "exact" does it for the tokens of every step.
        """
        micro, samples = self._micro, self._layout.samples
        stride = micro.size * self._accumulation
        left = samples - min(positions) // stride * stride
        self._whole_count = min(-(-left // micro.size), self._accumulation)
        self._worths = [float(len(part)) for part in micro.cut(positions)]
        if self._accumulation == 1 or micro.size == 1 or self._divides_by_items:
            return batches
        by_tokens = self._control.is_exact and labels_tokens(batches[0])
        has_short_one = max(positions) >= samples - samples % micro.size
        parts = [list(part) for _, part in groupby(positions, lambda at: at // micro.size)]
        fits = len(parts) <= self._accumulation and min(map(len, parts)) >= micro.least
        if not (fits and (by_tokens or has_short_one)):
            return batches
        batches = list(map(self._load, parts))
        self._worths = [
            micro.size * self._fraction(part, batch if by_tokens else None)
            for part, batch in zip(parts, batches, strict=True)
        ]
        return batches

    def _fraction(self, part: list[int], batch: Any) -> float:
        """Of one process's micro-batch: of its tokens if `batch` is given, or of its samples."""
        start = part[0] - part[0] % self._micro.size
        whole = range(start, min(start + self._micro.size, self._layout.samples))
        if batch is not None and (rest := [at for at in whole if at not in part]):
            own, others = (count_labels(self._trainer, [x]) for x in (batch, self._load(rest)))
            if own is not None and own + others:
                return float(own / (own + others))
        return len(part) / len(whole)

    def _load(self, positions: list[int]) -> Any:
        dataset, indices = self._layout.loader.dataset, self._control.indices(positions)
        (batch,) = DataLoader(dataset, batch_sampler=[indices], collate_fn=self._micro.collate)
        return batch

    def _train(self, training_step: Any, model: Any, inputs: Any, items: Any = None) -> Any:
        """One micro-batch. Returns what it adds to the loss that the Trainer logs."""
        trainer, control = self._trainer, self._control
        trainer.current_gradient_accumulation_steps = self._whole_count
        if not self._factors:
            self._weigh(items)
        factor, backwards = self._factors.pop(0), len(self._losses)
        backward = partial(self._backward, trainer.accelerator.backward, factor)
        with (
            replaced(trainer.accelerator, backward=backward),
            control.accumulating() if self._factors else contextlib.nullcontext(),
        ):
            # A share may have no label to divide by, though its step has.
            loss = training_step(model, inputs, None if items is None else items + (items == 0))
        if factor != 1 and len(self._losses) == backwards:
            raise refusal(
                "a training_step that does not call self.accelerator.backward",
                "The micro-batches of a divided step could not be weighed.",
            )
        if not control.averages_gradients:
            return loss * factor
        return torch.zeros_like(loss) if self._factors else self._loss_of_all(loss)

    def _weigh(self, labels: Any) -> None:
        worth, averages = sum(self._worths), self._control.averages_gradients
        self._factors = [1.0] * len(self._worths)
        if self._accumulation == 1:  # so any mean over labels is one over the step's
            counts = averages and self._may_count_labels
            labels = count_labels(self._trainer, self._batches) if counts else None
        elif self._divides_by_items is False:
            labels = None
            if worth:
                self._factors = [each * self._whole_count / worth for each in self._worths]
        if averages:
            self._is_in_labels = labels is not None
            self._weight = float(labels) if worth and self._is_in_labels else worth
            self._control.weigh(self._weight)

    def _backward(self, backward: Any, factor: float, loss: torch.Tensor, **options: Any) -> None:
        loss = loss * factor
        self._losses.append(loss.detach() if factor else torch.zeros_like(loss))  # not its NaN
        if self._control.averages_gradients and not self._factors:
            self._control.remark(self._weight, self._is_in_labels, float(sum(self._losses)))
        backward(loss, **options)

    def _loss_of_all(self, own: torch.Tensor) -> torch.Tensor:
        remarks = [_Remark(*each) for each in self._control.average_gradients() if each[0]]
        self._may_count_labels &= all(each.is_in_labels for each in remarks)
        if not remarks:  # no rank had a label, so the round has left the last step's gradients
            self._trainer.model.zero_grad(set_to_none=False)
            return own
        total = sum(each.weight * each.loss for each in remarks)
        return torch.full_like(own, total / sum(each.weight for each in remarks))
