"""The page in headless Chromium, while a training loses a rank and then its controller."""

import math
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.status.kit import (
    HOSTILE,
    STATUS,
    overview_when,
    samples,
    speed,
    start_trainee,
    tell,
    told,
    url_of,
)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page():
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser.new_page()
        browser.close()


def test_the_page_follows_a_training_through_failures(cluster, page, tmp_path):
    daemons = cluster([1, 1], flags=STATUS, scale=3)  # a longer wait for a late rank
    url, hold = url_of(daemons.controller), tmp_path / "hold"
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    expect(page.locator("#state")).to_have_text("idle")
    expect(page.locator("#speed")).to_be_hidden()

    start_trainee(daemons, 0, 0.005, tmp_path / "never")
    slow = start_trainee(daemons, 1, 0.05, hold)
    overview_when(url, lambda o: len(o["series"].get("loss", ())) > 4, "it has trained")
    expect(page.locator("#summary")).to_contain_text("2 ranks on 2 hosts")
    expect(page.get_by_role("img", name="loss by epoch").locator("polyline")).to_have_attribute(
        "points", re.compile(r"^([\d.]+,[\d.]+ ){4,}[\d.]+,[\d.]+$")
    )
    expect(page.locator("#rounds rect.transfer").first).to_be_visible()
    expect(page.locator("#hosts tbody td:first-child")).to_have_text(["h0", "h1"])
    paces = page.locator("#ranks tbody td:nth-child(4)").all_text_contents()
    assert float(paces[0].replace(",", "")) > float(paces[1]) > 0
    expect(page.locator("#strategy")).to_contain_text("whole batches on 2 ranks")
    found = samples(url)
    assert found["flodl_rank_share", "h0", "0"] > found["flodl_rank_share", "h1", "1"] > 0
    assert found["flodl_logged", HOSTILE] > 0
    assert math.isnan(found["flodl_logged", "odd"])

    assert HOSTILE in page.locator("#plots h2").all_text_contents()
    assert f"phase {HOSTILE}, odd nan" in page.locator("#ranks").text_content()
    assert page.locator("img").count() == 0

    hold.touch()
    expect(page.get_by_role("status")).to_contain_text("Waiting for rank 1 for")
    slow.kill()
    expect(page.locator("#ranks .tag").last).to_have_text("lost")
    expect(page.locator("#events")).to_contain_text("Rank 1 on h1 was lost")
    expect(page.locator("#summary")).to_contain_text("1 rank on 1 host")
    expect(page.get_by_role("status")).to_be_hidden()

    daemons.controller.kill()
    expect(page.get_by_role("status")).to_contain_text("does not answer")
    assert errors == []
    assert all(request.startswith(url) for request in requests)


def test_the_page_keeps_estimates_apart_and_says_what_each_host_adds(cluster, page):
    daemons = cluster([1, 1, 1], flags=STATUS)
    url, groups = url_of(daemons.controller), daemons.connect_all()
    others = [told(-0.25), told(-0.001, rests=True)]
    against = "1.50\u00d7 the fastest rank alone (200 samples/s)"
    rate, useful = "300 samples/s on all ranks", "1.25\u00d7 as fast to the same loss"

    tell(url, groups, [told(0.5, speed()), *others])
    page.goto(url)
    expect(page.locator("#measured p")).to_have_text([rate, against])
    expect(page.locator("#estimated p")).to_have_text([useful])
    gains = ["adds 0.50\u00d7", "costs 0.25\u00d7", "would add 0.00\u00d7"]
    expect(page.locator("#hosts td:nth-child(4)")).to_have_text(gains)
    expect(page.locator("#ranks td:nth-child(7)")).to_have_text(gains)
    expect(page.locator("#ranks .tag").last).to_have_text("resting")

    tell(url, groups, [told(0.5, speed(HOSTILE, is_alone_measured=False)), *others])
    expect(page.locator("#measured p")).to_have_text([rate])
    expect(page.locator("#estimated p")).to_have_text([against, useful])
    assert page.locator("#strategy").text_content() == HOSTILE
    assert page.locator("img").count() == 0
