"""A rank's training script, with the whims that faults put into it."""

import numpy as np
import xxhash

from flodl_py._localsgd import events as e
from flodl_py._localsgd.anchors import survey
from tests.simulation.training.checks import UNAGREED
from tests.simulation.training.model import WEIGHTS
from tests.simulation.training.tasks import sleep

_STEPS_S = (0.01, 0.03, 0.1)  # for a whole batch


class Script:
    def __init__(self, rank):
        self._rank, self._world, self._job = rank, rank.world, rank.world.job
        self._ask, self._model, self._local = rank.ask, rank.model, rank.local
        self._step_s = self._world.random.choice(_STEPS_S)
        self._batches = 0  # that it has counted
        self._mode = None  # of its last step
        # Its first scale is too high.
        self._gives_nan = self._job.has_scaler and self._world.random.random() < 0.3

    async def train(self):
        job = self._job
        if job.counts_steps:
            await self._ask(e.StepsWanted(job.size // job.batch))
        while (epoch := await self._ask(e.EpochWanted(job.epochs))) is not None:
            self._model.items["thawed"].is_trainable = job.thaws and epoch > 0
            whim = await self._train_an_epoch(epoch)
            if whim == "leave":
                return "left its loop"
            if whim is None:
                self._world.checks.check_end_of_epoch(self._rank)
            if job.evaluates_every:
                await self._evaluate()
            if job.has_plateau:
                self._rank.scheduler.step()
            self._world.checks.skips_samples |= whim is not None
            if whim == "give up":
                await self._ask(e.GaveUp(ends_epochs=True))
        return "finished" if self._local.replicated.finished else "left its loop"

    async def _train_an_epoch(self, epoch):
        """Returns the whim for which it broke off, if any."""
        rank, job, checks = self._rank, self._job, self._world.checks
        self._batches *= job.counts_on
        await self._ask(e.LoaderOpened())
        while await self._ask(e.BatchWanted(epoch)):
            t, rows = self._world.draw(), [epoch * job.size + place for place in rank.replica.batch]
            is_due = job.evaluates_every and (self._batches + 1) % job.evaluates_every == 0
            if is_due and not (rank.unstepped_rows and job.options.is_planned):
                await self._evaluate()
            if rank.next_whim == "skip a batch":
                rank.next_whim, checks.left_out = None, checks.left_out + rows
                checks.skips_batches = True
                if not self._local.batches_left:  # and with it the step on those before
                    checks.left_out += rank.unstepped_rows
                continue
            self._batches += 1
            phase = self._batches % job.accumulation
            rank.unstepped_rows += rows
            if rank.machine.gradients.is_on:
                checks.note_backward(rank, phase)
                self._world.on_moment("an exact step" + " of several batches" * bool(phase), rank)
            for _ in range(job.backwards):
                await self._backward(rows or [0], t)  # an empty slice has a stand-in
            is_last = not self._local.batches_left
            if phase == 0 or (is_last and not job.counts_on):
                await self._step()
                if not job.has_plateau:
                    rank.scheduler.step()
                if rank.next_whim == "skip a batch":
                    continue
                whim, rank.next_whim = rank.next_whim, None
                if whim in ("leave", "give up", "break"):
                    return whim
                await self._act_on(whim)
        return None

    async def _evaluate(self):
        span = await self._ask(e.EvaluationWanted())
        if span[1] - span[0] < 1:
            self._world.on_moment("a shared evaluation", self._rank)
        own = xxhash.xxh3_64_digest(self._model.to_bytes())
        await sleep(self._rank, self._world.random.choice((0.01, 0.01, 4.0)) * (span[1] - span[0]))
        parts = await self._ask(e.Evaluated(own))
        assert abs(sum(part.span[1] - part.span[0] for part in parts) - 1) < 1e-6
        assert {part.result for part in parts} <= {own, b""}, UNAGREED
        if len(parts) > 1:
            self._world.reach(
                "evaluated", "with others" if all(p.result for p in parts) else "for a lost rank"
            )

    async def _backward(self, rows, t):
        """With what `GradientHooks` tells the machine."""
        rank, sync, names = self._rank, self._rank.machine.gradients, list(reversed(WEIGHTS))
        rank.averaged_in = None
        if self._gives_nan:
            self._model.gradients["dense"][0], self._gives_nan = np.nan, False
        for name in list(names):
            if name == "tally":
                await sleep(rank, self._step_s * (0.1 + 0.9 * len(rows) / rank.batch_size))
            self._model.backward(name, rows, t, sync.factor)
            rank.health.after_backward(name)
            names.remove(name)
            if sync.is_due and (ready := sum(set(b).isdisjoint(names) for b in sync.buckets[:-1])):
                self._world.reach("gradients left during backward")
                await self._ask(e.GradientsReady(ready))
        if sync.is_due:
            await self._ask(e.BackwardEnded())

    async def _step(self):
        rank, world, sync = self._rank, self._world, self._rank.machine.gradients
        if self._job.has_scaler and not self._model.has_finite_gradients:
            world.checks.left_out += [row for each in world.ranks for row in each.unstepped_rows]
            world.checks.drops_steps |= sync.is_on
            world.reach("a scaler skipped a step", self._local.strategy.mode)
        elif rank.machine.evaluator.is_step_void:
            world.reach("a step was void")
            await self._ask(e.Stepped())
        else:
            rank.weights.watch_for_thaws()
            if sync.is_on and sync.is_pending:
                await self._ask(e.BackwardEnded())
            if sync.is_on and sync.is_spoiled:
                world.reach("an exact step was left out")
                world.checks.drops_steps = True
                sync.drop_step()
                self._model.zero_gradients()
            world.checks.check_step(rank)
            self._note_mode()
            rank.optimizer.step()
            rank.health.after_step()
            await self._ask(e.Stepped())
        rank.replica.drop_gradients()

    def _note_mode(self):
        mode = self._local.strategy.mode
        if self._mode and self._mode != mode:
            self._world.reach("switched", f"{self._mode} to {mode}")
        self._mode = mode

    async def _act_on(self, whim):
        rank, world, rng = self._rank, self._world, self._world.random
        if whim == "change speed":
            self._step_s *= rng.choice((0.2, 5.0))
        elif whim == "NaN gradient":
            self._gives_nan, rank.next_whim = True, rng.choice((None, None, "NaN gradient"))
        elif whim == "NaN":
            self._model.dense[0] = np.nan
            rank.next_whim = rng.choice((None, "NaN"))
        elif whim == "drift" and not rank.machine.sync.pending:
            world.checks.has_drifted = True
            rank.weights.anchors.of("dense")[0] += 1
            survey(rank.weights.anchors.places["dense"].flat)
        elif whim == "evaluate":
            await self._evaluate()
        elif whim == "stop":
            world.checks.skips_samples = True
            world.reach("stopped")
            await self._ask(e.StopWanted())
        elif whim == "dawdle":
            await sleep(rank, 8.0)
        elif whim == "sit out":
            await self._ask(e.Busy(begins=True))
            await sleep(rank, rng.choice((0.01, 0.8, 5.0)))
            await self._ask(e.Busy(begins=False))
