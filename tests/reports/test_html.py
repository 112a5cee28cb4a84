"""The page in a real browser. These need Chromium on the PATH."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import random, save_npz, save_safetensors
from history.runs import walk, with_nan, write
from playwright.sync_api import sync_playwright

import tensordiff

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

    def open_report(*args, command="compare"):
        cli(command, *args, "--report", "html=report.html")
        page.goto(Path("report.html").resolve().as_uri())
        return page

    yield open_report
    page.close()
    assert problems == []


def keys(page):
    return page.locator("#entries tbody code").all_inner_texts()


def click_at(page, point, left=0.0):
    """`left` is a share of the chart's width."""
    plot, point = page.locator(".plot").first, page.locator(point)
    x, y = (float(point.get_attribute(name)) / 100 for name in ("data-x", "data-y"))
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.click(box["x"] + (x - left) * box["width"], box["y"] + y * box["height"])


def cells(page, key):
    """The visible cells of a row, by their columns' titles."""
    titles = page.locator("#entries th:visible").all_inner_texts()
    row = page.locator(f"#entries tr:has(code:text-is('{key}')) td:visible")
    return dict(zip(titles, row.all_inner_texts(), strict=True))


def focused(page):
    return page.evaluate("document.activeElement.closest('#entries a')?.textContent")


def test_causes_pictures_logits_and_both_themes(opened):
    weight = random(64, 64)
    a = save_npz({"w": weight, "logits": random(3, 20)}, "a.npz")
    page = opened(a, save_npz({"w": weight.T, "logits": random(3, 20, seed=1)}, "b.npz"))
    assert page.inner_text("h1") == "FAIL: 2 different"
    assert page.locator("h2").all_inner_texts() == [
        "What is wrong",
        "Entries",
        "The worst tensors",
        "Logits",
    ]
    assert "transposed" in page.inner_text("#problems")
    assert not page.locator("#problems pre").is_visible()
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
    assert (page.locator(".point.good").count(), page.locator(".point.bad").count()) == (6, 3)
    assert page.inner_text("#problems a") == "h6"
    chart, readout = page.locator(".chart[tabindex]").first, page.locator(".readout a").first
    click_at(page, ".point.good >> nth=4")
    assert readout.inner_text() == "h4"
    # Nearer across to the green h5, but at the height of the red h6.
    click_at(page, ".point.bad >> nth=0", left=0.7 / 9)
    assert readout.inner_text() == "h6"
    click_at(page, ".point.good >> nth=4")
    chart.press("ArrowRight")
    chart.press("Enter")
    assert page.inner_text(".current a") == "h5"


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
    assert f"Not shown: {9999 - page.locator('.picture').count():,} more" in page.inner_text("main")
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
        assert sorted(keys(page)) == sorted([*hostile, "value"])
        page.click("#problems a >> nth=-1")
        assert page.locator(".current").count() == 1
        assert page.locator("script").count() == 2
        assert page.locator("img:not(.heat)").count() == 0


def broken_model():
    expected = {f"layers.{n}.{name}": random(32, 32, seed=n) for n in range(30) for name in "qkv"}
    actual = {key: value * (1 + 1e-6) for key, value in expected.items()}
    actual["layers.3.q"] = expected["layers.3.q"].T.copy()
    actual["layers.7.k"] = random(32, 32, seed=99)
    actual["layers.20.v"] = expected["layers.20.v"] * float("nan")
    actual["extra #1"] = actual.pop("layers.29.v")[0]
    return save_safetensors(expected, "a.safetensors"), save_safetensors(actual, "b.safetensors")


def test_every_kind_of_problem_leads_to_its_tensor(opened):
    page = opened(*broken_model())
    links = page.locator("#problems a").all_inner_texts()
    assert links == ["layers.20.v", "layers.7.k", "layers.3.q", "layers.29.v", "extra #1"]
    assert (
        page.locator("#problems").bounding_box()["y"]
        + page.locator("#problems").bounding_box()["height"]
        < 720
    )
    assert keys(page)[0] == "layers.20.v"
    assert page.inner_text("#entries tbody tr >> nth=0").split()[-1] == "NaN"
    for key in links:
        page.click(f"#problems a:has-text('{key}')")
        assert page.inner_text(".current a") == key
        assert page.locator(".opened img.heat").count() == (key not in links[3:])


def test_links_filters_reload_and_back(opened):
    page = opened(*broken_model())
    page.fill("#filter", "layers.*.q transposed ")
    assert keys(page) == ["layers.3.q"]
    page.fill("#filter", "*.k")
    page.check("#failing")
    page.reload()
    assert keys(page) == ["layers.7.k"]
    page.click(".map a[href='#layers.25.q']")
    assert page.inner_text(".current a") == "layers.25.q"
    page.go_back()
    assert (keys(page), page.input_value("#filter")) == (["layers.7.k"], "*.k")
    page.goto("about:blank")
    page.goto(Path("report.html").resolve().as_uri() + "#extra%20%231")
    assert page.inner_text(".current a") == "extra #1"


