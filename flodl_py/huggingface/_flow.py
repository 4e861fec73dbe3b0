"""When to log, evaluate and save, for a `global_step` that counts all ranks' steps."""

from typing import Any

from transformers import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments

from flodl_py.huggingface._monitor import Monitor


class Flow(DefaultFlowCallback):
    """Takes the place of the default, which waits for exact multiples and ends the training.

    A rank sees only some of the steps, and its count is an estimate until a window closes.
    """

    def __init__(self, steps_an_epoch: int, monitor: Monitor | None) -> None:
        self.seen: int | None = None  # the step as of which intervals were last looked at
        self.evaluated = self.saved = 0  # at which step
        self._steps_an_epoch = steps_an_epoch
        self._monitor = monitor

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        step = state.global_step
        before, self.seen = step - 1 if self.seen is None else self.seen, step
        state.epoch = step / self._steps_an_epoch

        def is_due(strategy: str, interval: int, since: int) -> bool:
            return strategy == "steps" and interval > 0 and step // interval > since // interval

        control.should_log = is_due(args.logging_strategy, state.logging_steps, before) or (
            args.logging_first_step and not before
        )
        if step < state.max_steps:  # the last of each waits for the final weights
            since = self._monitor.outcome.step if self._monitor else before
            control.should_evaluate = (
                is_due(args.eval_strategy, state.eval_steps, since) and args.eval_delay <= step
            )
            since = since if control.should_evaluate else max(since, before)
            control.should_save = is_due(args.save_strategy, state.save_steps, since)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        super().on_epoch_end(args, state, control)
        if self._monitor and args.eval_strategy == "epoch":
            steps, since = self._steps_an_epoch, self._monitor.outcome.step
            if state.global_step // steps <= since // steps:  # another rank has seen to it
                control.should_evaluate = False
                control.should_save &= args.save_strategy != "epoch"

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
        if self._monitor:
            self.evaluated = self._monitor.outcome.step
        reached = step if args.eval_strategy == "steps" else state.epoch or 0
        control.should_evaluate = (
            args.eval_strategy != "no" and self.evaluated < step and args.eval_delay <= reached
        )
        control.should_save = args.save_strategy in ("steps", "epoch") and self.saved < step
