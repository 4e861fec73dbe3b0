"""Reading a daemon's status server."""

import json
import re
import sys
import urllib.request

import msgspec
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from flodl_py._protocol.overview import RankSpeed, Speed, Telemetry
from tests.harness.cluster import each
from tests.harness.forkserver import TORCH
from tests.harness.processes import PATIENCE_S, Process, flodl, wait_until

STATUS = ["--status", "127.0.0.1:0"]
HOSTILE = '<img src=x onerror="document.title=1">[/red]\x1b[2J\n"} 1\\'


def url_of(daemon):
    return daemon.wait_for("serving the status")["url"].removesuffix("metrics")


def get(url, **options):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, **options), timeout=PATIENCE_S) as response:
        return response.read().decode()


def overview_when(url, condition, what):
    def look():
        overview = json.loads(get(url + "status.json"))
        return condition(overview) and overview

    return wait_until(look, what)


def samples(url):
    """Each value, by its metric's name and its labels' values in the order of their names."""
    families = text_string_to_metric_families(get(url + "metrics"))
    found = [sample for family in families for sample in family.samples]
    return {(s.name, *(s.labels[key] for key in sorted(s.labels))): s.value for s in found}


def speed(strategy="whole batches", *, is_alone_measured=True):
    return Speed(strategy, "whole", 300.0, 200.0, 1.5, is_alone_measured, 1.25)


def told(gain=None, run=None, **more):
    return msgspec.msgpack.encode(Telemetry(run="r", speed=RankSpeed(run, gain), **more))


def shown(daemons, *flags):
    """By `flodl status`, with single spaces."""
    text = flodl("status", "--controller", daemons.address, *flags, env=daemons.env).stdout
    return re.sub(" +", " ", text)


def tell(url, groups, notes):
    """A round with these notes. Returns the overview after it."""
    pairs = list(zip(groups, notes, strict=True))
    done, *_ = each(pairs, lambda pair: pair[0]._average([np.ones(1)], 1, "f32", note=pair[1]))
    return overview_when(url, lambda o: o["round"] >= done.number, "the round is in")


def start_trainee(cluster, rank, pause_s, hold, policy="cadence", **variables):
    env = cluster.env | {"FLODL_RELAY": cluster.relay_of(rank), "RANK": str(rank)}
    env |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-m", "tests.status.trainee", pause_s, HOSTILE, hold, policy]
    return cluster.own(Process(command, env, TORCH))
