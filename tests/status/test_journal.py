"""What the controller remembers is bounded, whatever it is sent."""

import msgspec
import pytest

from flodl_py._controller.journal import Journal, RunJournal, Series
from flodl_py._protocol.overview import Telemetry


def test_a_long_series_keeps_its_whole_shape_in_few_points():
    series = Series()
    for step in range(100_001):
        series.add(step / 1000, 2.0 * step)
    points = series.points()
    assert 200 <= len(points) <= 400
    assert points[0][0] < 0.5
    assert points[-1][0] > 99.5
    assert [value for _, value in points] == pytest.approx([2000 * epoch for epoch, _ in points])


def test_endless_names_huge_values_and_foreign_notes_are_survived():
    run = RunJournal("a run")
    for step in range(1000):
        told = Telemetry(run="r", metrics={"big": 1.7e308, f"name {step}": 1.0})
        notes = dict.fromkeys((0, 1), msgspec.msgpack.encode(told)) | {2: b"\xc1", 3: b"\x90"}
        run.add_average({0: 1.7e308, 1: 1.7e308}, notes)
    assert len(run.series) == len(run.logged) == 64
    assert run.logged["big"] == 1.7e308
    assert (set(run.by_rank), run.shares()) == ({0, 1}, {})


def test_strangers_cannot_push_the_events_out():
    journal = Journal()
    journal.add_event("warning", "rank lost", {"rank": 3})
    for port in range(500):
        journal.add_event("warning", "connection refused", {"peer": port})
    found = [(event.event, event.detail, event.count) for event in journal.events]
    assert found == [("rank lost", "rank: 3", 1), ("connection refused", "peer: 499", 500)]
