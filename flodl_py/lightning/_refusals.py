"""What a Trainer can be asked for, and a run cannot honour."""

from typing import Any

from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader, IterableDataset

from flodl_py._training.integration import check_loader, check_sampler
from flodl_py.errors import ConfigError

_OWN_LOOP = "Write the loop yourself, with flodl_py.join()."
_TUNE_ALONE = "Tune with plain `python`, and put the result in the script."
_OWN_AVERAGE = "Each rank would end with an average of its own."
_CALLBACKS = {
    callbacks.BaseFinetuning: "A rank may miss the epoch at which it acts. Thaw in your own hook.",
    callbacks.BatchSizeFinder: _TUNE_ALONE,
    callbacks.LearningRateFinder: _TUNE_ALONE,
    callbacks.GradientAccumulationScheduler: "Set one accumulate_grad_batches instead.",
    callbacks.ModelPruning: "It changes which tensors the model has. Prune after the training.",
    callbacks.StochasticWeightAveraging: _OWN_AVERAGE,
    callbacks.WeightAveraging: _OWN_AVERAGE,
}


def refusal(what: str, advice: str) -> ConfigError:
    return ConfigError(f"FlodlCallback cannot train with {what}. {advice}")


def check_strategy(trainer: Trainer) -> None:
    if type(trainer.strategy) is not SingleDeviceStrategy:
        raise refusal(
            f"a {type(trainer.strategy).__name__}",
            "Each rank is one process on one device. Leave out `strategy` and `num_nodes`, and set "
            '`devices=1`, or on several GPUs `devices=[int(os.environ.get("LOCAL_RANK", 0))]`.',
        )


def check_trainer(trainer: Any) -> None:
    module = trainer.lightning_module
    if trainer.reload_dataloaders_every_n_epochs:
        raise refusal("reload_dataloaders_every_n_epochs", "A run shares out one loader.")
    if not module.automatic_optimization:
        raise refusal("manual optimization or several optimizers", "A run steps one, by itself.")
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        raise refusal("dataloader_iter", "Let training_step take a batch.")
    for kind, advice in _CALLBACKS.items():
        if any(isinstance(callback, kind) for callback in trainer.callbacks):
            raise refusal(f"the callback {kind.__name__}", advice)


def check_fit(trainer: Trainer) -> None:
    """What is known only once Lightning has set the fit up."""
    if trainer.ckpt_path is not None:
        raise refusal(
            "ckpt_path",
            "A run resumes by itself with `flodl run --state`. To start from a checkpoint's "
            "weights, use load_from_checkpoint().",
        )
    configs = trainer.lr_scheduler_configs
    if not trainer.optimizers[0].param_groups:  # Lightning's stand-in
        raise refusal("no optimizer", "Return one from configure_optimizers().")
    if any(c.reduce_on_plateau and (len(configs) > 1 or c.interval != "epoch") for c in configs):
        raise refusal(
            'a ReduceLROnPlateau beside another scheduler, or with interval="step"',
            'Make it the only one, with interval="epoch".',
        )


def checked_loader(loaders: list[Any]) -> DataLoader[Any]:
    if len(loaders) != 1:
        raise refusal(f"{len(loaders)} train loaders", "Combine their datasets in one DataLoader.")
    loader: DataLoader[Any] = loaders[0]
    check_loader(loader)
    if isinstance(loader.dataset, IterableDataset):
        raise refusal("an IterableDataset", f"Its samples cannot be shared out. {_OWN_LOOP}")
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if check_sampler(sampler).replicas > 1:
        raise refusal(
            f"a {type(sampler).__name__} of one rank's part",
            "The Trainer would count too few steps. Remove it: the run shares the samples out.",
        )
    return loader
