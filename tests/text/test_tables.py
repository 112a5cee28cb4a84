"""Tables as programs, spreadsheets and Windows save them."""

from pathlib import Path

import numpy as np
import pytest

import tensordiff
from tensordiff._base import limits

X = np.random.default_rng(0).standard_normal((6, 5)).astype(np.float32)
ROWS = [[f"{value:.5f}" for value in row] for row in X]
WRITTEN = np.array(ROWS, float)


def lines(delimiter=",", rows=ROWS, end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def read(text, name="t.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tensordiff.load(name)["tensor"].numpy()


NAMES = [list("abcde")]
FORMS = {
    "commas": lines(),
    "commas and blanks": lines(", "),
    "tabs": lines("\t"),
    "aligned": lines("   "),
    "bars": lines("|"),
    "semicolons": lines(";"),
    "decimal commas": lines(";").replace(".", ","),
    "decimal commas and tabs": lines("\t").replace(".", ","),
    "decimal commas and blanks": lines(" ").replace(".", ","),
    "quoted decimal commas": lines(",", [[f'"{c}"'.replace(".", ",") for c in r] for r in ROWS]),
    "CRLF": lines(end="\r\n"),
    "CR": lines(end="\r"),
    "no last newline": lines().rstrip(),
    "BOM": lines().encode("utf-8-sig"),
    "UTF-16": lines("\t").encode("utf-16"),
    "a header in cp1252": ("µ;b;c;d;e\n" + lines(";")).encode("cp1252"),
    "header": lines(rows=NAMES + ROWS),
    "header with indices": lines(rows=[[f"x[{at}]" for at in range(5)], *ROWS]),
    "title": "Run 3, exported on 2026-01-02\n\n" + lines(rows=NAMES + ROWS),
    "title as wide as the table": "Layer 3 of 12 outputs\n" + lines(" "),
    "title in cells": "Results,,,,\n,,,,\n" + lines(),
    "Excel's hint": "sep=;\n" + lines(";"),
    "comments": "# seed 0\n" + lines(rows=ROWS[:3]) + "# more\n" + lines(rows=ROWS[3:]),
    "empty rows": lines(rows=ROWS[:2]) + "\n,,,,\n" + lines(rows=ROWS[2:]) + ",,,,\n\n",
    "a delimiter at each end": lines(end=",\n"),
    "an empty first column": lines(rows=[["", *row] for row in ROWS]),
    "row labels": lines(rows=[[f"row {at}", *row] for at, row in enumerate(ROWS)]),
    "pandas": ",0,1,2,3,4\n" + lines(rows=[[str(at), *row] for at, row in enumerate(ROWS)]),
    "pandas without its index": "0,1,2,3,4\n" + lines(),
    "from Markdown": f"```csv\n{lines()}```\n",
    "long comments": "# note\n" * 99 + lines(),
    "typographic minus": lines().replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(form, cli):
    np.testing.assert_array_equal(read(FORMS[form]), WRITTEN)
    np.save("x.npy", X)
    np.save("off.npy", X + np.float32(1e-4) * (X.min() == X))
    assert (cli("compare", "x.npy", "t.csv").code, cli("compare", "t.csv", "off.npy").code) == (
        0,
        1,
    )


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0,5\n-1,25\n2,03\n", [0.5, -1.25, 2.03]),
        ("1,5\n2\n", [1.5, 2]),
        ("1,5\n2,25\n", [[1, 5], [2, 25]]),
        ("1 2 3\n", [1, 2, 3]),
        ("9007199254740993\n1\n", [9007199254740993, 1]),
        ("-nan(ind) 1.#INF -inf 1e-3\n", [np.nan, np.inf, -np.inf, 1e-3]),
    ],
)
def test_small_tables(text, values):
    np.testing.assert_array_equal(read(text), np.array(values), strict=True)


LONG = "1.5,2.5\n" * 50_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LONG + "1.5\n", "line 50,001 has 1 filled cells"),
        (LONG + "1.5,2.5,3.5\n", "line 50,001 has 3 filled cells"),
        (LONG.replace("\n", ",\n") + "1.5,2.5,3.5\n", "line 50,001 has 3 filled cells"),
        (LONG + "1.5,#DIV/0!\n", "line 50,001 has '#DIV/0!'"),
        ("#DIV/0!,2.5\n" + LONG, "line 1 has '#DIV/0!'"),
        ('0.5,"1,234.5"\n0.25,"2,345.5"\n', "no mark between thousands"),
        ("0.5\t1\xa0234.5\n0.25\t2\xa0345.5\n", "no mark between thousands"),
        ("17;1.234\n18;2.345\n", "could mark thousands or decimals"),
        ("x: 0.15 0.25 0.35 ...\n", "put its numbers in brackets"),
        ("oops,2.5\n" + LONG, "line 1 has 'oops'"),
        ("6 5\n" + lines(" "), "line 1 has 2 cells"),
        ("1,234\t5,678\n2,345\t17\n", "could mark thousands or decimals"),
        ("1,5;2.5\n1,5;2,5\n", "mixes commas and points"),
        ("1e999 1.0\n", "too large"),
        ("Only words.\n", "no table of numbers"),
    ],
    ids=lambda text: text[-30:],
)
def test_what_is_unclear_is_named(text, cause):
    with pytest.raises(tensordiff.TensorDiffError, match=cause):
        read(text)


