"""The page in headless Chromium, while a training loses a rank and then its controller."""

import math
import re

from playwright.sync_api import expect

from flodl_py._protocol.overview import Progress
from tests.status.browser import assert_readable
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


def test_the_page_follows_a_training_through_failures(cluster, page, tmp_path):
    daemons = cluster([1, 1], flags=STATUS, scale=3)  # a longer wait for a late rank
    url, hold = url_of(daemons.controller), tmp_path / "hold"
    requests = []
    page.on("request", lambda request: requests.append(request.url))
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
    expect(page.locator("#time")).to_have_text(re.compile(r"\d+ s gone . about \d+ [hd] .* left"))
    assert re.search(r"\d+ s gone, about \d+ [hd] .* left", shown(daemons))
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

    daemons.relays[1].kill()
    expect(page.locator("#hosts .tag")).to_have_text(["connected", "lost"])
    assert samples(url)["flodl_host_up", "h1"] == 0
    assert_readable(page)

    daemons.controller.kill()
    expect(page.get_by_role("status")).to_contain_text(re.compile(r"contact was at .*\d\d:\d\d"))
    expect(page).to_have_title("flodl: no contact")
    expect(page.locator(".tag")).to_have_text(["no contact", "unknown", "lost", "unknown", "lost"])
    assert "left" not in page.locator("header").inner_text()
    assert_readable(page)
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


def test_the_page_names_slow_and_wrong_ranks_and_nan_and_its_ticks_differ(cluster, page):
    daemons = cluster([1, 1, 1], flags=STATUS)
    url, groups = url_of(daemons.controller), daemons.connect_all()
    page.goto(url)
    for window in range(6):
        metrics = {
            "rate": 3e-4 - window * 1e-8,
            "constant": 3e-4,
            "tokens": 1e9 + window * 1e3,
            "accuracy": 0.99999 + window * 1e-6,
            "loss": 1.0 if window < 4 else math.nan,
            "__proto__": math.inf,
        }
        each = [
            Progress("l", "fast", steps=2_000_000, work_s=1.0),
            Progress("l", "wrong", steps=2_000_000, work_s=1.1, rejected=2, why_rejected=HOSTILE),
            Progress("l", "slow", steps=2_000_000, work_s=10.0),
        ]
        shared = {"epoch": window / 10, "epochs": 1, "metrics": metrics}
        tell(url, groups, [told(progress=progress, **shared) for progress in each])

    expect(page.locator("#summary")).to_contain_text("step 1,000,000 of 2,000,000")
    expect(page.locator("#ranks .tag")).to_have_text(["working", "working", "costs time"])
    warnings = [
        "__proto__ has been NaN or infinite since step 0.",
        "loss has been NaN or infinite since step 800,000.",
        f"Rank 1 has had 2 windows rejected, the last because {HOSTILE}.",
        "Rank 2 on h2 costs time: faster ranks wait for it 90% of the time.",
    ]
    assert sorted(page.locator("#warnings li").all_text_contents()) == sorted(warnings)
    assert page.locator("img").count() == 0
    expect(page.locator("rect.gap")).to_have_count(2)
    for name in ("rate", "constant", "tokens", "accuracy"):
        for axis in ("up", "across"):
            labels = page.get_by_role("img", name=name).locator(f".{axis}").all_text_contents()
            assert len({float(label) for label in labels}) == len(labels) > 1, labels
    assert_readable(page)

    text, found = shown(daemons), samples(url)
    assert all(f"Warning: {warning[:40]}" in text for warning in warnings)
    assert "2 h2 costs time" in text
    assert found["flodl_rank_rejected_windows_total", "h1", "1"] == 2
    assert [round(found["flodl_rank_holds_up", f"h{r}", str(r)], 3) for r in (1, 2)] == [0, 0.9]
    assert len(daemons.controller.events("window rejected", rank=1)) == 1
