"""What the HTML page says, read without a browser."""

import html
import json
import re
from urllib.parse import unquote

import gguf
import numpy as np
import pytest
from helpers import random, save_gguf, save_npz, save_safetensors
from history.runs import walk, with_nan, write


@pytest.fixture
def page(cli):
    return lambda *args: cli(*args, "--report", "html").out


def rows(text):
    """Key to (status, figures)."""
    found = json.loads(re.search(r'id="rows">(.*?)</script>', text)[1])
    return {row[2]: (row[3], row[7:]) for row in found}


def headings(text):
    return re.findall("<h2>(.*?)</h2>", text)


def map_cells(text):
    """Each cell of the maps as (key, the title of its column, shade)."""
    found = []
    for table in re.findall(r'<table class="map.*?</table>', text, re.DOTALL):
        head, *lines = table.split("<tr>")[1:]
        titles = [re.sub("<.*?>", "", th) for th in re.findall('"col">(.*?)</th>', head)]
        for line in lines:
            for title, cell in zip(titles, re.findall("<td>(.*?)</td>", line), strict=True):
                if match := re.search(r'class="(?:shade-)?(.*?)".*title="(.*?): ', cell):
                    found.append((html.unescape(match[2]), title, match[1]))
    return found


def layers(count, factors):
    expected = {f"h.{n}.w": random(8, seed=n) for n in range(count)} | {"head": random(8)}
    actual = expected | {f"h.{n}.w": expected[f"h.{n}.w"] * by for n, by in factors.items()}
    return save_npz(expected, "a.npz"), save_npz(actual, "b.npz")


@pytest.mark.parametrize(
    ("count", "titles"), [(65, ["0", "40"]), (128, ["0", "40"]), (129, ["0-1", "40-41"])]
)
def test_a_fault_stands_under_its_layer(page, count, titles):
    cells = map_cells(page("compare", *layers(count, {0: 2, 40: 2})))
    assert [title for _, title, shade in cells if shade.startswith("fail")] == titles
    assert ("head", "", "zero") in cells


def test_an_outlier_pales_no_other_failure(page):
    text = page("compare", *layers(6, {0: 1 + 2e-7, 1: 1.01, 2: 1.1, 3: 2, 4: 1e20}))
    assert [shade for key, _, shade in map_cells(text) if key != "head"] == [
        *("pass-1", "fail-1", "fail-2", "fail-3", "fail-4", "zero")
    ]


@pytest.mark.parametrize(
    "name",
    ["step_{}.pt", "epoch=1-step={}.ckpt", "step={}-loss=0.25.ckpt", "model{}.pt", "{}/model.pt"],
)
def test_a_checkpoints_column_is_its_step(page, name):
    write(walk(4), [name.format(step) for step in (1000, 1500, 2000, 2500)])
    titles = [title for key, title, _ in map_cells(page("history", "run")) if key == "a"]
    assert titles == ["1500", "2000", "2500"]


def test_nan_from_the_first_checkpoint_is_never_green(page):
    write([with_nan(state) for state in walk(3)])
    cells = [cell[1:] for cell in map_cells(page("history", "run")) if cell[0] == "a"]
    assert cells == [("1", "unmeasured"), ("2", "earlier"), ("3", "earlier")]


def test_history_names_what_breaks_the_gate(page):
    first = walk(1)[0]
    write([state | {"b": first["b"]} for state in walk(3)])
    statuses = {key: row[0] for key, row in rows(page("history", "run", "--frozen", "a")).items()}
    assert statuses == {"a": "frozen, but moved", "b": "never moved", "c": "moved"}


def test_quantized_tensors_that_pass_show_no_failure(page):
    weights = {f"blk.{n}.w": random(32, 64, seed=n) for n in range(3)}
    sides = save_safetensors(weights, "a.safetensors"), "b.gguf"
    save_gguf(weights, "b.gguf", dict.fromkeys(weights, gguf.GGMLQuantizationType.Q4_0))
    text = page("compare", *sides, "--dequantize")
    assert "<h1>PASS" in text
    assert [figures[0] for _, figures in rows(text).values()] == [None] * 3
    assert all(shade.startswith("pass") for *_, shade in map_cells(text))
    assert rows(page("compare", *layers(2, {0: 2})))["h.0.w"][1][0] == 1


def test_only_a_page_that_fails_says_what_is_wrong(page):
    sides = save_npz({"w": random(3), "b": random(3)}, "a.npz"), save_npz({"w": random(3)}, "b.npz")
    assert headings(page("compare", *sides, "--allow-missing")) == ["What was allowed", "Entries"]
    assert headings(page("compare", *sides))[0] == "What is wrong"


def test_what_is_undecided_is_neither_green_nor_wrong(page):
    expected = {f"h.{n}.w": random(8) for n in range(3)} | {"h.1.w": np.full(8, np.nan, "f4")}
    path = save_npz(expected, "a.npz")
    text = page("compare", path, save_npz(expected, "b.npz"))
    assert headings(text)[0] == "What could not be judged"
    assert [key for key, (status, _) in rows(text).items() if status == "undecided"] == ["h.1.w"]
    assert ("h.1.w", "1", "undecided") in map_cells(text)
    write(walk(2))
    assert {status for status, _ in rows(page("history", "run")).values()} == {"undecided"}


def test_the_arguments_of_a_first_command_stand_beside_the_verdict(page):
    weights = {f"h.{n}.w": random(8, seed=n) for n in range(4)}
    renamed = {f"module.{key}": value for key, value in weights.items()}
    text = page("compare", save_npz(weights, "a.npz"), save_npz(renamed, "b.npz"))
    assert re.search("<pre>.*--rename .*module.*</pre>", text.partition("</header>")[0])
    assert "What is wrong" not in headings(text)


@pytest.mark.parametrize("budget", [2000, 12_000])
def test_when_rows_overflow_every_kind_of_failure_is_kept(page, monkeypatch, budget):
    monkeypatch.setattr("tensordiff._reports.page_table._TABLE_BYTES", budget)
    monkeypatch.setattr("tensordiff._reports.cards._LINKS", 1)
    base = random(4)
    actual = {f"h.{n}.w": base + n * base[::-1] for n in range(100)}
    lost = {f"lost.{letter}": random(5) for letter in "abcdef"}
    sides = save_npz(dict.fromkeys(actual, base) | lost, "a.npz"), save_npz(actual, "b.npz")
    text = page("compare", *sides)
    kept = rows(text)
    links = {unquote(link) for link in re.findall('href="#(.*?)"', text)}
    assert links <= kept.keys()
    failures = sum(status != "equal" for status, _ in kept.values())
    assert f"Failures among them: {105 - failures}." in text
    if budget > 2000:
        assert {"h.99.w", "h.98.w", *lost} <= kept.keys()
        assert f"small: {105 - failures} different, 1 equal." in text
