"""A rank that runs a training script: the real machine and weights, under a simulated driver."""

import contextlib

import numpy as np
import pytest
import xxhash

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd import events as e
from flodl_py._localsgd.anchors import survey
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._localsgd.procedure import Done, Failed, Return, resume
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.ranges import positions
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.sampling import Sampling
from flodl_py._localsgd.snapshot import Header, TrainingSnapshot
from flodl_py._localsgd.spec import RunSpec
from flodl_py._localsgd.spool import MemorySpool
from flodl_py._localsgd.step_loop import StepShape
from flodl_py._localsgd.weights import Weights
from flodl_py._protocol.records import JoinRequest
from flodl_py._training.schedule import Schedule, seek
from flodl_py.errors import ConnectionLostError, FlodlError
from tests.simulation.daemons import DEADLINES
from tests.simulation.network import Process
from tests.simulation.training.checks import UNAGREED
from tests.simulation.training.histories import check_adoption
from tests.simulation.training.model import WEIGHTS, TallyModel
from tests.simulation.training.optimizer import OneCycle, Plateau, TallyOptimizer
from tests.simulation.training.saving import Checkpoints
from tests.simulation.training.session import Session
from tests.simulation.training.tasks import sleep, spawn

_STEPS_S = (0.01, 0.03, 0.1)  # for a whole batch


