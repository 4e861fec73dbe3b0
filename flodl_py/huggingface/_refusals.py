"""What a Trainer can be asked for that ranks cannot honour."""

from typing import Any

from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from flodl_py._rendezvous.detection import default_group
from flodl_py.errors import ConfigError

_WHOLE_MODEL = "Every rank holds the whole model."
_USE_STATE = "Start the run with `--state`, and the same command resumes it."
_FLAGS = {
    "auto_find_batch_size": "It starts the training over. Give each rank a batch size that fits.",
    "enable_jit_checkpoint": f"SIGTERM already makes a rank finish its window. {_USE_STATE}",
    "save_on_each_node": "Only the leader saves.",
}
_ODD_OPTIMIZERS = {
    "layerwise": "It steps inside the backward pass.",
    "lomo": "It steps inside the backward pass.",
    "schedule_free": "It keeps weights of its own, which would not be averaged.",
}


def refusal(what: str, why: str) -> ConfigError:
    return ConfigError(f"FlodlCallback cannot be used with {what}. {why}")


def check_engine(args: TrainingArguments) -> None:
    for name in ("deepspeed", "fsdp", "parallelism_config"):
        if getattr(args, name):
            raise refusal(name, _WHOLE_MODEL)


def check_trainer(trainer: Any) -> None:
    """All that shows once it is built."""
    args = trainer.args
    check_engine(args)
    for name, is_on in (  # by `accelerate launch`, or as the model was loaded
        ("DeepSpeed", trainer.is_deepspeed_enabled),
        ("FSDP", trainer.is_fsdp_enabled),
        ("a sharded model", trainer.is_distributed_loading_by_transformers),
    ):
        if is_on:
            raise refusal(name, _WHOLE_MODEL)
    if args.parallel_mode != ParallelMode.NOT_PARALLEL:
        raise refusal(
            f"a Trainer that is parallel by itself ({args.parallel_mode})",
            "Import flodl_py.huggingface before building TrainingArguments.",
        )
    if (group := default_group()) and group.size > 1:  # transformers would save on its rank 0
        raise refusal("a torch.distributed process group", "Remove init_process_group.")
    for name, why in _FLAGS.items():
        if getattr(args, name):
            raise refusal(name, why)
    for word, why in _ODD_OPTIMIZERS.items():
        if word in args.optim:
            raise refusal(f"optim={args.optim.value!r}", why)
    if args.train_sampling_strategy == "batch_rebalance":
        raise refusal('train_sampling_strategy="batch_rebalance"', 'Use "group_by_length".')
    if hasattr(trainer, "num_generations"):  # as TRL's online trainers have
        raise refusal(
            f"a {type(trainer).__name__}", "It keeps its generations from one step for the next."
        )


def check_training(trainer: Any) -> None:
    """All that shows once `train` is called."""
    check_trainer(trainer)
    if trainer.state.global_step:
        raise refusal("resume_from_checkpoint", _USE_STATE)
    if trainer.state.is_hyper_param_search:
        raise refusal("hyperparameter_search", "Start a run for each trial.")
