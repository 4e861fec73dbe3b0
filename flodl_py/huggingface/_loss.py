"""What a Trainer's loss is a mean over."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from flodl_py.huggingface._patching import replaced


def count_labels(trainer: Any, batches: list[Any]) -> Any:
    """Of tokens or of samples, if it can. By itself the Trainer counts only for some models."""
    with replaced(trainer, model_accepts_loss_kwargs=True):
        return _items(trainer, batches)


def labels_tokens(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, torch.Tensor) and labels.ndim > 1 and not labels.is_floating_point()


def divides_by_items(trainer: Any, batches: list[Any]) -> bool | None:
    """By the step's `num_items_in_batch`, which many models take and ignore. Only trying shows it.

    None if no batch has a label to try it on.
    """
    for batch in batches:
        if (items := _items(trainer, [batch])) is None:
            return False
        if items:
            one, other = (_loss(trainer, batch, items * times) for times in (1, 1000))
            return abs(one - other) > 0.01 * abs(one)
    return None


def _items(trainer: Any, batches: list[Any]) -> Any:
    return trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)[1]


@torch.no_grad()
def _loss(trainer: Any, batch: Any, items: Any) -> float:
    """With no trace in the model's statistics, the logs or in the random numbers to come."""
    model, device = trainer.model_wrapped, trainer.args.device
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        trainer.compute_loss_context_manager(),
        replaced(trainer, _metrics=copy.deepcopy(getattr(trainer, "_metrics", None))),  # TRL's
    ):
        inputs = trainer._prepare_inputs(copy.copy(batch))
        loss = trainer.compute_loss(model, inputs, num_items_in_batch=items)
    for module, is_training in modes.items():
        module.training = is_training
    return float(loss)
