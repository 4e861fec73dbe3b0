"""What the controller makes of rounds and events, on a clock that the test sets."""

import math
import shutil
from pathlib import Path

import msgspec
import pytest

from flodl_py._controller.ending import ending_of
from flodl_py._controller.history import History, Series, load_history
from flodl_py._controller.journal import Journal
from flodl_py._protocol.overview import Progress, Telemetry
from flodl_py._protocol.records import WORLD, Manifest, Outcome, RoundSummary

SAMPLE = Path(__file__).with_name("history_version_1")


def report(epoch=0.0, trained=0, metrics=None, lineage="first", process="a", **progress):
    told = Progress(lineage, process, **progress)
    return Telemetry(
        run="my run", epoch=epoch, epochs=10, trained=trained, metrics=metrics or {}, progress=told
    )


class Watched:
    def __init__(self, history=None):
        self.now = 1000.0
        self.journal = Journal(history or History(), lambda: self.now)
        self.event("run formed")

    def event(self, name, **fields):
        self.journal.add_event("info", name, fields)

    def window(self, *reports, after_s=1.0, weight=1.0, rejected=()):
        """By rank. Bytes go as they are, and None is a rank that is not there."""
        self.now += after_s
        notes = {
            rank: told if isinstance(told, bytes) else msgspec.msgpack.encode(told)
            for rank, told in enumerate(reports)
            if told
        }
        outcome = Outcome("id", WORLD, 1, tuple(notes), notes=notes, rejected=rejected)
        done = RoundSummary(outcome, "average", 0, dict.fromkeys(notes, weight), 0, 0, 1)
        return self.journal.add_round(done, trains=True)

    def leave(self, *ranks, after_s=0.0):
        self.now += after_s
        for rank in ranks:
            self.event("rank left", rank=rank, host=f"h{rank}")

    def end(self):
        self.event("run ended")
        return self.ending()

    def ending(self):
        return ending_of(self.journal.history.run, self.journal.training, Path("/my state"))

    def curve(self):
        return self.journal.training.series["loss"].points()

    def left_s(self):
        return self.journal.recent.forecast.left_s(10, self.now)


def test_a_long_series_keeps_its_whole_shape_in_few_points():
    series = Series()
    for step in range(100_001):
        series.add(step / 1000, 2.0 * step)
    points = series.points()
    assert 200 <= len(points) <= 400
    assert points[0][0] < 0.5
    assert points[-1][0] > 99.5
    assert [value for _, value in points] == pytest.approx([2000 * epoch for epoch, _ in points])


def test_a_series_remembers_where_it_was_not_finite():
    series = Series()
    for epoch, value in enumerate([1.0, math.nan, math.inf, 2.0, math.nan]):
        series.add(epoch, value)
    assert (series.points(), series.gaps) == ([(0, 1), (3, 2)], [(1, 2), (4, 4)])
    assert series.is_in_gap


def test_endless_names_huge_values_and_foreign_notes_are_survived():
    run = Watched()
    for step in range(1000):
        told = report(metrics={"big": 1.7e308, f"name {step}": 1.0}, work_s=1.7e308)
        run.window(told, told, b"\xc1", b"\x90", weight=1.7e308)
    training, recent = run.journal.training, run.journal.recent
    assert len(training.series) == len(training.logged) == 64
    assert training.logged["big"] == 1.7e308
    assert (set(recent.by_rank), recent.shares()) == ({0, 1}, {})
    for lineage in range(100):
        run.window(report(lineage=str(lineage)))
        run.event("relay gone", host=str(lineage), why="was lost")
    history = run.journal.history
    assert (len(history.trainings), len(history.lost_hosts), len(history.events)) == (8, 64, 100)


def test_strangers_cannot_push_the_events_out():
    journal = Journal(History())
    journal.add_event("warning", "rank lost", {"rank": 3})
    for port in range(500):
        journal.add_event("warning", "connection refused", {"peer": port})
    found = [(event.event, event.detail, event.count) for event in journal.history.events]
    assert found == [("rank lost", "rank: 3", 1), ("connection refused", "peer: 499", 500)]


