"""What the machine asks of its driver. `_training` carries these out, and so does the simulator."""

from collections.abc import Mapping, Sequence
from typing import Literal, NoReturn, TypeAlias

import msgspec
import xxhash

from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.evaluation_part import Part
from flodl_py._localsgd.inventory import Amendment
from flodl_py._localsgd.lazy_array import Values
from flodl_py._localsgd.move import GradientSizes
from flodl_py._localsgd.outer_step import Outer
from flodl_py._localsgd.procedure import Action, Procedure, T
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.pseudo_gradient import PseudoGradient, Spread, Squares
from flodl_py._localsgd.rotation import Turn
from flodl_py._localsgd.shards import StreamReport
from flodl_py._localsgd.snapshot import TrainingSnapshot
from flodl_py._localsgd.spool import Spool
from flodl_py._localsgd.step_loop import StepShape
from flodl_py._protocol.actions import Level
from flodl_py._protocol.overview import Logged
from flodl_py._protocol.records import Contribution, Outcome
from flodl_py._reduce.dtypes import Array
from flodl_py._reduce.fold import is_rounded
from flodl_py._reduce.ops import Op
from flodl_py._reduce.wires import Wire

Task: TypeAlias = object  # the machine only hands it back to the driver

Moment: TypeAlias = Literal[
    "epoch", "skipped epoch", "loader", "batch", "pause", "batch's end", "capture", "commit"
]


class Interrupted(BaseException):
    """The rank is to leave now. After `Signalled`, a driver fails a long wait with it."""


class Log(Action[None]):
    level: Level
    event: str
    fields: Mapping[str, object] = {}


class ReadClock(Action[float]):
    """For a task, which is not told the time."""


class AwaitDevice(Action[None]):
    """Until it has done the steps that are queued, whose time is no part of a sync's."""


class Sleep(Action[None]):
    seconds: float


class Exit(Action[NoReturn]):
    """Fails with `SystemExit(code)`."""

    code: int


class OpenSpool(Action[Spool]):
    nbytes: int  # that it may come to hold


class Spawn(Action[Task]):
    """Drive a procedure while the script goes on. It must not touch the machine's state."""

    procedure: Procedure[object]


class Poll(Action[bool]):
    """Whether the task is over."""

    task: Task


class Wait(Action[T]):
    """Gives what the task's procedure returned, or fails as it did."""

    task: Task


class GroupAction(Action[T]):
    """On the connection to the run."""


class Connect(GroupAction[tuple[int, Outcome]]):
    """Gives this rank's number and the round that let it in. It is interruptible."""

    rejoins: bool
    rank: int | None  # to rejoin as; None takes any
    is_fresh: bool  # so it must not wait for a run that has finished


class Disconnect(GroupAction[None]):
    pass


class RunRound(GroupAction[Outcome]):
    """The result replaces the values of `arrays`. A connection that is lost stays closed."""

    op: Op
    arrays: Sequence[Array] = ()
    weight: float = 1.0
    note: bytes = b""
    grace_s: float | None = None
    follows: bool = False  # it waits for those that are away, and the wait is interruptible
    wire: Wire = "f32"
    root: int = 0
    contents: int = 0  # a digest of which tensors the arrays hold
    key: str = ""
    always_rounds: bool = False  # to the wire, even on one host
    pair: object = None  # from `OpenPair`, if it is not a round of the whole run

    @property
    def feedback(self) -> tuple[str | None, str]:
        """A lossy wire's errors are carried for as long as it rounds the same tensors."""
        if self.wire == "f32":
            return None, ""
        layout = self.contents, [each.nbytes for each in self.arrays if is_rounded(each.dtype)]
        return self.key, xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(layout))

    def contribution(self, rank: int) -> Contribution:
        sends = self.root == rank if self.op == "broadcast" else self.weight > 0
        return Contribution(
            0, self.weight, sends, note=self.note, grace_s=self.grace_s, follows=self.follows
        )


class OpenPair(GroupAction[object]):
    """A subgroup of two. It waits for nobody."""

    ranks: tuple[int, int]
    after: int  # the round in which both have learnt of it


class ClosePair(GroupAction[None]):
    pair: object


class SitOut(GroupAction[None]):
    """Whether rounds go on without this rank. It never fails: the next round does."""

    away: bool


class WeightsAction(Action[T]):
    """On the anchors. Every driver passes these to `Weights.perform`."""


class Capture(WeightsAction[PseudoGradient]):
    turn: Turn
    trains_on: bool
    is_idle: bool = False  # so it has no weight, and keeps what sparse windows have left it


class Subtract(WeightsAction[Squares]):
    """The anchors, from what was captured.

    A task may ask for this, and for `PrepareStep`, since neither touches the model or the anchors.
    """

    change: PseudoGradient


class ReadDigest(WeightsAction[int]):
    """Of the anchors."""


