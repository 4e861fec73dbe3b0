"""From the ranks' notes to the command, the JSON and the metrics."""

import json
import re

from tests.harness.cluster import in_background
from tests.status.kit import (
    HOSTILE,
    STATUS,
    overview_when,
    samples,
    shown,
    speed,
    start_trainee,
    tell,
    told,
    url_of,
)


def gains(overview, kind):
    return [each["estimated_gain"] for each in overview[kind]]


def test_what_is_measured_stays_apart_from_what_is_estimated(cluster):
    daemons = cluster([2, 1, 2], flags=STATUS)
    url, groups = url_of(daemons.controller), daemons.connect_all()
    assert overview_when(url, lambda o: o["state"] == "running", "it runs")["speed"] is None
    assert "Estimated" not in shown(daemons)
    others = [told(0.25), told(-0.125), told(-0.5, rests=True), told(-0.25, rests=True)]

    overview = tell(url, groups, [told(0.5, speed()), *others])
    assert overview["speed"] == json.loads(shown(daemons, "--json"))["speed"]
    assert overview["speed"]["estimated_useful_speedup"] == 1.25
    assert gains(overview, "ranks") == [0.5, 0.25, -0.125, -0.5, -0.25]
    assert gains(overview, "hosts") == [0.75, -0.125, -0.25]
    assert [host["rests"] for host in overview["hosts"]] == [False, False, True]
    text = shown(daemons)
    assert "\nMeasured 300 samples/s, 1.50x the fastest rank alone (200 samples/s)\n" in text
    assert "\nEstimated 1.25x as fast to the same loss\n" in text
    assert re.search(r"\n3 h2 resting .*would cost 0.50x", text)
    for host in ("h0 connected 0, 1 adds 0.75x", "2 costs 0.12x", "3, 4 would cost 0.25x"):
        assert host in text
    found = samples(url)
    assert (found["flodl_strategy", "whole"], found["flodl_strategy", "exact"]) == (1, 0)
    assert (found["flodl_samples_per_second",], found["flodl_speedup", "measured"]) == (300, 1.5)
    assert found["flodl_estimated_useful_speedup",] == 1.25
    assert found["flodl_host_estimated_gain", "h1"] == -0.125
    assert found["flodl_rank_estimated_gain", "h0", "1"] == 0.25
    assert (found["flodl_rank_resting", "h2", "3"], found["flodl_ranks", "resting"]) == (1, 2)

    tell(url, groups, [told(5.0, speed(HOSTILE, is_alone_measured=False)), *others])
    text = shown(daemons)
    assert "\nMeasured 300 samples/s\nEstimated 1.50x the fastest rank alone" in text
    assert "[/red]\\x1b[2J\\n" in text
    assert "h0 connected 0, 1 adds 1.25x" in text  # no more than there is
    found = samples(url)
    assert ("flodl_speedup", "measured") not in found
    assert found["flodl_speedup", "estimated"] == 1.5

    groups[0].close()
    overview = tell(url, groups[1:], [told(0.25, speed("another leader's")), *others[1:]])
    assert (overview["speed"]["strategy"], gains(overview, "ranks")[0]) == (
        "another leader's",
        None,
    )
    for group in groups[1:]:
        group.close()
    overview_when(url, lambda o: o["state"] == "idle", "the run has ended")
    assert "Last run\nStrategy " in shown(daemons)
    assert ("flodl_samples_per_second",) not in samples(url)


def test_nobody_is_late_for_a_round_that_only_a_resting_rank_has_come_to(cluster):
    daemons = cluster([3], flags=STATUS, scale=0.2)
    url, groups = url_of(daemons.controller), daemons.connect_all()
    overview = tell(url, groups, [told(0.5, speed()), told(0.5), told(0.0, rests=True)])
    assert gains(overview, "hosts") == [None]  # without it there would be no run

    calls = [in_background(groups[2].barrier)]
    daemons.controller.wait_for("waiting for late ranks")
    overview = overview_when(url, bool, "it answers")
    assert [rank["state"] for rank in overview["ranks"]] == ["working", "working", "resting"]
    assert (overview["waiting_for"], overview["waited_s"]) == ([], 0)

    calls.append(in_background(groups[1].barrier))
    overview_when(url, lambda o: o["waiting_for"] == [0], "a rank that trains is waiting")
    groups[0].barrier()
    for call in calls:
        call.result(60)


def test_a_real_training_rests_a_machine_that_is_of_no_use(cluster, tmp_path):
    daemons = cluster([1, 1], flags=STATUS)
    for rank, pause_s in enumerate((0.3, 0.01)):  # the same for a slice as for a whole batch
        start_trainee(daemons, rank, pause_s, tmp_path / "never", "auto")

    def has_settled(overview):
        is_alone = overview["speed"] and overview["speed"]["is_alone_measured"]
        return is_alone and overview["speed"]["speedup"] > 0.5 and overview["hosts"][0]["rests"]

    overview = overview_when(url_of(daemons.controller), has_settled, "the faster trains alone")
    assert overview["speed"]["strategy"] == "rank 1 alone"
    assert overview["speed"]["alone_samples_per_s"] < 8 / 0.01
    assert overview["hosts"][0]["estimated_gain"] < 0.2 < overview["hosts"][1]["estimated_gain"]
