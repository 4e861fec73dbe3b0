"""What only this rank knows: its phase, its connection, and its work since the last window."""

from enum import Enum, IntEnum, auto

from flodl_py._base.deadlines import Deadlines
from flodl_py._localsgd.actions import DropWork, ScrubOptimizer
from flodl_py._localsgd.counter import StepCounter
from flodl_py._localsgd.ledger import RankProfile
from flodl_py._localsgd.ranges import Ranges
from flodl_py._localsgd.replicated import ReplicatedState
from flodl_py._localsgd.spec import RunSpec, TrainingOptions
from flodl_py._protocol.records import Outcome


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
    ) -> None:
        self.spec = spec
        self.options = options
        self.deadlines = deadlines
        self.replicated = replicated
        self.now = 0.0  # of the event in hand
        self.phase = Phase.JOINING
        self.rank = -1
        self.last_round: Outcome | None = None  # None without a connection
        self.epoch: int | None = None  # the one that the script is in
        self.counter = StepCounter(profile)
        self.declared = frozenset(replicated.shared)  # what it last asked the windows to send
        self.lacks_optimizer = True
        self.drain: Drain | None = None
        self.saving = Saving.UNTRIED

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
    def queue(self) -> Ranges:
        return self.replicated.ledger.workers[self.rank].queue

    async def drop_work(self) -> None:
        await DropWork()
        self.counter.reset()
        self.declared = frozenset(self.replicated.shared)
        self.lacks_optimizer |= await ScrubOptimizer()
