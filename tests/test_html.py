"""The page in a real browser. These need Chromium on the PATH."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import random, save_npz, save_safetensors
from playwright.sync_api import sync_playwright

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=flags, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def opened(browser, cli):
    """Opens the report of a comparison; afterwards, checks that it ran cleanly and offline."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))

    def open_report(*args):
        cli("compare", *args, "--report", "html=report.html")
        page.goto(Path("report.html").resolve().as_uri())
        return page

    yield open_report
    page.close()
    assert problems == []


def keys(page):
    return page.locator("#entries tbody code").all_inner_texts()


def test_causes_pictures_logits_and_both_themes(opened):
    weight = random(64, 64)
    a = save_npz({"w": weight, "logits": random(3, 20)}, "a.npz")
    page = opened(a, save_npz({"w": weight.T, "logits": random(3, 20, seed=1)}, "b.npz"))
    assert page.inner_text("h1") == "FAIL: 2 different"
    assert page.locator("h2").all_inner_texts() == [
        "Causes",
        "Entries",
        "The worst tensors",
        "Logits",
    ]
    assert "transposed" in page.inner_text("h3")
    assert page.locator("svg path.expected").count() == page.locator("svg path.errors").count() == 2
    assert sorted(page.eval_on_selector_all("img.heat", "all => all.map(i => i.naturalWidth)")) == [
        20,
        64,
    ]
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
    assert len(colours) == 2


def test_a_trace_is_drawn_against_depth(opened):
    a = save_npz({f"h{n}": random(4, 32) for n in range(9)}, "a.npz")
    page = opened(
        a,
        save_npz({f"h{n}": random(4, 32, dtype="f2") * (1 + (n > 5)) for n in range(9)}, "b.npz"),
        "--trace",
    )
    assert (page.locator("circle.good").count(), page.locator("circle.bad").count()) == (6, 3)
    assert page.inner_text("h3") == "h6"


def test_ten_thousand_entries_sort_and_filter(opened):
    base = random(4)
    names = [f"model.layers.{n}.self_attn.weight" for n in range(10_000)]
    a = save_safetensors(dict.fromkeys(names, base), "a.safetensors")
    b = save_safetensors(
        {k: base + (n * 7919 % 10_000) * base[::-1] for n, k in enumerate(names)}, "b.safetensors"
    )
    page = opened(a, b)
    assert Path("report.html").stat().st_size < 5_000_000
    assert page.inner_text("#count").endswith("of 10000")
    assert "Not shown" in page.inner_text("main")
    page.click("text=Max abs")
    assert keys(page)[0] == names[next(n for n in range(10_000) if n * 7919 % 10_000 == 9999)]
    first_page = keys(page)
    page.click("#next")
    assert not set(keys(page)) & set(first_page)
    page.fill("#filter", "LAYERS.1234.")
    assert keys(page) == [names[1234]]
    page.fill("#filter", "")
    page.select_option("#status", "equal")
    assert keys(page) == [names[0]]


def test_keys_and_values_stay_text(opened):
    hostile = ["</script><script>alert(1)</script>", "<img src=x onerror=alert(2)>", "<!--<script>"]
    for name, shift in (("a.pt", 1), ("b.pt", 2)):
        torch.save(
            {key: torch.arange(8.0) * shift for key in hostile} | {"value": hostile[shift]}, name
        )
    for extra in ([], ["--trace"]):
        page = opened("a.pt", "b.pt", *extra)
        assert keys(page) == [*hostile, "value"]
        assert page.locator("script").count() == 2
        assert page.locator("img:not(.heat)").count() == 0
