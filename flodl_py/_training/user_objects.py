"""What the script gave to `join`, checked, and each behind the class that works on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from flodl_py._localsgd.profile import Stabiliser
from flodl_py._localsgd.spec import RunSpec, TrainingOptions
from flodl_py._training.batches import IndexedBatches, IterableBatches, Place, batches_of
from flodl_py._training.flat_model import FlatModel
from flodl_py._training.fsdp_layout import fsdp_modules, reshard
from flodl_py._training.inner_optimizer import InnerOptimizer
from flodl_py._training.optimizer_settings import parameters_of
from flodl_py._training.schedules import Schedules
from flodl_py._training.step_scaling import is_adaptive
from flodl_py._training.tensor_index import TensorIndex
from flodl_py.errors import ConfigError

_NORMALISED_BATCH = 8  # below which BatchNorm's statistics are noisy enough to spoil a model


class Accumulated(NamedTuple):
    """For `join` in a loader's place, from a callback that knows how many `batches` make a step."""

    loader: DataLoader[Any]
    batches: int


class Given(NamedTuple):
    model: torch.nn.Module  # holds them all, if there are several
    optimizers: list[torch.optim.Optimizer]
    loader: object
    schedulers: list[object]
    scheduler_period: int | None
    extra: object
    min_batch: int | None
    accumulation: int | None = None  # if a framework has told it


class UserObjects:
    is_sharded = False

    def __init__(self, given: Given, options: TrainingOptions, place: Place | None) -> None:
        for optimizer in given.optimizers:
            if hasattr(optimizer, "consolidate_state_dict"):
                raise ConfigError(
                    f"A {type(optimizer).__name__} holds only a shard of its state, so a newcomer "
                    "could not be given it. Use the plain optimizer."
                )
        self.optimizers = given.optimizers
        self.extra = given.extra
        self._given, self._options, self._place = given, options, place
        self.batches = batches_for(given, place)
        self.batches.profile = replace(
            self.batches.profile,
            least=self.least_share(self.batches.profile.batch),
            accumulation=given.accumulation or 1,
            stabiliser=_stabiliser(given),
        )
        reshard(fsdp_modules(given.model))
        self.tensors, self.inner, self.flat_model = self._bind(_unwrapped(given.model, place))
        self.schedules = None
        if given.schedulers:
            self.schedules = Schedules(
                given.schedulers,
                self.optimizers,
                self.batches.rhythm,
                given.scheduler_period,
                rounds_up=given.accumulation is not None,
            )

    def _bind(self, model: torch.nn.Module) -> tuple[TensorIndex, InnerOptimizer, FlatModel]:
        tensors = TensorIndex(model, parameters_of(*self.optimizers))
        return tensors, InnerOptimizer(self.optimizers, tensors, self.extra), FlatModel(tensors)

    @property
    def members(self) -> int:
        """Of its inner group, or 1."""
        return self._place.members if self._place else 1

    def least_share(self, batch: int) -> int:
        return least_share(self._given, self._options, self.batches, batch, self._place)

    def follow_loader(self, epoch: int) -> None:
        """As it opens, since the script may have changed it."""
        batches = self.batches
        batches.refresh()
        batches.profile = replace(batches.profile, least=self.least_share(batches.profile.batch))
        if self.schedules:
            self.schedules.follow_loader(epoch, batches.rhythm)
        self.inner.add_missing_groups()

    def trained(self, options: TrainingOptions) -> tuple[str, ...]:
        stepped = self.inner.names()
        if options.policy == "exact":  # another optimizer's first step must be exact too
            stepped.update(self.tensors.as_joined.weights)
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
            _kinds(self.optimizers),
            _kinds(self._given.schedulers),
            options.described() | shape,
        )


def listed(name: str, value: Any, kind: type = object) -> list[Any]:
    """What `join` was given as one object, a list or a dict of them."""
    is_several = isinstance(value, list | tuple | dict)
    values = list(value.values() if isinstance(value, dict) else value) if is_several else [value]
    if not values and kind is not object:
        raise ConfigError(f"{name} must hold at least one {kind.__name__}, but is empty.")
    for each in values:
        if not isinstance(each, kind):
            raise ConfigError(
                f"{name} must be a {kind.__name__}, or a list or dict of them, but "
                f"{'holds' if is_several else 'is'} a {type(each).__name__}."
            )
    return [each for each in values if each is not None]


def as_one_model(value: Any) -> torch.nn.Module:
    """The tensors of several are named by each one's index or key."""
    models = listed("model", value, torch.nn.Module)
    if isinstance(value, torch.nn.Module):
        return value
    holder = torch.nn.Module()
    keys = value if isinstance(value, dict) else range(len(models))
    holder._modules.update(zip(map(str, keys), models, strict=True))  # `add_module` refuses "train"
    return holder


def batches_for(given: Given, place: Place | None) -> "IndexedBatches | IterableBatches":
    """Without a loader, one sample stands in until `run.steps` lays the ledger out."""
    return batches_of(DataLoader(range(1)) if given.loader is None else given.loader, place)  # type: ignore[arg-type]


def least_share(
    given: Given,
    options: TrainingOptions,
    batches: "IndexedBatches | IterableBatches",
    batch: int,
    place: Place | None,
) -> int:
    """The fewest samples that a rank may take of a divided batch, or 0 if it cannot divide one."""
    obstacles = {
        "the members of an inner_group already divide theirs": place is not None,
        "each rank reads its own shards of an IterableDataset": isinstance(
            batches, IterableBatches
        ),
        "the batches of a batch sampler of the script's own stay whole": not batches.is_divisible,
        "LBFGS steers by the loss, of which a rank has only its part": any(
            isinstance(each, torch.optim.LBFGS) for each in given.optimizers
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


def _kinds(objects: Sequence[object]) -> str:
    return ", ".join(type(each).__name__ for each in objects) or "none"


def _has_batch_norm(model: torch.nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


def _stabiliser(given: Given) -> Stabiliser:
    if all(is_adaptive(group) for each in given.optimizers for group in each.param_groups):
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
