"""The status server, and `flodl status`, beside ranks that only average."""

import json
import re
import socket
import urllib.error

import numpy as np
import psutil
import pytest

from flodl_py._protocol.overview import (
    Ending,
    EventView,
    HostView,
    LostHost,
    Overview,
    RankView,
    RelayFacts,
    RoundView,
    Speed,
    Totals,
)
from flodl_py._status import metrics
from tests.harness.cluster import each, in_background
from tests.harness.forkserver import NO_TORCH
from tests.harness.processes import FLODL, ROOT, Process, flodl, wait_until
from tests.status.kit import HOSTILE, STATUS, get, overview_when, samples, url_of


def status(daemons, *flags, env=None):
    return flodl("status", "--controller", daemons.address, *flags, env=daemons.env | (env or {}))


def test_it_follows_a_run_from_forming_through_a_wait_to_a_loss(cluster):
    daemons = cluster([2, 1], flags=STATUS)
    url = url_of(daemons.controller)
    assert get(url + "healthz") == "ok\n"
    assert json.loads(get(url + "status.json"))["state"] == "idle"

    first = in_background(daemons.connect, 0)
    forming = overview_when(url, lambda o: o["state"] == "forming", "a rank has joined")
    assert [(r["rank"], r["host"], r["state"]) for r in forming["ranks"]] == [(0, "h0", "joining")]
    others = each([1, 2], daemons.connect)
    groups = [first.result(60), *others]
    each(groups, lambda g: g.average([np.ones(256)], weight=[1, 2, 5][g.rank]))

    # Rank 1 is late, and its neighbour on the same host is not blamed with it.
    early = [in_background(groups[rank].barrier) for rank in (0, 2)]
    waiting = overview_when(url, lambda o: o["waiting_for"] == [1] and o["waited_s"], "it waits")
    assert [r["state"] for r in waiting["ranks"]] == ["syncing", "waited for", "syncing"]
    assert [r["share"] for r in waiting["ranks"]] == [1 / 8, 2 / 8, 5 / 8]
    assert [(h["name"], h["ranks"]) for h in waiting["hosts"]] == [("h0", [0, 1]), ("h1", [2])]
    assert samples(url)["flodl_rank_waited_for", "h0", "1"] == 1
    assert "Waiting for rank 1 for" in status(daemons).stdout
    assert samples(url)["flodl_events_total", "rank lost"] == 0

    groups[1]._session.interrupt()
    for call in early:
        call.result(60)
    after = overview_when(url, lambda o: len(o["rounds"]) == 2, "the barrier is in")
    assert [(r["op"], r["nbytes"], r["ranks"]) for r in after["rounds"]] == [
        ("average", 2048, 3),
        ("barrier", 0, 2),
    ]
    assert after["rounds"][1]["wait_s"] >= waiting["waited_s"]
    assert (after["ranks"][1]["state"], after["ranks"][1]["host"]) == ("lost", "h0")
    found = samples(url)
    assert (found["flodl_rounds_total",], found["flodl_events_total", "rank lost"]) == (2, 1)
    assert all(key[0].startswith("flodl_") for key in found)
    assert daemons.salt not in get(url + "status.json") + get(url + "metrics")


def test_a_hosts_name_stays_text_and_a_relay_has_metrics_of_its_own(cluster):
    daemons = cluster([1], flags=STATUS)
    flags = ["--controller", daemons.address, "--listen", "127.0.0.1:0", "--name", HOSTILE, *STATUS]
    relay = daemons.own(Process([*FLODL, "relay", *flags], daemons.env, NO_TORCH))
    relay.wait_for("controller connected")
    assert samples(url_of(daemons.controller))["flodl_host_up", HOSTILE] == 1
    shown = status(daemons).stdout
    assert "[/red]\\x1b[2J\\n" in shown
    assert "\x1b" not in shown
    as_json = status(daemons, "--json")
    assert HOSTILE in [host["name"] for host in json.loads(as_json.stdout)["hosts"]]
    assert as_json.stderr == ""

    assert samples(url_of(relay))["flodl_relay_connected",] == 1
    daemons.controller.kill()
    relay.wait_for("controller link lost")
    assert samples(url_of(relay))["flodl_relay_connected",] == 0
    assert get(url_of(relay) + "healthz") == "ok\n"  # restarting it would not help