def test_events_are_sentences_and_a_field_is_only_text():
    run = Watched()
    run.event("run resumed", ranks=[0, 1])
    run.event("rank waits for admit()", rank=None)
    run.event("rank lost", rank=1, host="{why}", why="it left")
    run.event("something new", round_trip_ms=0.5, ranks=[4], none=[])
    assert [event.text for event in run.journal.history.events[1:]] == [
        "The controller took up the run again, with ranks 0, 1.",
        "A rank waits to be let in.",
        "Rank 1 on {why} was lost: it left.",
        "Something new: round trip ms 0.5, ranks 4",
    ]


def test_the_time_left_follows_the_pace_and_does_not_run_out_in_a_stall():
    run = Watched()
    run.window(report(0.0), after_s=30)
    assert run.left_s() is None
    for window in range(1, 5):  # half an epoch each, of which a report tells a window later
        run.window(report(window / 2), after_s=30)
    assert run.left_s() == pytest.approx(7.5 * 60)
    assert run.journal.training.elapsed_s == 150
    run.now += 3600
    assert run.left_s() == pytest.approx(7 * 60)


def test_the_time_left_starts_anew_with_other_ranks():
    run = Watched()
    for window in range(4):
        run.window(report(window), after_s=60)
    for window in range(4, 7):
        run.window(report(window), report(window, process="b"), after_s=30)
    assert run.left_s() == pytest.approx(3 * 30)


@pytest.mark.parametrize(
    ("work_s", "parts"),
    [((1, 1, 10), (0, 0, 0.9)), ((1, 10, 10), (0, 0.9, 0.9)), ((2, 0, 2), (0, 0))],
)
def test_a_rank_holds_up_the_run_for_as_long_as_it_works_after_the_first(work_s, parts):
    run = Watched()
    for _ in range(3):
        assert run.journal.recent.delays.parts() == {}
        run.window(*(report(work_s=s, process=str(rank)) for rank, s in enumerate(work_s)))
    assert tuple(run.journal.recent.delays.parts().values()) == pytest.approx(parts)


def test_samples_count_once_through_a_restart_a_new_number_and_missed_windows():
    run = Watched()
    run.window(report(trained=0, samples=10), report(trained=0, samples=1, process="b"))
    run.window(report(trained=50, samples=10), report(trained=5, samples=1, process="b"))
    run.window(report(trained=0, samples=20, process="c"), None)
    later = report(trained=20, samples=20, process="c")
    run.window(later, None, report(trained=6, samples=2, process="b"), rejected=(0,))
    run.leave(0, 2)
    assert [rank.samples for rank in run.end().ranks] == [60 + 20, 0, 8]


def test_a_resume_carries_on_from_its_checkpoint_and_another_training_starts_afresh():
    run = Watched()
    for epoch in range(4):
        run.window(report(epoch, 10 * epoch, {"loss": 1.0}, samples=10))
    run.leave(0)
    run.end()
    run.now += 500
    run.event("run formed")
    assert len(run.curve()) == 4  # before its first window
    run.window(report(0, 0, {"loss": 7.0}, "another", "b"))
    assert (run.curve(), run.journal.training.elapsed_s) == ([(0, 7)], 1)
    run.leave(0)
    run.end()
    run.event("run formed")
    run.window(report(2, 0, {"loss": 0.5}, process="c"))
    assert run.curve() == [(0, 1), (1, 1), (2, 0.5)]
    assert run.journal.training.elapsed_s == 5
    assert run.journal.training.ranks[0].samples(is_gone=False) == 40


def test_a_resume_with_more_steps_keeps_each_point_at_its_step():
    run = Watched()
    for epoch, steps in ((0.5, 100), (1.0, 100), (0.25, 400)):
        run.window(report(epoch, metrics={"loss": 1.0}, steps=steps))
    assert [epoch * 400 for epoch, _ in run.curve()] == [50, 100, 100]


