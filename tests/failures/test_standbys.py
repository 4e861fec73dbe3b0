import json
import signal

import pytest
from safetensors.torch import load_file

from tests.failures.test_controller_restart import count_up
from tests.failures.three_hosts import ThreeHosts, said
from tests.harness.cluster import each, in_background
from tests.harness.namespaces import namespaces_work
from tests.harness.processes import FLODL, Process, flodl
from tests.soak.trainee import EPOCHS, SIZE
from tests.training.kit import counted_once

TAKES_OVER = "taking over as the controller"
STANDS_BY = "another controller has taken over, so this one stands by"


def with_standbys(cluster, tmp_path, ranks_on, standbys, flags=(), **options):
    states = {host: tmp_path / f"h{host}" for host in standbys}
    flags = ["--state", tmp_path / "first", *flags]
    started = cluster(ranks_on, flags=flags, states=states, **options)
    started.controller.wait_for("relay stands by", count=len(standbys))
    return started


def hosts_in_status(started, address):
    result = flodl("status", "--json", "--controller", address, env=started.env)
    assert result.returncode == 0, result.stderr
    return {host["name"] for host in json.loads(result.stdout)["hosts"]}


def test_a_standby_takes_over_and_everybody_finds_it(cluster, tmp_path):
    reach = ["dial-only", "direct", "dial-only"]
    started = with_standbys(cluster, tmp_path, [1, 1, 1], [1], reach=reach)
    groups = started.connect_all()
    each(groups, count_up)
    calls = [in_background(count_up, group, 2_000_000) for group in groups[:2]]
    started.controller.kill()
    calls.append(in_background(count_up, groups[2], 2_000_000))
    assert [call.result(60) for call in calls] == [(2, (0, 1, 2), {3})] * 3
    assert hosts_in_status(started, started.address) == {"h0", "h1", "h2"}

    script = tmp_path / "newcomer.py"
    script.write_text("import flodl_py\nflodl_py.connect().close()")
    launcher = Process([*FLODL, "run", "--controller", started.address, script], started.env)
    started.own(launcher)
    started.relays[1].wait_for("rank waits for admit()", rank=3)
    assert each(groups, lambda group: group.admit().ranks) == [(0, 1, 2, 3)] * 3
    assert launcher.wait() == 0


def test_the_first_controller_comes_back_as_a_standby_and_can_take_over_again(cluster, tmp_path):
    started = with_standbys(cluster, tmp_path, [1, 1, 1], [1], scale=0.4)
    groups = started.connect_all()
    started.controller.kill()
    each(groups, count_up)
    started.start_controller()
    started.controller.wait_for(STANDS_BY)
    started.controller.wait_for("controller connected")
    stranger = started.env | {"XDG_STATE_HOME": str(tmp_path / "elsewhere")}
    assert flodl("status", "--controller", started.address, env=stranger).returncode == 0
    assert each(groups, count_up) == [(2, (0, 1, 2), {3})] * 3
    started.relays[1].kill()
    assert each(groups[::2], count_up) == [(3, (0, 2), {2})] * 2
    assert started.controller.events(TAKES_OVER)


def test_a_controller_that_has_lost_its_folder_joins_the_one_that_took_over(cluster, tmp_path):
    started = with_standbys(cluster, tmp_path, [1, 1], [1], scale=0.4)
    groups = started.connect_all()
    started.controller.kill()
    each(groups, count_up)
    (tmp_path / "first" / "controller.json").unlink()
    started.start_controller()
    started.controller.wait_for(STANDS_BY)
    started.controller.wait_for("controller connected")
    assert each(groups, count_up) == [(2, (0, 1), {2})] * 2


def test_a_standby_that_is_stopped_hands_over_to_the_next(cluster, tmp_path):
    started = with_standbys(cluster, tmp_path, [1, 1], [0, 1], scale=0.4)
    groups = started.connect_all()
    started.controller.kill()
    each(groups, count_up)
    leader = next(host for host in range(2) if started.relays[host].events(TAKES_OVER))
    started.relays[leader].signal(signal.SIGTERM)
    assert started.relays[leader].wait() == 0
    assert count_up(groups[1 - leader]) == (2, (1 - leader,), {1})
    assert not (tmp_path / f"h{leader}" / "standby.json").exists()


@pytest.mark.slow
def test_without_a_majority_nothing_is_committed_until_a_standby_is_back(cluster, tmp_path):
    started = with_standbys(cluster, tmp_path, [1, 1, 1], [1, 2], scale=0.4)
    group, *_ = started.connect_all()
    for relay in started.relays[1:]:
        relay.signal(signal.SIGSTOP)
    call = in_background(count_up, group)
    assert sorted(started.controller.wait_for("waiting for a majority")["standbys"]) == ["h1", "h2"]
    assert not call.done()
    for relay in started.relays[1:]:
        relay.kill()
    started.start_relay(1)
    assert call.result(60) == (1, (0,), {1})


@pytest.mark.slow
def test_a_whole_new_run_replaces_one_whose_standbys_are_gone_for_good(cluster, tmp_path):
    started = with_standbys(cluster, tmp_path, [1, 1], [0, 1], scale=0.2)
    started.connect_all()
    for process in (*started.relays, started.controller):
        process.kill()
    started.states = {}
    started.start_controller()
    each(range(2), lambda host: started.start_relay(host, waits=False))
    assert each(started.connect_all(), count_up) == [(1, (0, 1), {2})] * 2
    assert started.controller.events("giving up the run that has no majority, for a new one")


@pytest.mark.slow
@pytest.mark.skipif(not namespaces_work(), reason="needs network namespaces")
def test_a_training_outlives_the_controllers_host_and_any_survivor_exports_it(tmp_path):
    with ThreeHosts(tmp_path) as hosts:
        cut_off, *survivors = hosts.launchers
        hosts.seconds_to_train_on(lambda: hosts.network.plug(0, False))
        hosts.controller.wait_for("waiting for a majority")
        windows = len(said(cut_off, "window"))
        assert hosts.start(2, "status", "--controller", hosts.address).wait() == 0
        hosts.gate.touch()
        assert [launcher.wait(120) for launcher in survivors] == [0, 0]
        assert len(said(cut_off, "window")) == windows
    for host in (1, 2):
        file = tmp_path / f"model{host}.safetensors"
        result = flodl("export", hosts.state(host), file)
        assert result.returncode == 0, result.stderr
        once, more_often = counted_once(load_file(file)["sums"])
        assert (len(once), list(more_often)) == (SIZE * EPOCHS, [])
