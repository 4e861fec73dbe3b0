"""What the script gave to `join`, checked, and each behind the class that works on it."""

import torch
from torch.nn.parallel import DistributedDataParallel

from flodl_py._localsgd.spec import RunSpec, TrainingOptions
from flodl_py._training.batches import Place, batches_of
from flodl_py._training.inner_optimizer import InnerOptimizer
from flodl_py._training.schedule import Schedule
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.errors import ConfigError


class UserObjects:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loader: object,
        scheduler: object,
        scheduler_period: int | None,
        extra: object,
        place: Place | None,
    ) -> None:
        if hasattr(optimizer, "consolidate_state_dict"):
            raise ConfigError(
                f"A {type(optimizer).__name__} holds only a shard of its state, so a newcomer "
                "could not be given it. Use the plain optimizer."
            )
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.extra = extra
        self.batches = batches_of(loader, place)
        self.tensors = TensorIndex(_unwrapped(model, place))
        self.inner = InnerOptimizer(optimizer, self.tensors, extra)
        self.schedule = None
        if scheduler is not None:
            batch, batches = self.batches.rhythm
            self.schedule = Schedule(scheduler, optimizer, batch, batches, scheduler_period)

    def trained(self) -> tuple[str, ...]:
        stepped = set(self.inner.names())
        return tuple(n for n, x in self.tensors.items.items() if n in stepped and x.is_trainable)

    def spec(self, run: str, options: TrainingOptions) -> RunSpec:
        return RunSpec(
            run,
            self.tensors.descriptions,
            self.batches.sampling,
            type(self.optimizer).__name__,
            "none" if self.scheduler is None else type(self.scheduler).__name__,
            {name: "average" if x is None else str(x) for name, x in vars(options).items()},
        )


def _unwrapped(model: torch.nn.Module, place: Place | None) -> torch.nn.Module:
    """So that a checkpoint has the model's own names, and a lone rank can join a DDP group."""
    wrapper = getattr(model, "_orig_mod", model)  # of torch.compile
    if not isinstance(wrapper, DistributedDataParallel):
        return model
    size, members = wrapper.process_group.size(), place.members if place else 1
    if size != members:
        raise ConfigError(
            f"The model's DDP group has {size} members, but join() was told of {members}, so their "
            "steps would not match. Pass inner_group=model.process_group."
        )
    module: torch.nn.Module = wrapper.module
    return module