def test_rejected_windows_are_told_once_and_add_up_over_processes():
    run, wrong = Watched(), report(process="b", rejected=2, why_rejected="it moved too far")
    assert [run.window(report(), wrong) for _ in range(2)] == [[1], []]
    run.window(report(), report(process="c", rejected=1, why_rejected="it gave NaN"))
    work = run.journal.training.ranks[1]
    assert (work.rejected, work.why_rejected) == (3, "it gave NaN")


@pytest.fixture
def pair():
    run = Watched()
    run.window(report(samples=30), report(samples=10, process="b"))
    return run


def test_a_finished_run_stays_so_whatever_its_script_does_afterwards(pair):
    pair.journal.note_finish("first")
    pair.journal.note_newest(Manifest("my run", "first", 1, True, {}))
    pair.leave(0, 1)
    pair.end()
    pair.journal.note_failure(1, "OSError: no room", 60)
    ending = pair.ending()
    assert ending.kind == "finished"
    assert ending.export == "flodl export '/my state' model.safetensors --run 'my run'"
    found = [(rank.host, rank.state, rank.share) for rank in ending.ranks]
    assert found == [("h0", "left", 0.75), ("h1", "failed", 0.25)]


@pytest.mark.parametrize(("lineage", "finished"), [("first", False), ("other", True)])
def test_no_export_is_offered_that_would_write_another_model(pair, lineage, finished):
    pair.journal.note_newest(Manifest("my run", "first", 1, False, {}))
    pair.journal.note_finish("first")
    pair.journal.note_newest(Manifest("my run", lineage, 1, finished, {}))
    ending = pair.end()
    assert ending.export is None
    assert "does not hold this model" in ending.advice


@pytest.mark.parametrize("tells_first", [False, True])
def test_a_run_fails_with_the_rank_that_the_others_follow_out(pair, tells_first):
    if tells_first:
        assert pair.journal.note_failure(1, "ValueError: bad", 60)
    pair.leave(1)
    pair.leave(0, after_s=1)
    pair.end()
    assert pair.journal.note_failure(1, "ValueError: bad", 60) != tells_first
    assert not pair.journal.note_failure(1, "exit status 1", 60)  # from its launcher
    ending = pair.ending()
    assert (ending.kind, ending.why) == ("failed", "Rank 1 on h1 failed: ValueError: bad")
    assert ending.export is None


def test_neither_an_old_failure_nor_a_later_process_makes_a_stop_a_failure(pair):
    pair.leave(1)
    pair.journal.note_failure(1, "ValueError: bad", 60)
    pair.leave(0, after_s=60)
    pair.end()
    pair.now += 60
    assert pair.journal.note_failure(0, "ImportError: torch", 5)
    ending = pair.ending()
    assert (ending.kind, [rank.state for rank in ending.ranks]) == ("stopped", ["left", "failed"])


def test_a_run_that_went_with_its_controller_has_failed(pair):
    pair.leave(1)
    died_at, pair.now = pair.now, pair.now + 500
    pair.journal.end_run(is_orphaned=True)
    assert (pair.ending().kind, pair.ending().at) == ("failed", died_at)


def test_a_history_of_format_1_opens_and_carries_on(tmp_path):
    history = load_history(shutil.copytree(SAMPLE, tmp_path / "state"))
    (training,) = history.trainings.values()
    ending = ending_of(history.run, training, tmp_path)
    assert (ending.kind, [rank.state for rank in ending.ranks]) == ("stopped", ["left", "failed"])
    points, samples = training.series["loss"].points(), ending.ranks[0].samples
    run = Watched(history)
    run.window(report(training.epoch + 1, 7, {"loss": 0.5}, training.lineage, "c"))
    assert len(points) > 1
    assert run.curve()[:-1] == points
    assert training.ranks[0].samples(is_gone=False) == samples + 7 > 7
