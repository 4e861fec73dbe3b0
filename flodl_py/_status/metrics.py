"""Prometheus metrics. Text from users is only ever a label's value, which the library escapes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from flodl_py._protocol.overview import EndingKind, Overview, RankState, RelayFacts, StrategyMode

CONTENT_TYPE = "text/plain; version=0.0.4"

# Shown from the start, since an alert on a rise needs the 0 before it.
_ALARMING_EVENTS = (
    "rank lost",
    "retrying the round",
    "waiting for a majority",
    "checkpoint stored",
    "cannot store the checkpoint",
)


@dataclass
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def of_controller(overview: Overview) -> bytes:
    families = [*_run(overview), *_speed(overview), *_hosts(overview), *_ranks(overview)]
    return generate_latest(_Collected(families))


def of_relay(facts: RelayFacts) -> bytes:
    families = [
        _one("relay_connected", "1 while the controller is in contact.", facts.connected),
        _one("relay_ranks", "Ranks that are connected to this relay.", facts.ranks),
        _one("relay_peers", "Relays with which this one has a link.", facts.peers),
    ]
    return generate_latest(_Collected(families))


def _run(overview: Overview) -> Iterator[Metric]:
    totals = overview.totals
    yield _many("info", "The release.", "version", {overview.version: 1})
    yield _one("start_time_seconds", "When the controller started.", overview.started_at)
    yield _one(
        "running", "1 while there is a run, unless it is stalled.", overview.state == "running"
    )
    yield _one("world_size", "Ranks that form a run.", overview.world_size)
    yield _one("epoch", "How far the training is.", overview.epoch)
    yield _one("elapsed_seconds", "Of the training, through its resumes.", overview.elapsed_s)
    yield _one("estimated_left_seconds", "At the recent pace.", overview.left_s)
    ending = overview.ending.kind if overview.ending else None
    endings = {kind: kind == ending for kind in get_args(EndingKind)}
    yield _many("ended", "1 for how the last run ended, until another forms.", "kind", endings)
    yield _one("waiting_seconds", "For how long a round has lacked a rank.", overview.waited_s)
    yield _one("rounds_total", "Committed rounds.", totals.rounds)
    yield _one("round_bytes_total", "One rank's payload in them, before any codec.", totals.nbytes)
    yield _one("round_wait_seconds_total", "From their first offers to their last.", totals.wait_s)
    yield _one("round_transfer_seconds_total", "From then to their commits.", totals.transfer_s)
    events = dict.fromkeys(_ALARMING_EVENTS, 0) | totals.events
    yield _many("events_total", "Lines in the controller's log.", "event", events)
    logged = overview.metrics.items()
    numbers = {
        k: float(v) for k, v in logged if isinstance(v, float) or v in ("nan", "inf", "-inf")
    }
    yield _many("logged", "What run.log was given, as a mean over ranks.", "name", numbers)


def _speed(overview: Overview) -> Iterator[Metric]:
    speed = overview.speed if overview.state == "running" else None
    modes = {mode: mode == speed.mode for mode in get_args(StrategyMode)} if speed else {}
    yield _many("strategy", "1 for the one in use.", "mode", modes)
    yield _one("samples_per_second", "Of all ranks.", speed.samples_per_s if speed else None)
    basis = "measured" if speed and speed.is_alone_measured else "estimated"
    speedup = {basis: speed.speedup} if speed else {}
    yield _many("speedup", "In samples a second, over the fastest rank alone.", "basis", speedup)
    useful = speed.estimated_useful_speedup if speed else None
    yield _one("estimated_useful_speedup", "How much sooner it reaches the same loss.", useful)


def _hosts(overview: Overview) -> Iterator[Metric]:
    hosts = overview.hosts  # relays that share a name share a series
    yield _one("hosts", "Relays that the controller knows.", len(hosts))
    up = {host.name: host.state != "silent" for host in hosts}
    up |= {host.name: False for host in overview.lost_hosts}
    yield _many("host_up", "1 while the relay is heard.", "host", up)
    rates = {h.name: h.link_mbit_per_s * 1e6 / 8 for h in hosts if h.link_mbit_per_s}
    yield _many("host_link_bytes_per_second", "As last measured.", "host", rates)
    trips = {host.name: host.round_trip_ms / 1e3 for host in hosts}
    yield _many("host_round_trip_seconds", "As last measured.", "host", trips)
    gains = {h.name: h.estimated_gain for h in hosts if h.estimated_gain is not None}
    yield _many("host_estimated_gain", "The useful speed-up with it, less without.", "host", gains)


def _ranks(overview: Overview) -> Iterator[Metric]:
    states = dict.fromkeys(get_args(RankState), 0) | Counter(r.state for r in overview.ranks)
    yield _many("ranks", "Ranks in each state.", "state", states)
    members = [r for r in overview.ranks if r.state not in ("joining", "left", "lost", "failed")]
    labels = [(str(rank.rank), rank.host) for rank in members]

    def by_rank(name: str, text: str, values: list[float | None]) -> Metric:
        return _family(name, text, ("rank", "host"), zip(labels, values, strict=True))

    yield by_rank("rank_samples_per_second", "Its pace.", [r.samples_per_s for r in members])
    yield by_rank("rank_share", "Of the recent rounds' weight.", [r.share for r in members])
    yield by_rank("rank_samples_total", "That it has committed.", [r.samples for r in members])
    rejected: list[float | None] = [r.rejected_windows for r in members]
    yield by_rank("rank_rejected_windows_total", "Dropped before the sum.", rejected)
    delays: list[float | None] = [r.holds_up or 0.0 for r in members]
    yield by_rank("rank_holds_up", "The part of the time for which others wait, if much.", delays)
    late: list[float | None] = [r.state == "waited for" for r in members]
    yield by_rank("rank_waited_for", "1 while a round lacks it.", late)
    resting: list[float | None] = [r.state == "resting" for r in members]
    yield by_rank("rank_resting", "1 while the run is no sooner with it.", resting)
    gains = [r.estimated_gain for r in members]
    yield by_rank("rank_estimated_gain", "The useful speed-up with it, less without.", gains)


def _one(name: str, text: str, value: float | None) -> Metric:
    return _family(name, text, (), [((), value)])


def _many(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _family(name, text, (label,), (((key,), value) for key, value in values.items()))


def _family(
    name: str,
    text: str,
    labels: tuple[str, ...],
    samples: Iterable[tuple[tuple[str, ...], float | None]],
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"flodl_{name}", text, labels=labels)
    for values, number in samples:
        if number is not None:
            family.add_metric(values, float(number))
    return family
