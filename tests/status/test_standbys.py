"""Pages that are open while a standby takes over, or while too few hosts are in touch."""

import signal

import pytest
from playwright.sync_api import expect

from tests.failures.test_standbys import STANDS_BY, with_standbys
from tests.status.browser import assert_readable
from tests.status.kit import STATUS, get, overview_when, samples, shown, start_trainee, url_of


@pytest.mark.slow
def test_a_standbys_page_and_the_restarted_controllers_carry_on_through_a_take_over(
    cluster, page, tmp_path
):
    daemons = with_standbys(cluster, tmp_path, [1, 1], [1], flags=STATUS, scale=0.5)
    first, standby = url_of(daemons.controller), url_of(daemons.relays[1])
    other = page.context.browser.new_page()
    page.goto(first)
    other.goto(standby)
    for rank in (0, 1):
        start_trainee(daemons, rank, 0.01, tmp_path / "hold", "sync")
    # Long enough for a copy of the history, which the standby takes every 5 s at this scale.
    before = overview_when(standby, lambda o: o["epoch"] and o["elapsed_s"] > 8, "it has trained")
    for tab in (page, other):
        expect(tab).to_have_title("flodl: running")
        expect(tab.locator("#hosts td:first-child")).to_have_text(["h0", "h1 (stands by)"])
        expect(tab.locator("#events")).to_contain_text("Host h1 stands by, to replace")
    assert "h1 connected, stands by" in shown(daemons)

    daemons.controller.kill()
    expect(page).to_have_title("flodl: no contact")
    expect(page.get_by_role("status")).to_contain_text("run flodl status on h1")
    expect(other.locator("#events")).to_contain_text("Host h1 took over as the controller.")
    after = overview_when(standby, lambda o: o["epoch"] > before["epoch"] + 0.2, "it trains on")
    assert after["series"]["loss"][0] == before["series"]["loss"][0]
    assert after["elapsed_s"] > before["elapsed_s"]
    assert after["ranks"][0]["samples"] > before["ranks"][0]["samples"]
    assert any(event["event"] == "run formed" for event in after["events"])
    expect(other).to_have_title("flodl: running")

    daemons.start_controller()
    daemons.controller.wait_for(STANDS_BY)
    expect(page.locator("#events")).to_contain_text("Host h1 took over as the controller.")
    expect(page).to_have_title("flodl: running")
    assert get(first + "healthz") == "ok\n"
    assert samples(first)["flodl_running",] == 1


@pytest.mark.slow
def test_a_controller_without_a_majority_does_not_say_that_it_runs(cluster, page, tmp_path):
    daemons = with_standbys(cluster, tmp_path, [1, 1, 1], [1, 2], flags=STATUS, scale=0.5)
    url, _ = url_of(daemons.controller), daemons.connect_all()
    page.goto(url)
    expect(page).to_have_title("flodl: running")
    for relay in daemons.relays[1:]:
        relay.signal(signal.SIGSTOP)
    expect(page).to_have_title("flodl: stalled")
    expect(page.locator("#warnings")).to_contain_text("commits nothing until they are back")
    expect(page.locator("#hosts .tag")).to_have_text(["connected", "lost", "lost"])
    assert "running" not in page.locator("header").inner_text()
    assert samples(url)["flodl_running",] == 0
    assert shown(daemons).startswith("Stalled after round 0.\nWarning: This controller has lost")
    assert_readable(page)

    for relay in daemons.relays[1:]:
        relay.kill()
    daemons.start_relay(1)
    expect(page.locator("#events")).to_contain_text("Enough hosts are in touch again")
    expect(page.locator("#warnings")).to_be_hidden()
    assert page.title() != "flodl: stalled"
