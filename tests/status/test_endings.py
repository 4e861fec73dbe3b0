"""Real trainings that finish, stop and fail, and what of their status outlasts a restart."""

import re
import shlex
import socket
from pathlib import Path

import pytest
from playwright.sync_api import expect

from flodl_py._controller.history import HISTORY_FILE
from flodl_py._net.address import ANY_LOOPBACK_PORT, local_address
from flodl_py._status.port import listen_for_status
from tests.harness.forkserver import NO_TORCH
from tests.harness.processes import FLODL, Process, flodl, wait_until
from tests.status.browser import assert_readable
from tests.status.kit import HOSTILE, STATUS, overview_when, samples, shown, start_trainee, url_of

TRAINEE = Path(__file__).with_name("trainee.py")


def ended(url, kind):
    return overview_when(url, lambda o: o["ending"] and o["ending"]["kind"] == kind, f"it {kind}")


def test_a_training_fails_is_stopped_and_finishes_with_one_history(cluster, page, tmp_path):
    daemons = cluster([1, 1], flags=[*STATUS, "--state", tmp_path / "my state"])
    url, hold = url_of(daemons.controller), tmp_path / "hold"
    page.goto(url)

    def train(pause_s, epochs):
        sizes = {"SAMPLES": 256, "EPOCHS": epochs}
        return [start_trainee(daemons, rank, pause_s, hold, "sync", **sizes) for rank in (0, 1)]

    ranks = train(0.01, 1000)
    overview_when(url, lambda o: (o["epoch"] or 0) > 1, "it has trained")
    hold.with_suffix(".error").write_text(HOSTILE)
    line = f"RuntimeError: {HOSTILE.splitlines()[0]}"
    expect(page.locator("#ranks .tag")).to_have_text(["failed", "failed"])
    expect(page.locator("#verdict")).to_have_text("Failed")
    assert page.locator("#why").text_content().endswith(f"failed: {line}")
    assert page.locator("img").count() == 0
    assert_readable(page)
    assert re.match(r"Failed 'default' .*\nRank . on h. failed: RuntimeError: <img", shown(daemons))
    failed = ended(url, "failed")
    for rank in ranks:
        assert rank.wait() == 1
        rank.lines.clear()  # of a traceback that is no internal error

    hold.with_suffix(".error").unlink()
    train(0.01, 1000)
    overview_when(url, lambda o: o["epoch"] > failed["epoch"] + 1, "it has resumed")
    assert flodl("stop", "--controller", daemons.address, env=daemons.env).returncode == 0
    expect(page).to_have_title("flodl: stopped")
    stopped = ended(url, "stopped")

    daemons.controller.popen.terminate()
    assert daemons.controller.wait() == 0
    assert "flodl export" in daemons.controller.wait_for("run stopped")["export"]
    expect(page.locator("#totals")).to_contain_text("The controller has been gone since")
    expect(page.get_by_role("status")).to_be_hidden()
    daemons.start_controller()
    assert url_of(daemons.controller) == url

    ranks = train(0, epochs := int(stopped["epoch"]) + 2)
    expect(page.locator("#verdict")).to_have_text("Finished")
    expect(page.locator("#totals")).to_contain_text(f"and {256 * epochs:,} samples.")
    finished = ended(url, "finished")
    assert finished["series"]["loss"][0][0] < 0.1
    assert finished["elapsed_s"] > stopped["elapsed_s"] > failed["elapsed_s"] > 0
    assert any(line in event["text"] for event in finished["events"])
    assert samples(url)["flodl_ended", "finished"] == 1
    assert [rank.wait() for rank in ranks] == [0, 0]

    command, text = page.locator("#export").text_content(), shown(daemons)
    assert text.startswith("Finished 'default' at ")
    assert f"\n {command}\n" in text
    assert all(f" {rank['samples']:,} " in text for rank in finished["ending"]["ranks"])
    logged = daemons.controller.wait_for("run finished")
    assert (logged["export"], logged["samples"]) == (command, f"{256 * epochs:,}")
    assert flodl(*shlex.split(command)[1:], cwd=str(tmp_path)).returncode == 0
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.slow
def test_the_page_hears_of_the_end_from_a_controller_that_exits_with_the_run(page, tmp_path):
    (hold := tmp_path / "hold").touch()
    command = [*FLODL, "run", "-n", 2, TRAINEE, 0, "name", hold, "cadence"]
    with Process(command, {"SAMPLES": "256", "EPOCHS": "2"}, NO_TORCH, str(tmp_path)) as launcher:
        page.goto(url_of(launcher))
        expect(page).to_have_title("flodl: running")
        page.evaluate("window.setTimeout = () => {}")  # as good as a hidden tab's
        hold.unlink()
        assert launcher.wait() == 0
    expect(page).to_have_title("flodl: finished")
    expect(page.locator("#totals")).to_contain_text("512 samples")
    expect(page.locator("#advice")).to_contain_text("--state")
    assert "export" not in launcher.wait_for("run finished", samples="512")


