"""`FlodlCallback`."""

import functools
import numbers
from typing import Any, Literal

from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from flodl_py import Nesterov, Run, SlowMo, join
from flodl_py._client.connecting import find_training_destination
from flodl_py._reduce.wires import Wire
from flodl_py._training.integration import UNNAMED, Policy, check_extra, checked_min_batch
from flodl_py.huggingface._best import Best
from flodl_py.huggingface._loop import TrainerLoop, cast_as
from flodl_py.huggingface._monitor import Monitor, StepCount, has_plateau, needs_monitor
from flodl_py.huggingface._patching import trainer_of
from flodl_py.huggingface._refusals import check_trainer, check_training
from flodl_py.huggingface._steps import layout_of
from flodl_py.huggingface._versions import warn_of_untested_frameworks

# The ends of names in the Trainer's logs that say nothing of the model.
_BOOKKEEPING = ("epoch", "_flos", "_runtime", "_per_second", "_preparation_time", "_tokens_seen")


class FlodlCallback(TrainerCallback):
    """Makes its `Trainer` one rank of a run. The options are those of `flodl_py.join`.

    Under plain `python` it does nothing, and the Trainer trains alone.
    """

    def __init__(
        self,
        *,
        policy: Policy = "cadence",
        outer: Literal["nesterov", "average"] | Nesterov | SlowMo = UNNAMED,
        wire: Wire | None = None,
        gamma: float = 1.0,
        extra_state: Any = None,
        min_batch: int | None = None,
    ) -> None:
        check_extra(extra_state)
        self._policy, self._min_batch = policy, checked_min_batch(min_batch)
        self._join = functools.partial(join, policy=policy, outer=outer, wire=wire, gamma=gamma)
        self._extra_state = extra_state
        self._run: Run | None = None  # while it trains

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if destination := find_training_destination():
            trainer, rank = trainer_of(self), destination.request.rank or 0
            warn_of_untested_frameworks(trainer)
            check_trainer(trainer)
            cast_as(trainer, rank, leads=not rank)  # until the run has a leader

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if find_training_destination() and state.num_train_epochs:
            trainer = trainer_of(self)
            warn_of_untested_frameworks(trainer)  # it may have been added since
            check_training(trainer)
            vars(trainer)["_run_epoch"] = functools.partial(self._train, trainer)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        if self._run and logs:
            values = {name: x for name, x in logs.items() if isinstance(x, numbers.Real)}
            self._run.log(**{n: x for n, x in values.items() if not n.endswith(_BOOKKEEPING)})

    def _train(self, trainer: Any, **arguments: Any) -> None:
        """All of the training, which the Trainer takes for its first and last epoch."""
        del trainer._run_epoch
        least, min_batch = 0, self._min_batch
        if self._policy in ("exact", "auto"):
            normalises = any(isinstance(each, _BatchNorm) for each in trainer.model.modules())
            least = max(self._min_batch or 1, 2 if normalises else 1)
            if trainer.args.per_device_train_batch_size == least == 1:
                min_batch = 1
        prepared, max_steps = arguments["train_dataloader"], trainer.state.max_steps
        layout = layout_of(prepared, trainer.args, max_steps, least)
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        monitor = Monitor(trainer, optimizer) if needs_monitor(trainer) else None
        scheduler = StepCount() if has_plateau(trainer) else trainer.lr_scheduler
        loop = TrainerLoop(trainer, layout, arguments, scheduler, monitor)
        extra = {"script": self._extra_state}
        extra |= {"monitor": monitor} if monitor else {"best": Best(trainer.state)}
        self._run = self._join(
            trainer.model,
            optimizer,
            layout.loader,
            scheduler,
            extra_state=extra,
            scheduler_period=1,
            min_batch=min_batch,
        )
        try:
            loop.train(self._run)
        finally:
            self._run = None
