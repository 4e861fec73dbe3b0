"""What the script gave to `join`, checked, and each behind the class that works on it."""

from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from flodl_py._localsgd.profile import Stabiliser
from flodl_py._localsgd.spec import RunSpec, TrainingOptions
from flodl_py._training.batches import Place, batches_of
from flodl_py._training.inner_optimizer import InnerOptimizer
from flodl_py._training.schedule import Schedule
from flodl_py._training.step_scaling import is_adaptive
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.errors import ConfigError

_NORMALISED_BATCH = 8  # below which BatchNorm's statistics are noisy enough to spoil a model


class Accumulated(NamedTuple):
    """For `join` in a loader's place, from a callback that knows how many `batches` make a step."""

    loader: DataLoader[Any]
    batches: int


class Given(NamedTuple):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    loader: object
    scheduler: object
    scheduler_period: int | None
    extra: object
    min_batch: int | None
    accumulation: int = 1


class UserObjects:
    def __init__(self, given: Given, options: TrainingOptions, place: Place | None) -> None:
        model, optimizer, loader, scheduler, scheduler_period, extra, *_ = given
        if hasattr(optimizer, "consolidate_state_dict"):
            raise ConfigError(
                f"A {type(optimizer).__name__} holds only a shard of its state, so a newcomer "
                "could not be given it. Use the plain optimizer."
            )
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.extra = extra
        self.batches = batches_of(loader, place)
        profile = self.batches.profile
        least = least_share(given, options, profile.batch, place)
        self.batches.profile = replace(
            profile, least=least, accumulation=given.accumulation, stabiliser=_stabiliser(given)
        )
        self.tensors = TensorIndex(_unwrapped(model, place))
        self.inner = InnerOptimizer(optimizer, self.tensors, extra)
        self.schedule = None
        if scheduler is not None:
            batch, batches = self.batches.rhythm
            self.schedule = Schedule(scheduler, optimizer, batch, batches, scheduler_period)

    def weights(self) -> list[str]:
        return [name for name, item in self.tensors.items.items() if item.is_weight]

    def trained(self, options: TrainingOptions) -> tuple[str, ...]:
        stepped = set(self.inner.names())
        if options.policy == "exact":  # another optimizer's first step must be exact too
            stepped.update(self.weights())
        return tuple(n for n, x in self.tensors.items.items() if n in stepped and x.is_trainable)

    def spec(self, run: str, options: TrainingOptions) -> RunSpec:
        profile = self.batches.profile
        batch = f"{profile.batch}{' with drop_last' * profile.drops_last}"
        shape = {
            "batch size": batch if options.policy == "exact" else "any",
            # Ranks that average gradients must step together. Only a callback tells it.
            "accumulation": str(profile.accumulation),
        }
        return RunSpec(
            run,
            self.tensors.descriptions,
            self.batches.sampling,
            type(self.optimizer).__name__,
            "none" if self.scheduler is None else type(self.scheduler).__name__,
            options.described() | shape,
        )


def least_share(given: Given, options: TrainingOptions, batch: int, place: Place | None) -> int:
    """The fewest samples that a rank may take of a divided batch, or 0 if it cannot divide one."""
    obstacles = {
        "the members of an inner_group already divide theirs": place is not None,
        "each rank reads an IterableDataset for itself": isinstance(
            getattr(given.loader, "dataset", None), IterableDataset
        ),
        "LBFGS steers by the loss, of which a rank has only its part": isinstance(
            given.optimizer, torch.optim.LBFGS
        ),
    }
    if why := next((text for text, holds in obstacles.items() if holds), None):
        if options.policy == "exact":
            raise ConfigError(
                f'policy="exact" divides each batch among the ranks, but {why}. Use policy="auto".'
            )
        return 0
    least = given.min_batch or (2 if batch >= 4 else 1)  # `squeeze()` drops a batch of one's axis
    if _has_batch_norm(given.model):
        least = max(given.min_batch or min(_NORMALISED_BATCH, batch // 2), 2)
    return min(least, batch) if 2 * least <= batch or options.policy == "exact" else 0


def _has_batch_norm(model: torch.nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


def _stabiliser(given: Given) -> Stabiliser:
    if all(map(is_adaptive, given.optimizer.param_groups)):
        return "adaptive optimizer"
    return "batch norm" if _has_batch_norm(given.model) else None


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
