"""What each rank tells the others as a window closes."""

from typing import Literal, TypeAlias

from msgspec import Struct

from flodl_py._localsgd.move import Move
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.rotation import Turn
from flodl_py._localsgd.shards import StreamReport
from flodl_py._localsgd.step_loop import StepShape
from flodl_py._protocol.overview import Telemetry
from flodl_py._reduce.wires import Wire

Cause: TypeAlias = Literal["evaluation", "milestone"]


class SyncTimes(Struct, frozen=True, array_like=True):
    """Of a rank's last sync. A time is 0 if it was not measured."""

    wire: Wire = "f32"
    part: float = 0.0  # of the model, that the round carried
    round_s: float = 0.0  # from its offer to the outcome
    work_s: float = 0.0  # to capture the change, and to apply the mean
    gradients_s: float = 0.0  # for which averaging them held up a step, in the mean
    latency_s: float = 0.0  # of a round that carried nothing
    values: int = 0  # in all that the windows send
    is_probe: bool = False  # the round carried zeros, only to time the link


class WindowReport(Telemetry, frozen=True, omit_defaults=True):
    """A rank's note in a window's round."""

    profile: RankProfile
    digest: int  # of its replicated state
    samples: int = 0
    batches: int = 0
    stream: StreamReport | None = None  # as of those batches
    reserve: int = 0  # further samples that it may yield while the round is in flight
    starved: bool = False  # its queue ran out between two optimizer steps
    spent: bool = False
    leaving: bool = False
    closing: bool = False  # its epochs are over
    gave_up: bool = False  # by a decision of its own, which the others need not share
    reshapes: bool = False  # it trains other tensors than the shared ones
    amends: bool = False  # its script has added, resized or removed a tensor
    outside: str = ""  # an optimizer of tensors outside the model, that it would share
    first_input: int = 0  # a digest, where the script makes its own batches
    leads: Cause | None = None  # its step has changed what the other ranks' scripts hold too
    replaces: bytes = b""  # a bit for each shared buffer, if it has one that cannot be blended
    culprit: int = 0  # how many of its last samples were in a step that gave NaN
    weight: float = 0.0
    moved: float = 0.0  # the square of the length of its change
    move: Move | None = None  # for the guard to judge
    fault: str = ""  # for which a round of gradients has left it out
    cost_s: float = 0.0  # these two are of the window before
    divergence: float = 0.0
    period: int = 0
    times: SyncTimes = SyncTimes()
    noise: float = 0.0  # from 0, where the ranks' changes have been the same, to 1
    step_batches: int = 0  # the fewest that the script has stepped after, in the "exact" mode
    dropped_batches: int = 0  # its last, whose step was left out for NaN, in that mode too
    steps_apart: bool = False  # the scripts have stepped after different batches, in that mode too
    lacks_optimizer: bool = False  # as the others have it after this window
    lacks_schedule: bool = False
    has_written: bool = False  # to its weights, between the last epoch and this window
    rates: tuple[float, ...] = ()  # for ranks that rest to take over, and for exact ones to compare
    breaks_off: bool = False  # its script has left the loop between two steps
    awaits_epoch: bool = False  # and its scheduler cannot make up for one that it misses
    gpu: int = 0  # a digest of its identity
    data: int = 0  # a digest of this epoch's
    size: int | None = None  # of the epoch, if its loader has changed
    steps: int | None = None  # that its script asks for, until the run has taken that up
    shape: StepShape | None = None  # of the run's first step, which it took
    evaluates: int = 0  # the key of what
    stops: bool = False  # the training, on all ranks
    turn: Turn = Turn()
    asks_agreement: bool = False  # it needs a whole window, and this one is partial
    newcomer_rate: float = 0.0  # in bytes a second, to the slowest that it serves as a donor