def test_a_phone_shows_the_errors_and_readable_labels(opened):
    page = opened(*broken_model())
    for width in (850, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    box = page.locator("#entries tbody td.number").nth(4).bounding_box()
    assert box["x"] + box["width"] <= 390
    assert page.locator(".plot span").first.bounding_box()["height"] >= 11


def test_the_view_survives_closing_back_and_sharing(opened):
    page = opened(*broken_model())
    page.click("th[data-name=key]")
    page.click("#next")
    second = keys(page)
    assert second[0] == "layers.6.q"
    for leave in (lambda: page.keyboard.press("Enter"), page.go_back):
        page.click(".key a >> nth=3")
        assert (page.locator(".opened").count(), focused(page)) == (1, second[3])
        leave()
        page.wait_for_selector(".opened", state="detached")
        assert (keys(page), focused(page)) == (second, second[3])
    page.fill("#filter", "layers.*")
    page.click("th[data-name=key]")
    page.click("#next")
    address, view = page.url, keys(page)
    page.goto("about:blank")
    page.goto(address)
    assert keys(page) == view
    assert page.inner_text("th[aria-sort=descending]") == "Key"
    assert abs(page.locator("#table").bounding_box()["y"]) < 40
    page.press("#problems a >> nth=0", "Enter")
    assert focused(page) == "layers.20.v"
    page.keyboard.press("Tab")
    assert focused(page) == "layers.20.q"


def test_the_filter_takes_types_whole_globs_and_the_pages_own_patterns(opened):
    expected = {f"h.{n}.w": random(8) for n in range(24)} | {"h.1.w.b": random(8, dtype="f2")}
    expected |= {"old.h.1.w": random(8), "a key 1": random(8), "a key 2": random(8)}
    broken = ["h.0.w", "h.1.w", "h.2.w", "h.11.w"]
    actual = expected | dict.fromkeys(broken, random(8, seed=1))
    page = opened(save_npz(expected, "a.npz"), save_npz(actual, "b.npz"))
    for typed, found in {
        page.inner_text("#problems a"): broken,
        "h.*.w.b float16": ["h.1.w.b"],
        "float16 [8]": ["h.1.w.b"],
        "h.1*w": ["h.1.w", *(f"h.{n}.w" for n in range(10, 20))],
        "h.2?.w": [f"h.{n}.w" for n in range(20, 24)],
        "h.{3,5,7,...9 in all...,9}.w equal": [f"h.{n}.w" for n in (3, 5, 7, 8, 9)],
        "a key {1-2}": ["a key 1", "a key 2"],
        "*" * 40 + "(": [],
    }.items():
        page.fill("#filter", typed)
        assert sorted(keys(page)) == sorted(found), typed


def test_an_entry_has_one_number_and_one_error(opened):
    expected = {"lr": np.float32(1), "name": np.array("x")}
    expected |= {f"h{n}": random(1, 8, 32, seed=n) for n in range(6)}
    actual = expected | {"h4": expected["h4"] * 1.5, "h5": expected["h5"] * 1e20}
    page = opened(save_npz(expected, "a.npz"), save_npz(actual, "b.npz"), "--trace")
    row = cells(page, "h4")
    assert (row["#"], row["Row error"]) == ("7", "0.5")
    texts = page.eval_on_selector_all(".point[data-key=h4]", "all => all.map(p => p.dataset.text)")
    assert [text.split(" (")[0] for text in texts] == ["#7, median row error 0.5"] * 2
    depth, tokens = (page.locator(".tall").nth(n).locator(".across") for n in (0, 1))
    assert depth.all_inner_texts() == tokens.all_inner_texts()
    assert depth.all_inner_texts()[-1] == "#8"
    # The outlier neither flattens nor pales the first failure.
    assert float(page.get_attribute(".point.bad[data-key=h4]", "data-y")) < 50
    assert "It is darkest from 5," in page.inner_text("main")


def test_curves_and_the_line_at_fault_are_drawn(opened):
    for name, jump in (("a.jsonl", 0), ("b.jsonl", 1)):
        steps = ({"step": n, "loss": 3 * 0.98**n + jump * (n >= 50)} for n in range(101))
        Path(name).write_text("\n".join(map(json.dumps, steps)))
    page = opened("a.jsonl", "b.jsonl")
    assert "1 curve differs" in page.inner_text("#problems")
    assert page.locator("path.curve:visible").count() == 2
    assert page.get_attribute("path.first", "d").startswith("M50.00")

    def reference(x):
        return x.exp().mean(-1) + 1

    def port(x):
        return x.exp().mean(0) + 1

    given = (torch.from_numpy(random(8, 8)),)
    report = tensordiff.compare_models(expected=reference, actual=port, args=given)
    page.goto("about:blank")
    page.set_content(report._repr_html_())  # a notebook's frame has no address
    frame = page.frame_locator("iframe")
    frame.locator("#problems a").click()
    assert "mean(0)" in frame.locator("#problems pre").first.inner_text()
    assert frame.locator(".opened").is_visible()


def test_history_shows_each_fault_by_its_name(opened):
    states = [state | {"d": state["a"] + 1, "e": state["b"] + 1} for state in walk(6)]
    for at in (3, 4, 5):
        states[at] = with_nan(states[at]) | {"b": states[at]["b"] * 1000}
    for at in (4, 5):
        states[at] = with_nan(states[at], "d")
        del states[at]["c"]
    write(states)
    page = opened("run", command="history")
    rows = {key: cells(page, key) for key in "abcde"}
    statuses = [row["Status"] for row in rows.values()]
    assert statuses == ["NaN or inf", "jumped", "lost", "NaN or inf", "moved"]
    assert (rows["a"]["Largest change"], rows["a"]["Last change"]) == ("NaN", "NaN")
    assert page.locator(".badge.pass").all_inner_texts() == ["moved"]
    shades = page.eval_on_selector_all(".map a[href='#a']", "all => all.map(a => a.className)")
    assert [shade.split("-")[1] for shade in shades] == [
        *("pass", "pass", "unmeasured", "earlier", "earlier")
    ]
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
