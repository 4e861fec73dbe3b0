"""`flodl status`: a controller's overview, on a terminal or as JSON."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from flodl_py._base.text import counted, duration, figure, printable
from flodl_py._cli.requests import ask_for_status
from flodl_py._net.address import Address
from flodl_py._protocol.overview import HostView, Logged, Overview, RankView, Speed, gain_in_words
from flodl_py.errors import ConnectionLostError, DeadlineError

_WATCH_EVERY_S = 1.0
_EVENTS = 8
_PIPE_WIDTH = 1000  # so that a line is never folded under grep
_GAIN = "Estimated gain"  # a column that is left out while it is empty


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
                    console.print(_render(news))
                print("\n".join(map(str.rstrip, captured.get().splitlines())), flush=True)


def _watch(controller: Address) -> Iterator[Overview | str]:
    """Outlasts a restart of the controller, once it has answered."""
    yield ask_for_status(controller)
    while True:
        time.sleep(_WATCH_EVERY_S)
        try:
            yield ask_for_status(controller)
        except (ConnectionLostError, DeadlineError) as error:
            yield str(error)


def _render(overview: Overview | str) -> RenderableType:
    if isinstance(overview, str):
        return Text(printable(overview))
    events = (
        (time.strftime("%H:%M:%S", time.localtime(each.at)), each.event, each.detail)
        for each in overview.events[-_EVENTS:]
    )
    by_rank = any(len(host.ranks) > 1 for host in overview.hosts)  # else the host's gain says it
    ranks = [_rank(rank, with_gain=by_rank) for rank in overview.ranks]
    return Group(
        *(Text(printable(line)) for line in _summary(overview)),
        *_table(("Last run" * (overview.state != "running"), ""), _speed(overview.speed)),
        *_table(("Rank", "Host", "State", "Samples/s", "Share", _GAIN, "Latest"), ranks),
        *_table(
            ("Host", "State", "Ranks", _GAIN, "Mbit/s", "Round trip"), map(_host, overview.hosts)
        ),
        *_table(("Time", "Event", ""), events),
    )


def _summary(overview: Overview) -> Iterator[str]:
    if overview.state != "running":
        needed = counted(overview.world_size, "rank")
        yield f"No run is under way: {len(overview.ranks)} of {needed} joined."
        return
    ranks = counted(sum(len(host.ranks) for host in overview.hosts), "rank")
    name = f" {overview.run!r}" if overview.run else ""
    epoch = f", epoch {overview.epoch:.2f} of {overview.epochs}" if overview.epochs else ""
    hosts = counted(len(overview.hosts), "host")
    yield f"Running{name}: {ranks} on {hosts}, round {overview.round}{epoch}."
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
        rank.state,
        figure(rank.samples_per_s) if rank.samples_per_s else "",
        "" if rank.share is None else f"{rank.share:.0%}",
        _gain(rank.estimated_gain, rank.state == "resting") if with_gain else "",
        rank.why or _logged(rank.metrics),
    )


def _logged(metrics: Logged) -> str:
    return ", ".join(f"{k} {v if isinstance(v, str) else f'{v:.4g}'}" for k, v in metrics.items())


def _host(host: HostView) -> Sequence[str]:
    rate = figure(host.link_mbit_per_s) if host.link_mbit_per_s else ""
    ranks = ", ".join(map(str, host.ranks))
    gain = _gain(host.estimated_gain, host.rests)
    return host.name, host.state, ranks, gain, rate, duration(host.round_trip_ms / 1e3)


def _gain(gain: float | None, rests: bool) -> str:
    return "" if gain is None else gain_in_words(gain, rests=rests)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> list[RenderableType]:
    table, rows = Table(box=None, pad_edge=False, show_header=any(heads)), list(rows)
    shown = [i for i, head in enumerate(heads) if head != _GAIN or any(row[i] for row in rows)]
    for i in shown:
        table.add_column(heads[i], overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(row[i])) for i in shown))  # a plain str would be markup
    return [Text(), table] if rows else []
