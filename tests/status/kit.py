"""Reading a daemon's status server."""

import json
import sys
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.harness.forkserver import TORCH
from tests.harness.processes import PATIENCE_S, Process, wait_until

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


def start_trainee(cluster, rank, pause_s, hold):
    env = cluster.env | {"FLODL_RELAY": cluster.relay_of(rank), "RANK": str(rank)}
    command = [sys.executable, "-m", "tests.status.trainee", pause_s, HOSTILE, hold]
    return cluster.own(Process(command, env, TORCH))