def test_whole_numbers_may_turn_into_floats_in_a_later_block():
    values = read("1,2\n" * 100_000 + "0.5,3\n")
    np.testing.assert_array_equal(values, [[1, 2]] * 100_000 + [[0.5, 3]])


def test_an_empty_cell_is_a_gap(cli):
    rows = [list(row) for row in ROWS]
    rows[2][3] = ""
    read(lines(rows=rows))
    np.save("x.npy", X)
    np.save("off.npy", X + 1)
    shown = cli("compare", "x.npy", "t.csv")
    assert shown.code == 3 and "29 of 30 elements" in shown.words
    assert cli("compare", "off.npy", "t.csv").code == 1


@pytest.mark.parametrize(
    "rows",
    [
        [[*row[:2], "...", row[4]] for row in ROWS],
        [[*row[:3], "…"] for row in ROWS],
        [ROWS[0], ["..."], ROWS[5]],
    ],
)
def test_dots_in_a_table_are_a_gap(cli, rows):
    read(lines(" ", rows))
    np.save("x.npy", X), np.save("off.npy", X + 1)
    assert [cli("compare", each, "t.csv").code for each in ("x.npy", "t.csv", "off.npy")] == [
        3,
        3,
        1,
    ]


def test_named_columns_go_by_their_names(cli):
    read(lines(rows=NAMES + ROWS), "a.csv")
    read(lines(rows=[row[::-1] for row in NAMES + ROWS]), "moved.csv")
    read(lines(rows=[NAMES[0][::-1], *ROWS]), "misnamed.csv")
    assert cli("compare", "a.csv", "moved.csv").code == 0
    assert cli("compare", "a.csv", "misnamed.csv").code == 1


def test_words_count_where_both_tables_have_them(cli):
    read("cat,0.125,0.5\ndog,0.375,0.25\n", "a.csv")
    read("cat,0.125,0.5\nfox,0.375,0.25\n", "b.csv")
    assert (cli("compare", "a.csv", "a.csv").code, cli("compare", "a.csv", "b.csv").code) == (0, 1)


@pytest.mark.parametrize(
    ("saved", "shape", "code"),
    [
        ((30,), (2, 3, 5), 0),
        ((6, 5), (1, 6, 5), 0),
        ((6, 5), (2, 3, 5), 0),
        ((6, 5), (5, 6), 1),
        ((6, 5), (30,), 1),
    ],
)
def test_a_table_takes_a_shape_that_it_could_have(cli, saved, shape, code):
    np.save("x.npy", X.reshape(shape))
    np.savetxt("t.txt", X.reshape(saved))
    assert cli("compare", "x.npy", "t.txt").code == cli("compare", "t.txt", "x.npy").code == code


def test_raw_data_takes_its_partners_shape(cli):
    np.save("x.npy", X)
    (X + (np.arange(5) == 4)).astype(np.float32).tofile("off.bin")
    X.tofile("same.bin"), X[1:].tofile("short.bin")
    shown = {
        n: cli("compare", "x.npy", f"{n}.bin", "--raw", "*.bin=float32")
        for n in ("off", "same", "short")
    }
    assert [each.code for each in shown.values()] == [1, 0, 1]
    assert "confined to column 4" in shown["off"].words


@pytest.mark.parametrize(
    ("limit", "name", "text"),
    [
        ("TABLE_BYTES", "t.csv", "1.5,2.5\n"),
        ("TEXT_BYTES", "t.log", "tensor([1.5])"),
        ("TEXT_BYTES", "t.json", "[1.5]"),
        ("TEXT_BYTES", "t.jsonl", "[1.5]\n"),
    ],
)
def test_each_reader_has_a_size_limit(monkeypatch, limit, name, text):
    monkeypatch.setattr(limits, limit, len(text))
    assert read(text, name).flat[0] == 1.5
    with pytest.raises(tensordiff.TensorDiffError, match="past the limit"):
        read(text + "\n", name)