def test_it_is_read_only_and_bad_requests_cost_nothing(cluster):
    daemons = cluster([1], flags=STATUS)
    url = url_of(daemons.controller)
    for path, options, code in (
        ("status.json", {"method": "POST"}, 405),
        ("../pyproject.toml", {}, 404),
        ("status.json", {"headers": {"Host": "elsewhere.example"}}, 403),
    ):
        with pytest.raises(urllib.error.HTTPError) as refused:
            get(url + path, **options)
        assert refused.value.code == code
    port = int(url.strip("/").rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), 60) as stray:
        stray.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert b" 400 " in stray.recv(100)
    assert get(url + "healthz", headers={"Host": "localhost:9"}) == "ok\n"
    for asset in ("", "page.css", "page.js", "plots.js", "tables.js", "words.js"):
        assert re.findall(r"https?://[\w.]+", get(url + asset)) in ([], ["http://www.w3.org"])


def test_by_default_it_is_on_loopback_and_hears_events_below_the_logs_level(tmp_path):
    command = [*FLODL, "controller", "--world-size", 1, "--listen", "127.0.0.1:0"]
    with Process([*command, "--state", tmp_path], server=NO_TORCH) as controller:
        url = url_of(controller)
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", url)
        address = controller.wait_for("listening")["address"]
        advice = controller.wait_for("run this on each machine")
        assert f"flodl run --controller {address} train.py" in advice["command"]
        taken = flodl(*command[3:], "--state", tmp_path / "b", "--status", url[7:-1])
        assert (taken.returncode, "--status" in taken.stderr) == (2, True)
    quiet = {"FLODL_LOG_LEVEL": "error", "FLODL_STATUS": url[7:-1], "XDG_STATE_HOME": str(tmp_path)}
    with Process(command, quiet, NO_TORCH) as controller:
        wait_until(lambda: listens(controller), "the status is served")
        assert json.loads(get(url + "status.json"))["events"][0]["event"] == "serving the status"
        assert controller.lines == []


def listens(process):
    return sum(c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections()) == 2


def test_the_commands_need_the_salt(cluster):
    daemons = cluster([1])
    group = daemons.connect(0)
    for command in (["status"], ["stop"], ["drain", "h0"]):
        refused = flodl(*command, "--controller", daemons.address, env={"FLODL_SALT": "0" * 32})
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "different salt" in refused.stderr
    assert group.barrier() is None


def test_watching_outlasts_a_restart_of_the_controller(cluster):
    daemons = cluster([1], scale=0.2)
    command = [*FLODL, "status", "--json", "--watch", "--controller", daemons.address]
    watch = daemons.own(Process(command, daemons.env, NO_TORCH))
    first = wait_until(lambda: watch.records, "it has looked once")[0]
    daemons.controller.kill()
    watch.wait_for_text("No controller answered")
    daemons.start_controller()
    wait_until(lambda: watch.records[-1]["started_at"] > first["started_at"], "it looks again")


def test_the_manual_lists_every_metric_and_key(cluster):
    daemons = cluster([1], flags=STATUS)
    url, manual = url_of(daemons.controller), (ROOT / "docs" / "status.md").read_text()
    served = get(url + "metrics") + metrics.of_relay(RelayFacts(True, 0, 0)).decode()
    assert set(re.findall(r"# TYPE (\w+)", served)) == set(re.findall(r"`(flodl_\w+)`", manual))
    kinds = (Overview, HostView, RankView, RoundView, EventView, Totals, Speed, Ending, LostHost)
    keys = {key for kind in kinds for key in kind.__struct_fields__}
    assert keys <= set(re.findall(r"`(\w+)`", manual.partition("## JSON")[2]))
