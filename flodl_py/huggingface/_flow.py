"""When to log, evaluate and save, for a `global_step` that counts all ranks' steps."""

from typing import Any

from transformers import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments


class Flow(DefaultFlowCallback):
    """Takes the place of the default, which waits for exact multiples and ends the training.

    A rank sees only some of the steps, and its count is an estimate until a window closes.
    """

    def __init__(self, steps_an_epoch: int) -> None:
        self.seen: int | None = None  # the step as of which intervals were last looked at
        self.evaluated = self.saved = 0  # at which step
        self._steps_an_epoch = steps_an_epoch

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        step = state.global_step
        before, self.seen = step - 1 if self.seen is None else self.seen, step
        state.epoch = step / self._steps_an_epoch

        def is_due(strategy: str, interval: int) -> bool:
            return strategy == "steps" and interval > 0 and step // interval > before // interval

        control.should_log = is_due(args.logging_strategy, state.logging_steps) or (
            args.logging_first_step and not before
        )
        if step < state.max_steps:  # the last of each waits for the final weights
            is_late_enough = args.eval_delay <= step
            control.should_evaluate = (
                is_due(args.eval_strategy, state.eval_steps) and is_late_enough
            )
            control.should_save = is_due(args.save_strategy, state.save_steps)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.evaluated = state.global_step

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.saved = state.global_step

    def ask_for_the_last(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> None:
        """The final evaluation and checkpoint, unless the last epoch's end has seen to them."""
        step = state.global_step
        reached = step if args.eval_strategy == "steps" else state.epoch or 0
        control.should_evaluate = (
            args.eval_strategy != "no" and self.evaluated < step and args.eval_delay <= reached
        )
        control.should_save = args.save_strategy in ("steps", "epoch") and self.saved < step
