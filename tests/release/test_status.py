"""The routes, JSON keys and metrics of the release, read in the middle of a training."""

import http.client
import json
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.release.learners import Learner
from tests.release.processes import ANY_PORT, PATIENCE_S, as_a_rank_of, daemon, flodl, output_of

NUMBER = int | float
ROUTES = {
    ("controller", "/"): "text/html",
    ("controller", "/status.json"): "application/json",
    ("controller", "/metrics"): "text/plain",
    ("controller", "/healthz"): "text/plain",
    ("relay", "/metrics"): "text/plain",
    ("relay", "/healthz"): "text/plain",
}
# A type stands for any value of it, and a list for one or more such items.
STATUS = {
    "version": str,
    "at": NUMBER,
    "started_at": NUMBER,
    "state": "running",
    "world_size": 1,
    "round": int,
    "run": "watched",
    "epoch": NUMBER,
    "epochs": 4,
    "waiting_for": list,
    "waited_s": NUMBER,
    "hosts": [
        {
            "name": "north",
            "state": "connected",
            "ranks": [0],
            "link_mbit_per_s": NUMBER | None,
            "round_trip_ms": NUMBER,
            "address": str,
            "peers": 0,
        }
    ],
    "ranks": [
        {
            "rank": 0,
            "host": "north",
            "state": "working",
            "samples_per_s": NUMBER,
            "share": 1,
            "samples": int,
            "metrics": {"loss": 0.5},
            "why": "",
        }
    ],
    "rounds": [
        {
            "number": int,
            "at": NUMBER,
            "op": str,
            "nbytes": int,
            "ranks": int,
            "wait_s": NUMBER,
            "transfer_s": NUMBER,
            "attempts": int,
        }
    ],
    "metrics": {"loss": 0.5},
    "series": {"loss": [[NUMBER]]},
    "events": [{"at": NUMBER, "level": str, "event": str, "detail": str, "count": int}],
    "totals": {
        "rounds": int,
        "nbytes": int,
        "wait_s": NUMBER,
        "transfer_s": NUMBER,
        "events": {"run formed": 1},
    },
}
RANK = {"rank": ["0"], "host": ["north"]}
# By name: each label, and values that it must take.
CONTROLLER_METRICS = {
    "flodl_info": {"version": []},
    "flodl_start_time_seconds": {},
    "flodl_running": {},
    "flodl_world_size": {},
    "flodl_epoch": {},
    "flodl_waiting_seconds": {},
    "flodl_rounds_total": {},
    "flodl_round_bytes_total": {},
    "flodl_round_wait_seconds_total": {},
    "flodl_round_transfer_seconds_total": {},
    "flodl_events_total": {
        "event": [
            "rank lost",
            "retrying the round",
            "checkpoint stored",
            "cannot store the checkpoint",
        ]
    },
    "flodl_logged": {"name": ["loss"]},
    "flodl_hosts": {},
    "flodl_host_up": {"host": ["north"]},
    "flodl_host_link_bytes_per_second": None,  # no link is measured within one machine
    "flodl_host_round_trip_seconds": {"host": ["north"]},
    "flodl_ranks": {
        "state": ["joining", "working", "syncing", "waited for", "away", "left", "lost"]
    },
    "flodl_rank_samples_per_second": RANK,
    "flodl_rank_share": RANK,
    "flodl_rank_samples_total": RANK,
    "flodl_rank_waited_for": RANK,
}
RELAY_METRICS = {"flodl_relay_connected": {}, "flodl_relay_ranks": {}, "flodl_relay_peers": {}}


def get(server, path):
    address = urlsplit(server.wait_for("http://")["url"]).netloc
    connection = http.client.HTTPConnection(address, timeout=PATIENCE_S)
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.headers.get_content_type(), reply.read().decode()
    finally:
        connection.close()


@pytest.fixture(scope="module")
def answers():
    found = {}

    def look(run):
        run.log(loss=0.5)
        if len(learner.seen) == 20:
            servers = {"controller": center, "relay": host}
            found.update({(role, path): get(servers[role], path) for role, path in ROUTES})
            found["command"] = flodl("status", "--json", "--controller", center.address)

    # The controller serves unasked, and the relay only if it is told to.
    with (
        daemon("controller", "--world-size", 1, "--listen", ANY_PORT) as center,
        daemon(
            *("relay", "--controller", center.address, "--listen", ANY_PORT, "--name", "north"),
            FLODL_STATUS=ANY_PORT,
        ) as host,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        as_a_rank_of(host, monkeypatch, "watched")
        learner = Learner()
        learner.train(stop_after=20, after_step=look)
    return found


def assert_fits(value, shape, path):
    if isinstance(shape, dict):
        for key, inner in shape.items():
            assert key in value, f"{path} lacks {key}"
            assert_fits(value[key], inner, f"{path}.{key}")
    elif isinstance(shape, list):
        assert isinstance(value, list) and value, path
        for item in value:
            assert_fits(item, shape[0], f"{path}[]")
    elif isinstance(shape, str | NUMBER):
        assert value == shape, path
    else:
        assert isinstance(value, shape), path


def test_every_route_answers(answers):
    assert {route: answers[route][:2] for route in ROUTES} == {
        route: (200, kind) for route, kind in ROUTES.items()
    }
    assert answers["controller", "/healthz"][2] == answers["relay", "/healthz"][2] == "ok\n"


def test_the_served_json_has_every_key(answers):
    assert_fits(json.loads(answers["controller", "/status.json"][2]), STATUS, "status")


def test_the_commands_json_has_every_key(answers):
    assert_fits(json.loads(output_of(answers["command"])), STATUS, "status")


@pytest.mark.parametrize(
    ("role", "metrics"), [("controller", CONTROLLER_METRICS), ("relay", RELAY_METRICS)]
)
def test_every_metric_has_its_type_and_labels(answers, role, metrics):
    text = answers[role, "/metrics"][2]
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    for name, labels in metrics.items():
        assert f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n" in text
        if labels is not None:
            series = [each.labels for each in samples if each.name == name]
            assert series, name
            for label, values in labels.items():
                assert {each[label] for each in series} >= set(values), name
