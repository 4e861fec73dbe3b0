"""A rank's process: the real training machine and weights, under a simulated driver."""

import contextlib

import msgspec

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import checkpoint_actions as c
from flodl_py._localsgd import events as e
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._localsgd.pair import Request
from flodl_py._localsgd.procedure import Done, Failed, Return, resume
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.sampling import Sampling
from flodl_py._localsgd.spec import RunSpec
from flodl_py._localsgd.spool import MemorySpool
from flodl_py._localsgd.weights import Weights
from flodl_py._protocol.records import JoinRequest
from flodl_py.errors import ConnectionLostError, EvictedError, FlodlError
from tests.simulation.daemons import DEADLINES
from tests.simulation.network import Process
from tests.simulation.training.model import WEIGHTS, TallyModel
from tests.simulation.training.optimizer import OneCycle, Plateau, TallyOptimizer
from tests.simulation.training.replica import Replica
from tests.simulation.training.saving import Checkpoints
from tests.simulation.training.script import Script
from tests.simulation.training.session import Session
from tests.simulation.training.tasks import sleep, spawn
from tests.simulation.training.wrong_ranks import Health

_DONE = msgspec.msgpack.encode(Request(is_done=True))


class TrainingRank(Process):
    def __init__(self, world, slot):
        super().__init__(world)
        job = world.job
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
        self.known_round = None  # to its machine, which may not have taken up the last
        self.state_before = None  # the machine's last move
        self.pair = ()  # itself and its last donor or newcomer
        self.parted_after = None  # the round after which it had all that its donor gave
        self.is_in_a_round = False  # or its last one has failed
        self.script_is_over = False
        self.model = TallyModel(job.size * job.epochs, has_counter=job.has_counter, start=slot.rank)
        self.optimizer = TallyOptimizer(self.model)
        shared = ("tally", "dense")
        self.weights = Weights(self.model, shared, lossy=job.options.wire != "f32")
        spec = RunSpec("run", self.model.descriptions, Sampling("sequential", job.size), "", "", {})
        state = ReplicatedState.initial(world.new_id("lineage"), 0, job.size, shared)
        self.batch_size = job.batch or world.random.choice((2, 3, 4))
        batches = (job.size + (self.batch_size - 1) * (not job.drops_last)) // self.batch_size
        steps = job.epochs * -(-batches // job.accumulation)
        self.scheduler = Plateau() if job.has_plateau else OneCycle(steps)
        profile = RankProfile(self.batch_size, job.drops_last, least=job.least)
        self.local = LocalState(spec, job.options, DEADLINES, profile, state, WEIGHTS)
        self.machine = TrainingMachine(self.local)
        self.health = Health(self)
        self.replica = Replica(self, batches)
        self._script = Script(self)
        self._checkpoints = Checkpoints(self)
        self._session = self._interruptible_session = None
        self._listens = self._is_signalled = False
        self.later(0.0, lambda: spawn(self, self._main()))

    # The process

    async def _main(self):
        try:
            await self.ask(e.JoinWanted())
            self._listens = True
            ending = await self._script.train()
        except SystemExit as error:
            ending = error.code
        except Exception as error:
            ending = error
        self.script_is_over = True
        if self._listens and isinstance(ending, int | str | FlodlError):
            await self.ask(e.LoopLeft())
        self.ending = ending
        self.world.clock.after(0.0, self.world.on_exit, self)
        Process.kill(self)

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

    async def ask(self, event):
        result = await self._drive(self._handle, event)
        self.machine.validate()
        return result

    def _handle(self, event):
        if self._is_signalled:
            self.machine.handle(e.Signalled(), self.world.clock.now)
        self.known_round = self.local.last_round or self.known_round
        self.state_before = self.local.replicated
        return self.machine.handle(event, self.world.clock.now)

    async def _drive(self, advance, event):
        while not isinstance(action := advance(event), Return):
            try:
                if isinstance(action, a.ScriptAction):
                    event = Done(self.replica.perform(action))
                elif isinstance(action, a.WeightsAction):
                    event = Done(self.replica.perform_on_weights(action))
                else:
                    event = Done(await self._perform(action))
            except (FlodlError, MemoryError, SystemExit, a.Interrupted) as error:
                event = Failed(error)
                is_cut_off = isinstance(error, EvictedError) and self.local.replicated.finished
                self.world.has_two_runs |= is_cut_off
        return action.value

    async def _perform(self, action):
        match action:
            case a.AwaitDevice():
                pass
            case a.ReadClock():
                return self.world.clock.now
            case a.RunRound():
                return await self._run_round(action)
            case a.Connect():
                return await self._connect(action)
            case a.OpenPair(ranks, after):
                if not self.local.is_current:
                    self.world.on_moment("catching up", self)
                self._dial_the_relay()
                self.pair = ranks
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
                self.health.note_log(event, fields)
                if "own, older optimizer" in event:
                    self.optimizer.is_stale = False
                await sleep(self, 0.001)  # so that a signal can come in between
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
            case c.CheckpointAction():
                return await self._checkpoints.perform(action)
            case _:
                raise AssertionError(f"no driver performs {action}")
        return None

    @contextlib.contextmanager
    def _interruptible(self, session):
        if self._is_signalled:
            raise a.Interrupted
        self._interruptible_session = session
        try:
            yield
        finally:
            self._interruptible_session = None

    def _dial_the_relay(self):
        if not self.slot.host.relay.alive:
            raise ConnectionLostError("Connection refused")

    async def _connect(self, action):
        self._dial_the_relay()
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
        if action.key.startswith("window") and not action.note:
            self.world.on_moment("a window's later round", self)
        with self._interruptible(session) if action.follows else contextlib.nullcontext():
            self.is_in_a_round |= not action.pair
            outcome = await session.run(action)
        if action.pair:
            if action.note == _DONE:
                self.parted_after = self.last_round
            return outcome
        self.last_round, self.is_in_a_round = outcome, False
        if action.key.startswith(("window", "probe")):
            if action.note:
                self.world.checks.check_reports(self, outcome)
                self.last_window = outcome if action.key != "probe" else self.last_window
        elif action.op == "average" and outcome.notes.keys() < self.local.strategy.shares.keys():
            self.world.reach("an exact step lacked a rank")
        elif action.op == "barrier":
            self.world.checks.note_roll_call(self, outcome)
            self.health.note_roll_call(outcome)
        return outcome
