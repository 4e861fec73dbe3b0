from flodl_py._localsgd.counter import StepCounter
from flodl_py._localsgd.interval import Window
from flodl_py._localsgd.profile import RankProfile
from flodl_py._localsgd.timer import WindowTimer


def test_a_window_ends_by_the_devices_clock_however_far_ahead_the_script_is():
    profile = RankProfile(4, pace=0.25)
    counter, window = StepCounter(profile, divides=False), Window(10.0, {0: 40}, {0: 4.0}, 0)
    timer, launched = WindowTimer(window, 0, profile, 3.0, now=0.0), []
    while not timer.is_due(counter, now=1.0) and len(launched) < 100:
        counter.begin_batch(4, 0.0)
        counter.step(is_cut_short=False)
        launched.append(counter.defer_timing())
        counter.end_batch(0.0)
        if len(launched) == 1:
            counter.add_deferred_timing(launched[0], 1.0)
    assert len(launched) == 11
