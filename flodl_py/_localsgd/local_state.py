"""What only this rank knows: its phase, its connection, and its work since the last window."""

from collections.abc import Collection
from enum import Enum, IntEnum, auto

from flodl_py._base.deadlines import Deadlines
from flodl_py._localsgd import estimates, gains
from flodl_py._localsgd.actions import DropWork, ScrubOptimizer
from flodl_py._localsgd.counter import StepCounter
from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.interval import Window
from flodl_py._localsgd.move import Effort
from flodl_py._localsgd.outer_step import Automatic, Outer
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.pseudo_gradient import Selection
from flodl_py._localsgd.ranges import Ranges, length
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.report import Cause
from flodl_py._localsgd.rotation import Turn, UnsentSamples
from flodl_py._localsgd.spec import Description, RunSpec, TrainingOptions
from flodl_py._localsgd.start import Launch
from flodl_py._localsgd.strategy import Strategy
from flodl_py._protocol.records import Outcome

_USUAL_NOISE = 0.8
_SLOWED, _STEPS_A_LOOK = 1.5, 8


class Phase(Enum):
    JOINING = auto()  # it has been part of no run
    TRAINING = auto()  # it has missed no window, and may have work of its own on top
    SYNCING = auto()  # its window is in a round
    APPLYING = auto()  # that round's result or another rank's state, so its own is not whole
    RECOVERING = auto()  # the others may have gone on without it
    FINISHING = auto()  # it holds the final weights
    LEFT = auto()


_NEXT = {
    Phase.JOINING: {Phase.TRAINING, Phase.FINISHING},
    Phase.TRAINING: {Phase.TRAINING, Phase.SYNCING, Phase.RECOVERING, Phase.FINISHING},
    Phase.SYNCING: {Phase.APPLYING, Phase.RECOVERING},
    Phase.APPLYING: {Phase.TRAINING, Phase.RECOVERING},
    Phase.RECOVERING: {Phase.RECOVERING, Phase.TRAINING, Phase.FINISHING},
    Phase.FINISHING: {Phase.FINISHING, Phase.RECOVERING},
    Phase.LEFT: set(),
}


class Drain(Enum):
    """Why the rank is to leave."""

    COMMAND = "flodl drain or stop"
    SIGNAL = "SIGTERM"  # the process may soon be killed


class Saving(IntEnum):
    """What has become of the last state, from worst to best."""

    UNTRIED = 0
    FAILED = 1
    NEEDLESS = 2  # the script goes on and no checkpoints are kept, or the run is over
    ON_DISK = 3


