import shutil
import signal

import numpy as np
import pytest

from flodl_py import DeadlineError, EvictedError
from tests.harness.cluster import each, errors_of, in_background


def count_up(group, size=1):
    values = np.ones(size, np.int64)
    done = group.all_reduce([values])
    return done.number, done.ranks, set(values)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_the_round_in_flight_completes_once_and_numbering_goes_on(cluster, tmp_path, number):
    started = cluster([2, 1], flags=["--state", tmp_path], proxied=True, scale=0.6)
    groups, link = started.connect_all(), started.proxies[1].down
    each(groups, count_up)
    link.hold_after(3_000_000)
    calls = [in_background(count_up, group, 2_000_000) for group in groups]
    assert link.tripped.wait(60)
    started.controller.signal(number)
    started.controller.wait()
    link.release()
    if number == signal.SIGKILL:  # an outage of twice the silence deadline
        started.relays[0].wait_for("waiting for the controller")
    started.start_controller()
    assert [call.result(60) for call in calls] == [(2, (0, 1, 2), {3})] * 3
    assert each(groups, count_up) == [(3, (0, 1, 2), {3})] * 3


def test_a_commit_that_one_host_missed_is_repeated_and_not_run_again(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("FLODL_LOG_LEVEL", "debug")
    started = cluster([1, 1], flags=["--state", tmp_path], proxied=True, scale=4)
    groups, (slow, link) = started.connect_all(), started.proxies
    values = [np.full(100_000, 1.0 + rank) for rank in range(2)]
    slow.down.hold_after(values[0].nbytes * 9 // 10)  # in the last chunk, to put the commit off
    calls = [in_background(group.all_reduce, [values[group.rank]]) for group in groups]
    started.relays[1].wait_for("result held")
    link.down.hold()
    assert slow.down.tripped.wait(60)
    slow.down.release()
    assert calls[0].result(60).ranks == (0, 1)
    assert not calls[1].done()
    started.controller.kill()
    link.cut()
    link.down.release()
    started.start_controller()
    assert calls[1].result(60) == calls[0].result()
    assert set(values[0]) == set(values[1]) == {3}


def test_a_host_that_dies_during_the_outage_is_dropped_after_it(cluster, tmp_path):
    started = cluster([1, 1], flags=["--state", tmp_path], scale=0.4)
    survivor, _ = started.connect_all()
    started.controller.kill()
    started.relays[1].kill()
    started.start_controller()
    assert count_up(survivor) == (1, (0,), {1})


@pytest.mark.slow
def test_a_frozen_controller_evicts_nobody_for_its_own_silence(cluster):
    started = cluster([1, 1], scale=0.4, flags=["--max-wait", 7])
    groups = started.connect_all()
    calls = [in_background(count_up, groups[0])]
    started.controller.wait_for("waiting for late ranks")
    started.controller.signal(signal.SIGSTOP)
    calls.append(in_background(count_up, groups[1]))
    started.relays[0].wait_for("waiting for the controller")
    started.controller.signal(signal.SIGCONT)
    assert [call.result(60) for call in calls] == [(1, (0, 1), {2})] * 2


def test_a_controller_whose_own_link_is_down_blames_nobody(cluster):
    started = cluster([1, 1], proxied=True, scale=0.4, flags=["--max-wait", 3])
    groups = started.connect_all()
    ways = [way for proxy in started.proxies for way in (proxy.up, proxy.down)]
    for way in ways:
        way.hold()
    calls = [in_background(count_up, group) for group in groups]
    started.relays[0].wait_for("waiting for the controller")  # twice the silence deadline
    for way in ways:
        way.release()
    assert [call.result(60) for call in calls] == [(1, (0, 1), {2})] * 2


def test_a_run_goes_on_when_its_state_folder_is_deleted(cluster, tmp_path):
    survivor, leaver = cluster([2], flags=["--state", tmp_path / "state"]).connect_all()
    shutil.rmtree(tmp_path / "state")
    leaver.close()
    assert count_up(survivor) == (1, (0,), {1})


def test_without_state_the_ranks_are_told_and_can_form_a_new_run(cluster):
    started = cluster([1, 1])
    groups = started.connect_all()
    started.controller.kill()
    started.start_controller()
    for error in errors_of(groups, count_up):
        assert isinstance(error, EvictedError)
        assert "--state" in str(error)
    assert each(started.connect_all(), count_up) == [(1, (0, 1), {2})] * 2


@pytest.mark.slow
def test_ranks_give_up_on_a_controller_that_never_returns_and_the_relay_stays(cluster):
    started = cluster([1], scale=0.1)
    group = started.connect(0)
    started.controller.kill()
    started.relays[0].wait_for("controller link lost")  # and with it the lease
    with pytest.raises(DeadlineError, match="no controller for 12 s"):
        count_up(group)
    assert started.relays[0].popen.poll() is None


def test_a_run_goes_on_when_its_state_cannot_be_written(cluster, tmp_path):
    started = cluster([2], flags=["--state", tmp_path])
    survivor, leaver = started.connect_all()
    (tmp_path / "controller.draft").symlink_to("/dev/full")
    leaver.close()
    assert count_up(survivor) == (1, (0,), {1})
    assert not (tmp_path / "controller.json").exists()  # it would name a rank that has gone
    (tmp_path / "controller.draft").unlink()
    started.controller.wait_for("the state is stored again")
    started.controller.kill()
    started.start_controller()
    assert count_up(survivor) == (2, (0,), {1})