@pytest.mark.slow
@pytest.mark.parametrize("stores", [True, False])
def test_counts_carry_on_past_a_killed_controller_and_a_killed_rank(
    cluster, page, tmp_path, stores
):
    daemons = cluster([1, 1], flags=[*STATUS, *(["--state", tmp_path] if stores else [])])
    url, hold = url_of(daemons.controller), tmp_path / "hold"
    ranks = [start_trainee(daemons, rank, 0.01, hold, "sync") for rank in (0, 1)]
    page.goto(url)
    before = overview_when(url, lambda o: (o["epoch"] or 0) > 0.5, "it has trained")
    if stores:
        wait_until(lambda: b'"loss"' in (tmp_path / HISTORY_FILE).read_bytes(), "it is stored")
    daemons.controller.kill()
    expect(page).to_have_title("flodl: no contact")
    daemons.start_controller()
    expect(page).to_have_title("flodl: running")

    def is_on(overview):
        return [rank["samples_per_s"] is not None for rank in overview["ranks"]] == [True, True]

    after = overview_when(url, is_on, "both train again")
    assert after["ranks"][1]["samples"] >= before["ranks"][1]["samples"] > 0
    assert after["elapsed_s"] > before["elapsed_s"] / 2
    assert (after["series"]["loss"][0][0] < 0.1) == stores

    ranks[1].kill()
    lost = overview_when(url, lambda o: o["ranks"][1]["state"] == "lost", "it is lost")
    start_trainee(daemons, 1, 0.01, hold, "sync")
    back = overview_when(url, is_on, "it is back")
    assert back["ranks"][1]["samples"] >= lost["ranks"][1]["samples"] - 8  # its last window
    assert any("waits to join" in event["text"] for event in back["events"])
    assert "admit()" not in str(back)


def test_a_launcher_tells_of_a_rank_that_fails_before_it_joins(cluster, tmp_path):
    daemons = cluster([1], flags=STATUS)
    (script := tmp_path / "train.py").write_text("import a_missing_module")
    done = flodl("run", "-n", 1, "--controller", daemons.address, script, env=daemons.env)
    assert done.returncode == 1
    assert "Rank 0 failed: exit status 1, after: ModuleNotFoundError: No module" in shown(daemons)


@pytest.mark.parametrize("content", [b'{"format":"flodl-status-history","version":2}', b'{"for'])
def test_a_history_that_cannot_be_read_is_left_alone_and_stops_nothing(cluster, tmp_path, content):
    (tmp_path / HISTORY_FILE).write_bytes(content)
    daemons = cluster([1], flags=["--state", tmp_path])
    assert HISTORY_FILE in daemons.controller.wait_for("cannot read the history")["why"]
    assert daemons.connect(0).barrier() is None
    daemons.controller.popen.terminate()
    assert daemons.controller.wait() == 0
    assert (tmp_path / HISTORY_FILE).read_bytes() == content


def test_a_port_that_is_taken_gives_way_to_one_that_is_the_same_each_time(tmp_path):
    def port():
        with listen_for_status(ANY_LOOPBACK_PORT, tmp_path) as sock:
            return local_address(sock).port

    with socket.create_server(("127.0.0.1", usual := port())):
        assert port() == port() != usual
    assert port() == usual


def test_under_sync_a_slow_rank_is_the_one_that_costs_time(cluster, tmp_path):
    daemons = cluster([1, 1], flags=STATUS)
    for rank, pause_s in enumerate((0.005, 0.1)):
        start_trainee(daemons, rank, pause_s, tmp_path / "hold", "sync")

    def blames_it_alone(overview):
        return [(rank["holds_up"] or 0) > 0.5 for rank in overview["ranks"]] == [False, True]

    overview_when(url_of(daemons.controller), blames_it_alone, "the slow rank holds the other up")
    assert "1 h1 costs time" in shown(daemons)