class OuterStep(WeightsAction[Spread]):
    mean: PseudoGradient
    mean_moved: float
    outer: Outer
    writes_model: bool
    has_trained_on: bool = False  # since the capture
    retains: float = 0.0  # of its distance from the mean, if so


class PrepareStep(WeightsAction[None]):
    """Work it out on copies, so that taking it costs the script's thread little."""

    step: OuterStep


class Share(WeightsAction[None]):
    names: tuple[str, ...]
    written: tuple[str, ...] = ()


class AmendWeights(WeightsAction[None]):
    """To the run's new inventory, with the values of the tensors that are new."""

    arrays: Mapping[str, Array]
    shared: tuple[str, ...]


class AdoptWeights(WeightsAction[None]):
    arrays: Mapping[str, Values]
    shared: tuple[str, ...]
    written: tuple[str, ...] = ()


class ScriptAction(Action[T]):
    """On the script's model, optimizer, scheduler, loader or metrics."""


class TakeBatch(ScriptAction[int | None]):
    """Gives the samples of the cursor's next batch, or None if it has none."""

    cursor: Cursor


class ReadLoader(ScriptAction[tuple[int | None, RankProfile, int]]):
    """As it opens: the samples in its epoch, how it batches them, and a digest of them."""


class ReadStepShape(ScriptAction[StepShape]):
    """Of the step that the script has just taken."""


class ReadStream(ScriptAction[StreamReport | None]):
    """Where an iterable dataset stood after this rank's first `batches` that are not committed."""

    batches: int


class ReadGradients(ScriptAction[list[Array]]):
    """Arrays for a round that stand for these weights' gradients. With their values if `fetch`."""

    names: tuple[str, ...]
    fetch: bool


class MeasureGradients(ScriptAction[float]):
    """The length of what `ReadGradients` has just fetched."""

    names: tuple[str, ...]


class MeasureStep(ScriptAction[float]):
    """How far a sample of the trained weights has moved since the last time."""


class ReadGauges(ScriptAction[tuple[int, GradientSizes]]):
    """How many tensors it trains, and how large their gradients have been."""


class WriteGradients(ScriptAction[None]):
    """From the arrays of each `ReadGradients`, or as NaN if they are spoiled."""

    buckets: tuple[tuple[str, ...], ...]
    is_spoiled: bool


class NameSamples(ScriptAction[list[int]]):
    """The dataset's indices at these positions of the epoch."""

    positions: list[int]


class Inspect(ScriptAction[bool]):
    question: Literal[
        "weights are finite",
        "weights have changed",
        "weights were written between epochs",
        "gradients hold no work",
        "a weight has thawed",
        "the model has other tensors",
        "the scheduler needs every epoch",
    ]


class ProposeAmendment(ScriptAction[tuple[Amendment, list[Array]]]):
    """What the script has made of the run's tensors, and the values of the new ones."""


class ReadHabits(ScriptAction[tuple[str, int]]):
    """An optimizer outside the model that it would share, and a digest of its first input."""


class SampleExtraState(ScriptAction[dict[str, int]]):
    """A digest of the first values of each of its arrays, by their names in a snapshot."""


class ShareOutside(ScriptAction[None]):
    signature: str


class FindOddTensors(ScriptAction[list[str]]):
    """Those in which this rank's model is not the run's, by another rank's doing."""


class DropWork(ScriptAction[None]):
    """Put the model back on the anchors, and drop the gradients."""


class ScrubOptimizer(ScriptAction[bool]):
    """Forget an optimizer state that holds NaN or infinity. Gives whether it did."""


class SeekSchedule(ScriptAction[None]):
    """Bring the learning rate to where one process would have it at this moment."""

    moment: Moment


class ReadRates(ScriptAction[tuple[float, ...]]):
    """Of the optimizer's groups, unless a rank that rests can work them out by itself."""


class AdoptRates(ScriptAction[None]):
    rates: tuple[float, ...]


class Observe(ScriptAction[tuple[int, Logged]]):
    """Gives the batches between the scheduler's steps, or 0, and what was logged since."""

    unsent: Logged  # metrics of a window that did not get through


class Overhear(ScriptAction[None]):
    """An evaluation that only other ranks asked for."""

    parts: list[Part]


class ShowMetrics(ScriptAction[None]):
    by_rank: list[Logged]
    epoch: int


class Pack(ScriptAction[TrainingSnapshot]):
    """The snapshot is good until the next window."""

    with_optimizer: bool


class Unpack(ScriptAction[None]):
    """Load all that `AdoptWeights` does not."""

    snapshot: TrainingSnapshot
    with_optimizer: bool
    with_settings: bool  # of the optimizer's groups, where no scheduler sets them


class UnpackFinal(ScriptAction[None]):
    """Load the objects in `extra_state`, so that a moving average ends the same on all ranks."""

    snapshot: TrainingSnapshot
