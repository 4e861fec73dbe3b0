"""Makes `TrainingArguments` see a rank as one process with one device.

It would take a launcher's variables as a call for DDP, and without them use every GPU at once.
"""

import functools
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from flodl_py._rendezvous import detect
from flodl_py._training.integration import launcher_hidden
from flodl_py.errors import ConfigError
from flodl_py.huggingface._patching import replaced
from flodl_py.huggingface._refusals import check_engine
from flodl_py.worker._capabilities import default_index


def keep_ranks_apart() -> None:
    """It changes nothing in a process that is not a rank."""
    cached = vars(TrainingArguments)["_setup_devices"]
    set_up = cached.func

    @functools.wraps(set_up)
    def set_up_one_device(args: TrainingArguments) -> torch.device:
        if not detect().is_rank:
            return torch.device(set_up(args))
        check_engine(args)  # now, since transformers would fail on these in words of its own
        # It selects cuda:0, which would cost that GPU a context for every rank.
        with launcher_hidden(), replaced(torch.cuda, set_device=lambda device: None):
            device = torch.device(set_up(args))
        if device.type == "cuda":
            device = torch.device("cuda", default_index())
            torch.cuda.set_device(device)
            _assign(args, device)
        return device

    cached.func = set_up_one_device


def require(callback: type[TrainerCallback]) -> None:
    """With neither DDP nor the callback, a launcher's processes would each train alone, unseen."""
    train = Trainer.train

    @functools.wraps(train)
    def train_with_others(self: Trainer, *arguments: Any, **options: Any) -> Any:
        is_apart = detect().is_rank and self.args.world_size == 1
        if is_apart and not any(isinstance(x, callback) for x in self.callback_handler.callbacks):
            raise ConfigError(
                f"This Trainer has no {callback.__name__}, and importing flodl_py.huggingface has "
                "turned DDP off, so each process would train alone. Add the callback, or remove "
                "the import."
            )
        return train(self, *arguments, **options)

    Trainer.train = train_with_others  # type: ignore[method-assign]


def _assign(args: TrainingArguments, device: torch.device) -> None:
    assert args.distributed_state
    args.distributed_state.device = device  # which the Trainer's Accelerator shares
    args._n_gpu = 1
