"""Gives each sample of a divided step the part in the gradient that one process would.

A rank makes the gradient of the whole step as if all its samples were like this rank's. The ranks'
gradients are then averaged by what the loss is a mean over: labelled tokens, or samples.
"""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from torch.utils.data import DataLoader

from flodl_py._training.integration import RunControl
from flodl_py.huggingface._patching import replaced
from flodl_py.huggingface._refusals import refusal
from flodl_py.huggingface._steps import EpochLayout


class _Remark(NamedTuple):
    weight: float
    is_in_tokens: float
    loss: float


class Weighing:
    def __init__(self, trainer: Any, layout: EpochLayout, control: RunControl) -> None:
        self._trainer = trainer
        self._layout = layout
        self._control = control
        self._accumulation: int = trainer.args.gradient_accumulation_steps
        self._divides_by_tokens: bool | None = None  # the loss, by `num_items_in_batch`
        self._may_count_tokens = True  # until some rank is seen to weigh by samples
        # These are of the step in hand.
        self._batches: list[Any] = []
        self._samples: list[float] = []  # what those of each micro-batch count for
        self._factors: list[float] = []  # for the losses of the micro-batches to come
        self._losses: list[torch.Tensor] = []  # that went to backward, with their factors
        self._whole_count = 1  # of micro-batches, in one process's step
        self._weight, self._is_in_tokens = 0.0, False

    @contextlib.contextmanager
    def step(self, batches: list[Any]) -> Iterator[list[Any]]:
        """Gives the micro-batches to train on inside."""
        trainer = self._trainer
        if not self._layout.micro_batches.least:
            yield send_to_device(batches, trainer.args.device)
            return
        self._factors, self._losses = [], []
        self._batches = send_to_device(self._laid_out(batches), trainer.args.device)
        with replaced(trainer, training_step=partial(self._train, trainer.training_step)):
            yield self._batches

    def _laid_out(self, batches: list[Any]) -> list[Any]:
        """One process gives an epoch's short last micro-batch as much weight as a full one."""
        layout, micro, positions = self._layout, self._layout.micro_batches, self._control.positions
        if not positions:
            self._samples = [0.0] * len(batches)
            return batches
        stride, short = micro.size * self._accumulation, layout.samples % micro.size
        left = layout.samples - min(positions) // stride * stride
        self._whole_count = min(-(-left // micro.size), self._accumulation)
        tail = [position for position in positions if position >= layout.samples - short]
        parts = micro.cut(positions)
        if micro.least <= min(len(tail), len(positions) - len(tail)):
            apart = [*micro.cut([each for each in positions if each not in tail]), tail]
            if apart != parts and len(apart) <= self._accumulation:
                parts, indices = apart, list(map(self._control.indices, apart))
                dataset = layout.loader.dataset
                batches = list(DataLoader(dataset, batch_sampler=indices, collate_fn=micro.collate))
        self._samples = [
            sum(micro.size / short if position in tail else 1.0 for position in part)
            for part in parts
        ]
        return batches

    def _train(self, training_step: Any, model: Any, inputs: Any, tokens: Any = None) -> Any:
        """One micro-batch. Returns what it adds to the loss that the Trainer logs."""
        trainer, control = self._trainer, self._control
        trainer.current_gradient_accumulation_steps = self._whole_count
        if not self._factors:
            self._weigh(model, tokens)
        factor, backwards = self._factors.pop(0), len(self._losses)
        backward = partial(self._backward, trainer.accelerator.backward, factor)
        with (
            replaced(trainer.accelerator, backward=backward),
            control.accumulating() if self._factors else contextlib.nullcontext(),
        ):
            # A share may have no labelled token, though its step has.
            loss = training_step(model, inputs, None if tokens is None else tokens + (tokens == 0))
        if factor != 1 and len(self._losses) == backwards:
            raise refusal(
                "a training_step that does not call self.accelerator.backward",
                "The micro-batches of a divided step could not be weighed.",
            )
        if not control.averages_gradients:
            return loss * factor
        return torch.zeros_like(loss) if self._factors else self._loss_of_all(loss)

    def _weigh(self, model: Any, tokens: Any) -> None:
        samples, count = sum(self._samples), len(self._samples)
        self._factors = [1.0] * count
        if self._accumulation == 1:
            # With one forward pass a step, any mean over tokens is a mean over the step's.
            tokens = self._count_tokens() if self._may_count_tokens else None
        elif not (tokens is not None and self._is_mean_over_step(model, tokens)):
            tokens = None
            if samples:
                self._factors = [each * self._whole_count / samples for each in self._samples]
        if self._control.averages_gradients:
            self._is_in_tokens = tokens is not None
            self._weight = float(tokens) if samples and self._is_in_tokens else samples
            self._control.weigh(self._weight)

    def _count_tokens(self) -> Any:
        """Or whatever else is labelled. The Trainer would count only for some models."""
        trainer = self._trainer
        with replaced(trainer, model_accepts_loss_kwargs=True):
            return trainer._get_num_items_in_batch(self._batches, trainer.args.device)

    def _is_mean_over_step(self, model: Any, tokens: Any) -> bool:
        """Many models take `num_items_in_batch` and ignore it, which only trying can show."""
        if self._divides_by_tokens is None:
            with torch.no_grad():
                labelled = next(filter(self._has_labels, self._batches), None)
                if labelled is None:
                    return True  # the step gives no gradient either way
                one, many = (self._try(model, labelled, tokens * 0 + count) for count in (1, 1000))
            self._divides_by_tokens = abs(one - many) > 0.01 * abs(one)
        return self._divides_by_tokens

    def _has_labels(self, batch: Any) -> bool:
        return bool(self._trainer._get_num_items_in_batch([batch], self._trainer.args.device))

    def _try(self, model: Any, batch: Any, tokens: Any) -> float:
        """The loss, with no trace in the model's statistics or in the random numbers to come."""
        trainer, device = self._trainer, self._trainer.args.device
        modes = {module: module.training for module in model.modules()}
        model.eval()
        devices = [] if device.type == "cpu" else [device]
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            trainer.compute_loss_context_manager(),
        ):
            inputs = trainer._prepare_inputs(copy.copy(batch))
            loss = trainer.compute_loss(model, inputs, num_items_in_batch=tokens)
        for module, is_training in modes.items():
            module.training = is_training
        return float(loss)

    def _backward(self, backward: Any, factor: float, loss: torch.Tensor, **options: Any) -> None:
        loss = loss * factor
        self._losses.append(loss.detach())
        if self._control.averages_gradients and not self._factors:
            self._control.remark(self._weight, self._is_in_tokens, float(sum(self._losses)))
        backward(loss, **options)

    def _loss_of_all(self, own: torch.Tensor) -> torch.Tensor:
        remarks = [_Remark(*each) for each in self._control.average_gradients() if each[0]]
        self._may_count_tokens &= all(each.is_in_tokens for each in remarks)
        if not remarks:  # no rank had a label, so the round has left the last step's gradients
            self._trainer.model.zero_grad(set_to_none=False)
            return own
        total = sum(each.weight * each.loss for each in remarks)
        return torch.full_like(own, total / sum(each.weight for each in remarks))
