"""What a daemon tells of itself. An `Overview` is public as JSON, so no key is ever renamed."""

import sys
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from flodl_py._base.text import figure
from flodl_py._protocol.records import Amount, Count, Name

Logged: TypeAlias = dict[str, float | str]
RankState: TypeAlias = Literal[
    "joining", "working", "syncing", "waited for", "resting", "away", "left", "lost", "failed"
]
RunState: TypeAlias = Literal["idle", "forming", "running", "stalled"]  # for want of a majority
EndingKind: TypeAlias = Literal["finished", "stopped", "failed"]
StrategyMode: TypeAlias = Literal["exact", "divided", "whole", "alone"]
Gain: TypeAlias = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class Speed(Struct, frozen=True):
    """A training against its fastest rank alone."""

    strategy: Name
    mode: StrategyMode
    samples_per_s: Amount  # measured, of all ranks
    alone_samples_per_s: Amount
    speedup: Amount  # the ratio of those two
    is_alone_measured: bool  # else the last two are scaled up from slices of a batch
    estimated_useful_speedup: Amount  # how much sooner it reaches the same loss

    def in_words(self) -> tuple[str, str]:
        """What is measured, and what is estimated."""
        rate, alone = figure(self.samples_per_s), figure(self.alone_samples_per_s)
        against = f"{self.speedup:.2f}x the fastest rank alone ({alone} samples/s)"
        useful = f"{self.estimated_useful_speedup:.2f}x as fast to the same loss"
        if self.is_alone_measured:
            return f"{rate} samples/s, {against}", useful
        return f"{rate} samples/s", f"{against}, and {useful}"


class RankSpeed(Struct, frozen=True, array_like=True):
    run: Speed | None  # from the leader alone, since every note goes to every rank
    gain: Gain | None  # an estimate: the useful speed-up with this rank, less that without


def gain_in_words(gain: float, *, rests: bool = False) -> str:
    """Of a rank or host, to the speed-up."""
    verb = "cost" if round(gain, 2) < 0 else "add"
    return f"{f'would {verb}' if rests else f'{verb}s'} {abs(gain):.2f}x"


def time_in_words(seconds: float) -> str:
    """In its two largest units."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days} d {hours} h" if days else f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


class Progress(Struct, frozen=True, array_like=True):
    """What lets the controller carry a training's figures through restarts and resumes."""

    lineage: Name = ""
    process: Name = ""  # whose counts begin at 0
    seconds: Amount = 0.0  # for which that has trained
    steps: Count = 0  # of the whole run, if its loop counts those
    samples: Count = 0  # in this window
    work_s: Amount = 0.0  # that those took
    rejected: Count = 0  # this process's windows
    why_rejected: Name = ""  # the last of them


class Telemetry(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The part of a training rank's note that is for people. The controller only shows it."""

    run: Name
    epoch: Amount = 0.0  # how far the run is, with the fraction of the current one
    epochs: Count = 0
    trained: Count = 0  # samples in this process's committed windows
    samples_per_s: Amount = 0.0
    metrics: Logged = {}
    speed: RankSpeed | None = None
    rests: bool = False
    progress: Progress = Progress()


class HostView(Struct, frozen=True):
    name: str
    state: Literal["connected", "silent", "draining"]
    ranks: list[int]
    link_mbit_per_s: float | None
    round_trip_ms: float
    address: str | None  # at which other relays dial it
    peers: int  # relays with which it has a link
    estimated_gain: float | None = None
    rests: bool = False  # all its ranks do
    stands_by: bool = False  # it could replace the controller


class LostHost(Struct, frozen=True):
    name: str
    at: float
    why: str


class RankView(Struct, frozen=True):
    rank: int | None  # None until it is given a number
    host: str
    state: RankState
    samples_per_s: float | None = None
    share: float | None = None  # of the recent rounds' weight
    samples: int | None = None
    metrics: Logged = {}
    why: str = ""  # it is gone
    estimated_gain: float | None = None
    holds_up: float | None = None  # the part of the time for which others wait for it, if much
    rejected_windows: int = 0
    why_rejected: str = ""  # the last of them


class Ending(Struct, frozen=True):
    """Of the last run."""

    kind: EndingKind
    at: float
    why: str
    advice: str  # on what has become of the model
    export: str | None  # the command that gives the model, if a checkpoint is stored
    ranks: list[RankView]  # with their shares of all the training's samples


class RoundView(Struct, frozen=True):
    number: int
    at: float  # this and every other time is in seconds since 1970
    op: str
    nbytes: int
    ranks: int
    wait_s: float  # from the first offer to the last
    transfer_s: float
    attempts: int


class EventView(Struct):
    at: float
    level: str
    event: str
    detail: str
    count: int = 1  # of a kind that repeats, of which only the last is kept
    text: str = ""  # all of it as a sentence


class Totals(Struct):
    """Since the controller started."""

    rounds: int = 0
    nbytes: int = 0
    wait_s: float = 0.0
    transfer_s: float = 0.0
    events: dict[str, int] = {}


class Overview(Struct, frozen=True):
    version: str
    at: float
    started_at: float
    state: RunState
    world_size: int
    round: int
    run: str | None  # these three are a training's
    epoch: float | None
    epochs: int | None
    waiting_for: list[int]
    waited_s: float
    hosts: list[HostView]
    ranks: list[RankView]
    rounds: list[RoundView]
    metrics: Logged  # the last of each, as a mean over the ranks
    series: dict[str, list[tuple[float, float]]]  # by metric: the epoch, and its value there
    events: list[EventView]
    totals: Totals
    speed: Speed | None = None
    steps: int | None = None  # of a training that counts those, as one epoch
    elapsed_s: float | None = None
    left_s: float | None = None
    ending: Ending | None = None  # until another run forms
    lost_hosts: list[LostHost] = []
    gaps: dict[str, list[tuple[float, float]]] = {}  # by metric: the epochs where it was not finite
    warnings: list[str] = []


class RelayFacts(Struct, frozen=True):
    connected: bool
    ranks: int
    peers: int
