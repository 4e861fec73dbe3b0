"""`flodl status`: a controller's overview, on a terminal or as JSON."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from flodl_py._base.text import counted, duration, figure, printable
from flodl_py._cli.requests import ask_for_status
from flodl_py._net.address import Address
from flodl_py._protocol.overview import (
    Ending,
    HostView,
    Logged,
    Overview,
    RankView,
    Speed,
    gain_in_words,
    time_in_words,
)
from flodl_py.errors import ConnectionLostError, DeadlineError

_WATCH_EVERY_S = 1.0
_EVENTS = 8
_PIPE_WIDTH = 1000  # so that a line is never folded under grep
_RANK_HEADS = (
    "Rank", "Host", "State", "Samples/s", "Share", "Samples", "Estimated gain", "Rejected", "Latest"
)  # fmt: skip
_HOST_HEADS = ("Host", "State", "Ranks", "Estimated gain", "Mbit/s", "Round trip", "Why")


def show_status(controller: Address, *, as_json: bool, watch: bool) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    is_live = watch and console.is_terminal and not as_json
    with contextlib.ExitStack() as stack:
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if is_live else None
        for news in _watch(controller) if watch else [ask_for_status(controller)]:
            if live:
                live.update(_render(news), refresh=True)
            elif isinstance(news, str):
                Console(stderr=True).print(_render(news), soft_wrap=True)
            elif as_json:  # json's own encoder escapes all that a terminal could act on
                print(json.dumps(msgspec.to_builtins(news)), flush=True)
            else:
                with console.capture() as captured:
                    console.print(_render(news), crop=False)
                print("\n".join(map(str.rstrip, captured.get().splitlines())), flush=True)


def _watch(controller: Address) -> Iterator[Overview | str]:
    """Outlasts a restart of the controller, once it has answered."""
    yield ask_for_status(controller)
    heard_at = time.time()
    while True:
        time.sleep(_WATCH_EVERY_S)
        try:
            yield ask_for_status(controller)
            heard_at = time.time()
        except (ConnectionLostError, DeadlineError) as error:
            yield f"{error} The last contact was at {_clock(heard_at)}."


def _clock(at: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(at))


def _render(overview: Overview | str) -> RenderableType:
    if isinstance(overview, str):
        return Text(printable(overview))
    ending = overview.ending if overview.state == "idle" else None
    lines = [*(_ended(overview, ending) if ending else _summary(overview))]
    lines += (f"Warning: {text}" for text in overview.warnings)
    by_rank = any(len(host.ranks) > 1 for host in overview.hosts)  # else the host's gain says it
    ranks = [_rank(rank, with_gain=by_rank) for rank in (ending or overview).ranks]
    lost = [(host.name, "lost", "", "", "", "", host.why) for host in overview.lost_hosts]
    events = [(_clock(each.at), each.text) for each in overview.events[-_EVENTS:]]
    return Group(
        *(Text(printable(line)) for line in lines),
        *_command(ending.export if ending else None),
        *_table(("Last run" * (overview.state in ("idle", "forming")), ""), _speed(overview.speed)),
        *_table(_RANK_HEADS, ranks),
        *_table(_HOST_HEADS, [*map(_host, overview.hosts), *lost]),
        *_table(("Time", "Event"), events),
    )


def _command(line: str | None) -> list[RenderableType]:
    """Neither folded nor cut, so that it can be copied."""
    return [Segments([Segment(f"  {printable(line)}\n")])] if line else []


def _name(overview: Overview) -> str:
    return f" {overview.run!r}" if overview.run else ""


def _place(overview: Overview) -> str:
    if overview.steps:
        return f", step {(overview.epoch or 0) * overview.steps:,.0f} of {overview.steps:,}"
    return f", epoch {overview.epoch:.2f} of {overview.epochs}" if overview.epochs else ""


def _ended(overview: Overview, ending: Ending) -> Iterator[str]:
    samples = sum(rank.samples or 0 for rank in ending.ranks)
    work = time_in_words(overview.elapsed_s or 0) + f" and {samples:,} samples" * bool(samples)
    head = f"{ending.kind.capitalize()}{_name(overview)} at {_clock(ending.at)}"
    yield f"{head}{_place(overview)}, after {work}."
    yield from filter(None, (ending.why, ending.advice))


def _summary(overview: Overview) -> Iterator[str]:
    if overview.state == "stalled":
        yield f"Stalled{_name(overview)} after round {overview.round}{_place(overview)}."
        return
    if overview.state != "running":
        needed = counted(overview.world_size, "rank")
        yield f"No run is under way: {len(overview.ranks)} of {needed} joined."
        return
    ranks = counted(sum(len(host.ranks) for host in overview.hosts), "rank")
    hosts = counted(sum(bool(host.ranks) for host in overview.hosts), "host")
    yield f"Running{_name(overview)}: {ranks} on {hosts}, round {overview.round}{_place(overview)}."
    if overview.elapsed_s is not None:
        left = "" if overview.left_s is None else f", about {time_in_words(overview.left_s)} left"
        yield f"{time_in_words(overview.elapsed_s)} gone{left}."
    if rounds := overview.rounds:
        wait, transfer = median(r.wait_s for r in rounds), median(r.transfer_s for r in rounds)
        yield f"The median round waits {duration(wait)} and transfers for {duration(transfer)}."
    if late := overview.waiting_for:
        who = f"rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
        yield f"Waiting for {who} for {duration(overview.waited_s)}."


def _speed(speed: Speed | None) -> Iterable[Sequence[str]]:
    if not speed:
        return ()
    return zip(
        ("Strategy", "Measured", "Estimated"), (speed.strategy, *speed.in_words()), strict=True
    )


def _rank(rank: RankView, *, with_gain: bool) -> Sequence[str]:
    return (
        "" if rank.rank is None else str(rank.rank),
        rank.host,
        "costs time" if rank.holds_up else rank.state,
        figure(rank.samples_per_s) if rank.samples_per_s else "",
        "" if rank.share is None else f"{rank.share:.0%}",
        "" if rank.samples is None else f"{rank.samples:,}",
        _gain(rank.estimated_gain, rank.state == "resting") if with_gain else "",
        counted(rank.rejected_windows, "window") if rank.rejected_windows else "",
        rank.why or _logged(rank.metrics),
    )


def _logged(metrics: Logged) -> str:
    return ", ".join(f"{k} {v if isinstance(v, str) else f'{v:.4g}'}" for k, v in metrics.items())


def _host(host: HostView) -> Sequence[str]:
    rate = figure(host.link_mbit_per_s) if host.link_mbit_per_s else ""
    ranks = ", ".join(map(str, host.ranks))
    gain = _gain(host.estimated_gain, host.rests)
    state = host.state + ", stands by" * host.stands_by
    return host.name, state, ranks, gain, rate, duration(host.round_trip_ms / 1e3), ""


def _gain(gain: float | None, rests: bool) -> str:
    return "" if gain is None else gain_in_words(gain, rests=rests)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> list[RenderableType]:
    """Without the columns that are empty."""
    table, rows = Table(box=None, pad_edge=False, show_header=any(heads)), list(rows)
    shown = [i for i in range(len(heads)) if any(row[i] for row in rows)]
    for i in shown:
        table.add_column(heads[i], overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(row[i])) for i in shown))  # a plain str would be markup
    return [Text(), table] if rows else []