class LocalState:
    def __init__(
        self,
        spec: RunSpec,
        options: TrainingOptions,
        deadlines: Deadlines,
        profile: RankProfile,
        replicated: ReplicatedState,
        weights: Collection[str] = (),
    ) -> None:
        """`weights` are the model's tensors that can have a gradient."""
        self.spec = spec
        self.options = options
        self.deadlines = deadlines
        self.replicated = replicated
        self.launch = Launch()
        self.now = 0.0  # of the event in hand
        self.phase = Phase.JOINING
        self.rank = -1
        self.last_round: Outcome | None = None  # None without a connection
        self.epoch: int | None = None  # the one that the script is in
        self.has_left_epoch = False  # that one, which the other ranks may not know yet
        # The epochs that its scheduler has a step for, counting the one that the script is in.
        self.scheduled_epochs = 0
        self.counter = StepCounter(profile, divides=options.is_planned)
        self.declared = self.selection  # what it last asked the windows to send
        self.lacks_optimizer = True
        self.lacks_schedule = False  # it has missed a step that only the script can make
        self.drain: Drain | None = None
        self.saving = Saving.UNTRIED
        self.checkpoint_was_due = False  # as of the last window
        self.gpu = 0  # a digest of the one that the model is on
        self.has_read_loader = False
        self.data = 0  # a digest of the epoch's, once its loader has opened
        self.leads: Cause | None = None  # so the others copy its settings and extra state
        self.stops = False  # the script has asked to end the training
        self.noise = _USUAL_NOISE  # from 0, where the ranks' changes have been the same, to 1
        self.unsent = UnsentSamples()
        self.drops = 0  # of its work, with any gradients
        self.effort = Effort()
        self.is_guarded = True
        self.is_sharded = False  # so only the script's thread can read the model
        self.place = 0  # a digest, which ranks on one host share
        self._weights = frozenset(weights)
        self._counted: tuple[object, int] = None, 0
        # These are of the open window.
        self.strategy = Strategy("whole", {}, 1, "f32")
        self.breadth = 1.0
        self.outer: Outer = None
        self.inner_scale = gains.UNSCALED

    def enter(self, phase: Phase) -> None:
        assert phase is Phase.LEFT or phase in _NEXT[self.phase], (self.phase, phase)
        self.phase = phase

    @property
    def is_fresh(self) -> bool:
        return self.phase is Phase.JOINING

    @property
    def is_current(self) -> bool:
        """It has missed no window."""
        return self.phase not in (Phase.JOINING, Phase.RECOVERING, Phase.LEFT)

    @property
    def is_spent(self) -> bool:
        """Its script has left an epoch that the others are still in."""
        return self.has_left_epoch and self.epoch == self.replicated.ledger.epoch

    @property
    def queue(self) -> Ranges:
        return self.replicated.ledger.workers[self.rank].queue

    @property
    def is_leader(self) -> bool:
        return self.replicated.leader == self.rank

    @property
    def share(self) -> int:
        """Of each batch, or 0 unless this rank takes a slice of every one."""
        return 0 if self.strategy.mode == "whole" else self.strategy.shares.get(self.rank, 0)

    @property
    def takes_some_steps(self) -> bool:
        """Of a loop that counts them, so that what its script does at one, no other does."""
        state = self.replicated
        is_whole = self.strategy.mode == "whole" and len(self.strategy.shares) > 1
        return is_whole and state.steps is not None and not state.awaits_first_step

    @property
    def rests(self) -> bool:
        return self._rests(self.rank)

    @property
    def others_rest(self) -> bool:
        return any(map(self._rests, self.replicated.ledger.workers.keys() - {self.rank}))

    @property
    def all_workers_rest(self) -> bool:
        return all(map(self._rests, self.replicated.ledger.workers))

    def _rests(self, rank: int) -> bool:
        may_rest = self.options.is_planned or self.replicated.guard.rests(rank)
        return may_rest and rank not in self.strategy.shares

    @property
    def owes_a_last_window(self) -> bool:
        """Its weights alone hold committed work, so its signal must not end its next waits."""
        return self.drain is Drain.SIGNAL and bool(self.unsent)

    @property
    def has_signed_off(self) -> bool:
        """In a window, after which the others train on without it."""
        return self.rank not in self.replicated.ledger.workers

    @property
    def is_suspect(self) -> bool:
        """It was found wrong of late, so it takes another's settings, and passes on none."""
        return self.rank in self.replicated.guard.suspects

    @property
    def cursor(self) -> Cursor:
        counter, is_divided = self.counter, self.strategy.mode != "whole"
        ledger = self.replicated.ledger
        return ledger.cursor(self.rank, counter.samples, counter.batches, is_divided=is_divided)

    @property
    def samples_left(self) -> int:
        """In this rank's queue."""
        return length(self.queue) - self.counter.samples

    @property
    def batches_left(self) -> int:
        """In this rank's queue."""
        worker, counter = self.replicated.ledger.workers[self.rank], self.counter
        if self.strategy.mode == "whole":
            return -(-self.samples_left // counter.batch)
        return len(worker.slices) - counter.batches

    @property
    def turn(self) -> Turn:
        """Of the open window."""
        return self.replicated.rotation.turn(self.strategy, self.replicated.windows)

    @property
    def weights(self) -> frozenset[str]:
        inventory = self.replicated.inventory
        return frozenset(inventory.weights) if inventory else self._weights

    @property
    def shared_weights(self) -> list[str]:
        weights = self.weights
        return [name for name in self.replicated.shared if name in weights]

    @property
    def tensors(self) -> dict[str, Description]:
        return (self.replicated.inventory or self.spec).tensors

    @property
    def shared_values(self) -> int:
        if self._counted[0] != (basis := (self.replicated.shared, self.tensors)):
            self._counted = basis, sum(basis[1][name].size for name in basis[0])
        return self._counted[1]

    @property
    def selection(self) -> Selection:
        return Selection(frozenset(self.replicated.shared), frozenset(self.replicated.written))

    @property
    def has_slowed(self) -> bool:
        """Since its share was set."""
        planned = self.replicated.ledger.workers[self.rank].profile.pace
        is_looking = self.counter.steps % _STEPS_A_LOOK == _STEPS_A_LOOK - 1
        return is_looking and self.counter.profile().pace > _SLOWED * planned

    def take_up(self, window: Window) -> None:
        options, state = self.options, self.replicated
        if state.planner:
            self.strategy = state.planner.strategy
        else:
            assert options.wire
            shares = {rank: state.ledger.workers[rank].profile.batch for rank in window.quotas}
            steps, overlaps = window.steps or state.interval.steps, options.policy == "async"
            self.strategy = Strategy("whole", shares, steps, options.wire, overlaps)
        # The window that settles an epoch has no takers, but carries their work.
        speeds = window.speeds or dict.fromkeys(self.strategy.shares or state.ledger.workers, 1.0)
        self.breadth = estimates.breadth(speeds.values())
        if not isinstance(options.outer, Automatic):
            self.outer = None if state.is_exact or options.policy == "exact" else options.outer
            return
        stabiliser = self.counter.profile().stabiliser
        self.outer = gains.outer_for(self.strategy, self.breadth, stabiliser)
        if speed := window.speeds.get(self.rank):
            crowd = sum(window.speeds.values()) / speed
            self.inner_scale = gains.inner_for(
                self.strategy, self.breadth, crowd, self.noise, stabiliser
            )

    async def drop_work(self) -> None:
        await DropWork()
        self.counter.reset()
        self.drops += 1
        self.unsent, self.effort = UnsentSamples(), Effort()
        self.declared = self.selection
        self.lacks_optimizer |= await ScrubOptimizer()