class TrainingRank(Process):
    def __init__(self, world, slot):
        super().__init__(world)
        job, rng = world.job, world.random
        self.slot = slot
        self.fd_receiver = {}
        self.sessions = {}  # by their links
        self.next_whim = None  # what its script does after the next step
        self.ending = None  # "finished", "left its loop", "killed", an exit code or an error
        self.has_failed_to_save = False  # on its own disk, since its last window
        self.saw_checkpoints_kept = world.store.keeps_checkpoints
        self.last_round = self.last_window = None  # outcomes
        self.averaged_in = None  # the round that gave it the gradients that it holds
        self.unstepped_rows = []
        self.rows_in_hand = []  # that it has taken since its last whole window
        self.windows_seen = 0
        self.known_round = None  # to its machine, which may not have taken up the last
        self.model = TallyModel(job.size * job.epochs, has_counter=job.has_counter, start=slot.rank)
        self.optimizer = TallyOptimizer(self.model)
        shared = ("tally", "dense")
        self.weights = Weights(self.model, shared, lossy=job.options.wire != "f32")
        spec = RunSpec("run", self.model.descriptions, Sampling("sequential", job.size), "", "", {})
        state = ReplicatedState.initial(world.new_id("lineage"), 0, job.size, shared)
        self._batch_size, self._step_s = job.batch or rng.choice((2, 3, 4)), rng.choice(_STEPS_S)
        batches = (job.size + (self._batch_size - 1) * (not job.drops_last)) // self._batch_size
        steps = job.epochs * -(-batches // job.accumulation)
        self.scheduler = Plateau() if job.has_plateau else OneCycle(steps)
        self._schedule = Schedule(self.scheduler, self.optimizer, self._batch_size, batches)
        self._profile = profile = RankProfile(self._batch_size, job.drops_last, least=job.least)
        self.local = LocalState(spec, job.options, DEADLINES, profile, state, WEIGHTS)
        self.machine = TrainingMachine(self.local)
        self._checkpoints = Checkpoints(self)
        self._session = None
        self._buckets = {}  # the arrays of their rounds
        self._batches = 0  # that the script has counted
        self._mode = None  # of its last step
        self.script_is_over = self._has_thawed = False
        self._gives_nan = job.has_scaler and rng.random() < 0.3  # its first scale is too high
        self._listens = self._is_signalled = False
        self._interruptible_session = None
        self.later(0.0, lambda: spawn(self, self._main()))

    # The script

    async def _main(self):
        try:
            await self._ask(e.JoinWanted())
            self._listens = True
            ending = await self._train()
        except SystemExit as error:
            ending = error.code
        except Exception as error:
            ending = error
        self.script_is_over = True
        if self._listens and isinstance(ending, int | str | FlodlError):
            await self._ask(e.LoopLeft())
        self.ending = ending
        self.world.clock.after(0.0, self.world.on_exit, self)
        Process.kill(self)

    async def _train(self):
        job = self.world.job
        if job.counts_steps:
            await self._ask(e.StepsWanted(job.size // job.batch))
        while (epoch := await self._ask(e.EpochWanted(job.epochs))) is not None:
            self.model.items["thawed"].is_trainable = job.thaws and epoch > 0
            whim = await self._train_an_epoch(epoch)
            if whim == "leave":
                return "left its loop"
            if job.evaluates_every:
                await self._evaluate()
            if job.has_plateau:
                self.scheduler.step()
            self.world.checks.skips_samples |= whim is not None
            if whim == "give up":
                await self._ask(e.GaveUp(ends_epochs=True))
        return "finished" if self.local.replicated.finished else "left its loop"

    async def _train_an_epoch(self, epoch):
        """Returns the whim for which it broke off, if any."""
        job, checks = self.world.job, self.world.checks
        self._batches *= job.counts_on
        await self._ask(e.LoaderOpened())
        while await self._ask(e.BatchWanted(epoch)):
            t, rows = self.world.draw(), [epoch * job.size + place for place in self._batch]
            is_due = job.evaluates_every and (self._batches + 1) % job.evaluates_every == 0
            if is_due and not (self.unstepped_rows and job.options.is_planned):
                await self._evaluate()
            if self.next_whim == "skip a batch":
                self.next_whim, checks.left_out = None, checks.left_out + rows
                checks.skips_batches = True
                continue
            self._batches += 1
            phase = self._batches % job.accumulation
            self.unstepped_rows += rows
            self.rows_in_hand += rows
            if self.machine.gradients.is_on:
                checks.note_backward(self, phase)
            for _ in range(job.backwards):
                await self._backward(rows or [0], t)  # an empty slice has a stand-in
            is_last = not self.local.batches_left
            if phase == 0 or (is_last and not job.counts_on):
                await self._step()
                if not job.has_plateau:
                    self.scheduler.step()
                if self.next_whim == "skip a batch":
                    continue
                whim, self.next_whim = self.next_whim, None
                if whim in ("leave", "give up", "break"):
                    return whim
                await self._act_on(whim)
        return None

    async def _evaluate(self):
        span = await self._ask(e.EvaluationWanted())
        own = xxhash.xxh3_64_digest(self.model.to_bytes())
        await sleep(self, self.world.random.choice((0.01, 0.01, 4.0)) * (span[1] - span[0]))
        parts = await self._ask(e.Evaluated(own))
        assert sum(part.span[1] - part.span[0] for part in parts) == pytest.approx(1)
        assert {part.result for part in parts} <= {own, b""}, UNAGREED
        if len(parts) > 1:
            self.world.reach(
                "evaluated", "with others" if all(p.result for p in parts) else "for a lost rank"
            )

    async def _backward(self, rows, t):
        """With what `GradientHooks` tells the machine."""
        sync, names = self.machine.gradients, list(reversed(WEIGHTS))
        self.averaged_in = None
        if self._gives_nan:
            self.model.gradients["dense"][0], self._gives_nan = np.nan, False
        for name in list(names):
            if name == "tally":
                await sleep(self, self._step_s * (0.1 + 0.9 * len(rows) / self._batch_size))
            self.model.backward(name, rows, t, sync.factor)
            names.remove(name)
            if sync.is_due and (ready := sum(set(b).isdisjoint(names) for b in sync.buckets[:-1])):
                self.world.reach("gradients left during backward")
                await self._ask(e.GradientsReady(ready))
        if sync.is_due:
            await self._ask(e.BackwardEnded())

    async def _step(self):
        world, sync = self.world, self.machine.gradients
        if world.job.has_scaler and not self.model.has_finite_gradients:
            world.checks.left_out += [row for rank in world.ranks for row in rank.unstepped_rows]
            world.reach("a scaler skipped a step", self.local.strategy.mode)
        elif self.machine.evaluator.is_step_void:
            world.reach("a step was void")
            await self._ask(e.Stepped())
        else:
            self._has_thawed |= self.weights.watch_for_thaws()
            if sync.is_on and sync.is_pending:
                await self._ask(e.BackwardEnded())
            if sync.is_on and sync.is_spoiled:
                world.reach("an exact step was left out")
                world.checks.drops_steps = True
                sync.drop_step()
                self.model.zero_gradients()
            world.checks.check_step(self)
            self._note_mode()
            self.optimizer.step()
            await self._ask(e.Stepped())
        self._drop_gradients()

    def _drop_gradients(self):
        self.model.zero_gradients()
        self.unstepped_rows, self.averaged_in = [], None

    def _note_mode(self):
        mode = self.local.strategy.mode
        if self._mode and self._mode != mode:
            self.world.reach("switched", f"{self._mode} to {mode}")
        self._mode = mode

    async def _act_on(self, whim):
        rng = self.world.random
        if whim == "change speed":
            self._step_s *= rng.choice((0.2, 5.0))
        elif whim == "NaN gradient":
            self._gives_nan, self.next_whim = True, rng.choice((None, None, "NaN gradient"))
        elif whim == "NaN":
            self.model.dense[0] = np.nan
            self.next_whim = rng.choice((None, "NaN"))
        elif whim == "drift" and not self.machine.sync.pending:
            self.world.checks.has_drifted = True
            self.weights.anchors.of("dense")[0] += 1
            survey(self.weights.anchors.places["dense"].flat)
        elif whim == "evaluate":
            await self._evaluate()
        elif whim == "stop":
            self.world.checks.skips_samples = True
            self.world.reach("stopped")
            await self._ask(e.StopWanted())
        elif whim == "dawdle":
            await sleep(self, 8.0)
        elif whim == "sit out":
            await self._ask(e.Busy(begins=True))
            await sleep(self, rng.choice((0.01, 0.8, 5.0)))
            await self._ask(e.Busy(begins=False))

    # The process

    def terminate(self):
        """SIGTERM, which has a handler only inside the loop over the epochs."""
        if not self._listens:
            self.kill()
            return
        self._is_signalled = True
        self._checkpoints.on_signal()
        if self._interruptible_session:
            self._interruptible_session.end(a.Interrupted())

    def hang_up(self):
        if self._session:
            self._session.end(ConnectionLostError("This rank was closed during the call."))

    def kill(self, *, silently=False):
        super().kill(silently=silently)
        self.ending = "killed"
        self.world.on_death(self)

    def on_message(self, link, message, payload):
        self.sessions[link].receive(message, payload)

    def on_close(self, link):
        self.sessions[link].end(ConnectionLostError("The relay closed the connection."))

    # The driver

    def _handle(self, event):
        if self._is_signalled:
            self.machine.handle(e.Signalled(), self.world.clock.now)
        self.known_round = self.local.last_round or self.known_round
        self._state = self.local.replicated
        return self.machine.handle(event, self.world.clock.now)

    async def _ask(self, event):
        result = await self._drive(self._handle, event)
        self.machine.validate()
        return result

    async def _drive(self, advance, event):
        while not isinstance(action := advance(event), Return):
            try:
                event = Done(await self._perform(action))
            except (FlodlError, MemoryError, SystemExit, a.Interrupted) as error:
                event = Failed(error)
        return action.value

    async def _perform(self, action):
        match action:
            case a.SeekSchedule(moment):
                seek(self._schedule, moment, self.machine, self.local.replicated.period)
                if moment == "commit":
                    self._note_window()
                elif moment == "skipped epoch" and self.world.job.has_plateau:
                    self.world.reach("a scheduler missed an epoch")
            case a.ShowMetrics() | a.ReadStream() | a.UnpackFinal() | a.FindOddTensors():
                pass
            case a.Inspect("the model has other tensors" | "weights were written between epochs"):
                return False
            case a.AwaitDevice():
                pass
            case a.ReadHabits():
                return "", 0
            case a.ReadLoader():
                return self.world.job.size, self._profile, 0
            case a.TakeBatch(cursor):
                self._has_thawed |= self.weights.watch_for_thaws()
                if (places := cursor.batch(0, self.local.counter.batch)) is not None:
                    is_first = self.local.replicated.awaits_first_step
                    self._batch = range(self._batch_size) if is_first else positions(places)
                    return len(positions(places))
            case a.ReadStepShape():
                self.world.reach("took a first step")
                return StepShape(self._batch_size, self.world.job.least)
            case a.Overhear():
                self.world.reach("overheard an evaluation")
            case a.ReadGradients(names):
                self._buckets[names] = [self.model.gradients[name].copy() for name in names]
                return self._buckets[names]
            case a.WriteGradients(buckets, is_spoiled):
                self.averaged_in = self.last_round
                for names in buckets:
                    for name, mean in zip(names, self._buckets[names], strict=True):
                        self.model.gradients[name][...] = np.nan if is_spoiled else mean
            case a.OuterStep() if not self.local.is_current:
                self.world.reach("replayed an outer step")
                return self.weights.perform(action)
            case a.AdoptWeights(arrays):
                check_adoption(self, arrays, self._state)
                self.world.checks.note_dropped_work(self)
                return self.weights.perform(action)
            case a.OuterStep() if self.local.strategy.mode == "exact":
                before, spread = self.model.tally.copy(), self.weights.perform(action)
                self.world.checks.check_exact_window(self, before)
                return spread
            case a.WeightsAction():
                return self.weights.perform(action)
            case a.RunRound():
                return await self._run_round(action)
            case a.Connect():
                return await self._connect(action)
            case a.OpenPair(ranks, after):
                await (pair := self._session.pair(ranks, after)).admitted()
                return pair
            case a.ClosePair(pair):
                pair.leave()
            case a.OpenSpool():
                return MemorySpool()
            case a.Disconnect() | a.SitOut() if self._session is None:
                pass
            case a.Disconnect():
                self._session.leave()
            case a.SitOut(away):
                self._session.sit_out(away)
            case a.Log(_, event, fields):
                self.world.reach(event, fields.get("why") or fields.get("on") or fields.get("as"))
                if "own, older optimizer" in event:
                    self.optimizer.is_stale = False
                await sleep(self, 0.001)  # so that a signal can come in between
            case a.ReadClock():
                return self.world.clock.now
            case a.Sleep(seconds):
                await sleep(self, seconds)
            case a.Exit(code):
                raise SystemExit(code)
            case a.Spawn(procedure):
                return spawn(self, self._drive(lambda answer: resume(procedure, answer), Done()))
            case a.Poll(task):
                return task.is_done
            case a.Wait(task):
                return await task
            case a.ReadRates():
                return ()
            case a.Observe():
                return self._schedule.period, {}
            case a.NameSamples(places):
                return places
            case a.Inspect("weights are finite"):
                return bool(np.isfinite(self.model.dense).all())
            case a.Inspect("weights have changed"):
                return self.weights.has_changed()
            case a.Inspect("gradients hold no work"):
                return not (self.unstepped_rows and self.model.has_finite_gradients)
            case a.Inspect("a weight has thawed"):
                has_thawed, self._has_thawed = self._has_thawed, False
                return self.weights.watch_for_thaws() or has_thawed
            case a.Inspect("the scheduler needs every epoch"):
                return self._schedule.needs_every_epoch
            case a.DropWork():
                self.world.checks.note_dropped_work(self)
                self.weights.drop_work()
                self._schedule.drop_work(self.local.replicated.period)
                self._drop_gradients()
            case a.ScrubOptimizer():
                return False
            case a.Pack(with_optimizer):
                local, schedule = self.local, self._schedule.state(self.local.replicated.period)
                header = Header(local.spec, local.replicated, None, schedule, None, None)
                optimizer = self.optimizer.arrays() if with_optimizer else {}
                return TrainingSnapshot(header, self.weights.anchors.arrays() | optimizer)
            case a.Unpack(snapshot, with_optimizer):
                if snapshot.header.replicated.windows:
                    self._schedule.load_later(snapshot.header.schedule)
                if with_optimizer:
                    self._load_optimizer(snapshot.arrays)
            case c.CheckpointAction():
                return await self._checkpoints.perform(action)
            case _:
                raise AssertionError(f"no driver performs {action}")
        return None

    def _load_optimizer(self, arrays):
        if self.optimizer.is_stale:
            self.world.reach("a rank that rested got an optimizer")
        self.optimizer.load(arrays)

    def _note_window(self):
        self.has_failed_to_save = False
        self.world.checks.check_window(self)
        if "thawed" in self.local.replicated.shared:
            self.world.reach("thawed")
        if self.local.counter.samples:
            self.world.reach("trained during a round")

    @contextlib.contextmanager
    def _interruptible(self, session):
        if self._is_signalled:
            raise a.Interrupted
        self._interruptible_session = session
        try:
            yield
        finally:
            self._interruptible_session = None

    async def _connect(self, action):
        if not self.slot.host.relay.alive:
            raise ConnectionLostError("Connection refused")
        rank = action.rank if action.rejoins else self.slot.rank
        request = JoinRequest(
            rank, carries_on=action.rejoins, trains=True, flexible=not action.rejoins
        )
        if self._is_signalled:
            raise a.Interrupted
        self._session = Session(self, request)
        with self._interruptible(self._session):
            await self._session.admitted()
        return self._session.rank, self._session.last

    async def _run_round(self, action):
        session = action.pair or self._session
        with self._interruptible(session) if action.follows else contextlib.nullcontext():
            outcome = await session.run(action)
        if action.pair:
            return outcome
        self.last_round = outcome
        if action.key.startswith(("window", "probe")):
            if action.note:
                self.world.checks.check_reports(self, outcome)
                self.last_window = outcome if action.key != "probe" else self.last_window
        elif action.op == "average" and outcome.notes.keys() < self.local.strategy.shares.keys():
            self.world.reach("an exact step lacked a rank")
        elif action.op == "barrier":
            self.world.checks.note_roll_call(self, outcome)
        return outcome
