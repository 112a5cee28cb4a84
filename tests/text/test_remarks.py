"""What logs and tables say beside their tensors: other lines, titles, headers and factors."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tensordiff

X = np.random.default_rng(5).standard_normal((6, 3)).astype(np.float32)
PRINTED = repr(torch.tensor(X))


def table(delimiter=",", values=X):
    return "".join(delimiter.join(f"{value:.5f}" for value in row) + "\n" for row in values)


def compared(expected, actual, **options):
    names = []
    for side, given in zip("ea", (expected, actual), strict=True):
        names.append(f"{side}.txt" if isinstance(given, str) else f"{side}.npy")
        Path(names[-1]).write_text(given) if isinstance(given, str) else np.save(names[-1], given)
    return tensordiff.compare(expected=names[0], actual=names[1], **options)


PLACES = ["{line}\n\nx: {tensor}\n", "x: {tensor}\n{line}\n", "{line}\nx: {tensor}\n"]


def logs(place, *lines):
    return [place.format(line=line, tensor=PRINTED) for line in lines]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("line", "other"),
    [
        ("loss: 0.53", "loss: 0.54"),
        ("loss: 0.53", "loss: nan"),
        ("loss: 0.53", "loss: -0.53"),
        ("loss: 0.5", "loss: 0.54"),
        ("loss: 0.530000", "loss: 0.530010"),
        ("loss: 0.53", ""),
        ("loss=0.53", "loss=0.93"),
        ("loss: 0e999", "loss: 1.5"),
        ("loss: \N{LATIN SMALL LETTER DOTLESS I}nf", "loss: 1.5"),
        ("torch.Size([2, 3])", "torch.Size([2, 4])"),
        ("lr 1e-8", "lr 1e-7"),
        ("argmax: 1000001", "argmax: 1000002"),
        ("next token [5]", "next token [7]"),
        ("timestep: 5", "timestep: 7"),
        ("token: cat", "token: dog"),
        ("token: ','", "token: '.'"),
        ("allclose: True", "allclose: False"),
        ("The capital is Paris.", "The capital is London."),
        ("", "RuntimeError"),
        ("took 3.1 s, loss 0.5", "took 3.2 s, loss 0.9"),
        ("10:00:01 loss 0.5", "10:00:02 loss 0.9"),
        (
            " 50%|##  | 5/10 [00:01<00:01, 3it/s, loss=0.5]",
            " 50%|##  | 5/10 [00:02<00:02, loss=0.9]",
        ),
    ],
)
def test_logs_that_differ_in_another_line_do_not_pass(place, line, other):
    expected, actual = logs(place, line, other)
    for pair in ((expected, actual), (actual, expected)):
        assert [each.code for each in compared(*pair).undecided] == ["text_differs"]
    assert compared(expected, actual, tensors_only=True).verdict == "pass"
    assert compared(actual, actual).verdict == "pass"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("line", "other"),
    [
        ("loss: 0.530000", "loss: 0.530004"),
        ("loss: 0.53", "loss = 0.5312"),
        ("2026-01-02 10:00:01,123 INFO loss 0.5", "2026-03-04T11:30:59Z INFO loss 0.5"),
        ("[2026-01-02 10:00:01] [rank0]: step 3", "step 3"),
        ("INFO 01-02 10:00:02 runner.py:12] ready", "INFO 01-03 11:00:02 runner.py:19] ready"),
        ("Fri Jan  2 10:00:01 UTC 2026", "Sat Feb 14 09:10:11 UTC 2026"),
        ("step 3 took 12.5 ms (80 tokens/s)", "step 3 took 9.1 ms (110.2 tokens/s)"),
        ("{'loss': 0.5, 'train_runtime': 3.25}", "{'loss': 0.5, 'train_runtime': 4.5}"),
        ("elapsed: 3.2", ""),
        ("torch 2.5.1+cu121 on cuda:0, pid=17", "torch 2.6.0 on cpu, pid=99"),
        ("saved to /tmp/a/out.pt", "saved to /tmp/b/out.pt"),
        ("100%|####| 4/4 [00:01<00:00, 3.20it/s]", "100%|####| 4/4 [00:02<00:00, 1.60it/s]"),
        ("Loading the model now", ""),
    ],
)
def test_times_places_and_rounding_are_harmless(place, line, other):
    assert compared(*logs(place, line, other)).verdict == "pass"


def test_exact_holds_for_the_other_lines():
    pair = logs(PLACES[0], "loss: 0.530000", "loss: 0.530004")
    assert compared(*pair, exact=True).verdict == "undecided"


@pytest.mark.parametrize(
    ("before", "other", "verdict"),
    [
        ("[layer 1] x: ", "[layer 2] x: ", "undecided"),
        ("loss 0.5" + " ." * 200 + " x: ", "loss 0.9" + " ." * 200 + " x: ", "undecided"),
        ("[rank0]: x:\n", "x torch.Size([6, 3]) ", "pass"),
        ("I0102 10:00:02.5 17 a.cc:5] x: ", "INFO 01-03 11:00:02 b.py:12] x: ", "pass"),
        (">>> print(x)\n", "", "pass"),
    ],
    ids=["prefix", "long line", "label above", "loggers", "prompt"],
)
def test_what_stands_before_a_label(before, other, verdict):
    assert compared(before + PRINTED, other + PRINTED).verdict == verdict


def test_the_report_quotes_both_lines():
    text = compared(*logs(PLACES[1], "loss: 0.53", "loss: 0.93")).undecided[0].text
    assert "expected has 'loss: 0.53', and actual has 'loss: 0.93'" in text


@pytest.mark.parametrize(("last", "is_ok"), [("0.2500", True), ("0.7500", False)])
def test_the_tensors_in_a_log_beside_a_table_are_judged(last, is_ok):
    for side, number in (("e", "0.2500"), ("a", last)):
        Path(side).mkdir()
        Path(side, "out.csv").write_text("1.5,2.5\n3.5,4.5\n")
        Path(side, "run.log").write_text(f"hidden: tensor([0.1250, {number}])\n")
        Path(side, "build.log").write_text(f"built in {side}: betas=[0.9, 0.999]\n")
    assert tensordiff.compare(expected="e", actual="a").ok is is_ok


@pytest.mark.parametrize("name", ["run.log", "run.log.1", "nohup.out"])
@pytest.mark.parametrize(
    ("end", "verdict"), [("12])", "pass"), ("99])", "fail"), ("12, 13,", "undecided")]
)
def test_a_few_integers_in_any_log_beside_a_table_are_judged(name, end, verdict):
    for side, text in (("e", end if verdict == "undecided" else "12])"), ("a", end)):
        Path(side).mkdir()
        Path(side, "out.csv").write_text("1.5,2.5\n3.5,4.5\n")
        Path(side, name).write_text(f"tensor([11, {text}\n")
    assert tensordiff.compare(expected="e", actual="a").verdict == verdict


@pytest.mark.parametrize(
    "line", ["  x = torch.tensor([e for e in batch])", "tensor([0.1250, 0.5000])"]
)
def test_the_logs_of_two_sound_jobs_pass(line):
    for number, side in enumerate("ea"):
        Path(side).mkdir()
        Path(side, "out.csv").write_text("1.5,2.5\n3.5,4.5\n")
        Path(side, f"slurm-10{number}.out").write_text(line)
    assert tensordiff.compare(expected="e", actual="a").ok


@pytest.mark.parametrize("start", ["Running...", "out = torch."])
@pytest.mark.parametrize(("first", "verdict"), [(1.5, "pass"), (9.5, "fail")])
def test_a_tensor_after_a_dot_is_judged(start, first, verdict):
    for side, number in ("e", 1.5), ("a", first):
        Path(side).mkdir()
        Path(side, "out.csv").write_text("1.5,2.5\n3.5,4.5\n")
        Path(side, "run.log").write_text(f"{start}tensor([{number:.4f}, 0.2500])\n")
    assert tensordiff.compare(expected="e", actual="a").verdict == verdict


@pytest.mark.parametrize(("loss", "verdict"), [(0.53, "pass"), (9.1, "undecided")])
def test_the_other_lines_of_renamed_logs_are_compared(loss, verdict):
    for path, figure in ("e/run1.txt", 0.53), ("a/run2.txt", loss):
        Path(path).parent.mkdir()
        Path(path).write_text(f"x: {PRINTED}\nloss: {figure}\n")
    assert tensordiff.compare(expected="e", actual="a", rename="run2=>run1").verdict == verdict


@pytest.mark.parametrize(("number", "verdict"), [(1234567, "pass"), (1234568, "undecided")])
def test_ids_are_noticed_in_columns_of_another_order(number, verdict):
    assert (
        compared("id,x\n1234567,0.123456\n7,0.5\n", f"x,id\n0.123456,{number}\n0.5,7\n").verdict
        == verdict
    )


def test_a_column_whose_name_is_repeated_is_not_lost():
    assert not compared("v,v,w\n1.5,1.5,2.5\n3.5,3.5,4.5\n", "v,w,v\n9.5,2.5,1.5\n7.5,4.5,3.5\n").ok


def test_a_changed_setting_is_shown_beside_a_divergence(cli):
    for name, factor, base in ("e", 1, 10000), ("a", 2, 500):
        values = {"first": X.tolist(), "second": (X * factor).tolist(), "rope_base": base}
        Path(f"{name}.json").write_text(json.dumps(values))
    Path("order.txt").write_text("first\nsecond\nrope_base\n")
    shown = cli("compare", "e.json", "a.json", "--trace", "--order", "order.txt").out
    assert "First divergence: second" in shown
    assert "rope_base: 10000 -> 500" in shown


def test_files_of_a_folder_go_by_their_names():
    for side, loss in (("e", 0.5), ("same", 0.5), ("other", 0.9)):
        Path(side).mkdir()
        Path(side, "a.txt").write_text(f"x: {PRINTED}\nloss: 0.1\n")
        Path(side, "b.txt").write_text(f"x: {PRINTED}\nloss: {loss}\n")
    assert tensordiff.compare(expected="e", actual="same").verdict == "pass"
    assert tensordiff.compare(expected="e", actual="other").verdict == "undecided"


@pytest.mark.parametrize(
    ("above", "other", "delimiter", "verdict"),
    [
        ("a,b,c\n", "a,b,z\n", ",", "undecided"),
        ("# a b c\n", "# a b z\n", " ", "undecided"),
        ("mean,0.5\n", "mean,0.9\n", ",", "undecided"),
        ("# sum 0.5\n", "# sum 0.9\n", ",", "undecided"),
        ("a,b,c\n", "", ",", "pass"),
        ("a,b,c\n", "0,1,2\n", ",", "pass"),
        ("a,b,c\n", "Run 3 of the port\na,b,c\n", ",", "pass"),
        ("Reference\na,b,c\n", "Port\na,b,c\n", ",", "pass"),
        ("# saved 2026-01-02\n", "# saved 2026-01-03\n", ",", "pass"),
    ],
)
def test_headers_and_titles(above, other, delimiter, verdict):
    assert compared(above + table(delimiter), other + table(delimiter)).verdict == verdict


@pytest.mark.parametrize(
    "text",
    [
        "NA,NA,NA\n" + table(),
        "#N/A,#N/A,#N/A\n" + table(),
        table().replace("\n", ",None\n"),
        table().replace("\n", ",NA\n").replace("NA", "0.5", 2),
        "out: 0.5, 1.5, 2.5, 3.5\n",
        "{0.5f, 1.5f, 2.5f, 3.5f};\n",
        "0.5 *\n" + table(" "),
        table(" ") + "0.01 *\n" + table(" "),
    ],
)
def test_no_number_is_dropped_as_a_title_or_a_word(text):
    with pytest.raises(tensordiff.TensorDiffError, match=r"column of numbers|in brackets|factor"):
        compared(X, text)


def test_floats_of_c_are_numbers():
    text = table().replace("\n", "f\n")
    assert (compared(X, text).verdict, compared(X[:, :2], text).verdict) == ("pass", "fail")


@pytest.mark.parametrize(("line", "factor"), [("1e-05 *", 1e-5), ("  1.0e+03 *\n", 1e3)])
def test_a_common_factor_scales_the_numbers_and_their_digits(line, factor):
    text = f"{line}\n{table(' ')}[ CPUFloatType{{6,3}} ]\n"
    assert compared(X * np.float32(factor), text, rtol=1e-6, atol=0).verdict == "pass"
    assert compared((X + 1e-4) * np.float32(factor), text, rtol=1e-6, atol=0).verdict == "fail"
    assert compared(X, text).verdict == "fail"
    assert compared(X, f"{line}\n{PRINTED}").verdict == "undecided"


@pytest.mark.parametrize("header", ["a b c", "0 1 2"])
def test_a_frame_as_pandas_prints_it(header):
    rows = "".join(f"{at}  {row}\n" for at, row in enumerate(table("  ").splitlines()))
    text = f"    {header}\n{rows}"
    assert (compared(X, text).verdict, compared(X + 1e-3, text).verdict) == ("pass", "fail")


@pytest.mark.parametrize("first", [151_000, 1_700_000_000])
def test_ids_beside_floats_do_not_get_their_tolerance(first):
    rows = [[first + at, round(0.1 + at / 77, 4)] for at in range(60)]
    others = [[first + 1, rows[0][1]], *rows[1:]]
    for form in (json.dumps, lambda rows: "".join(f"{id_},{p}\n" for id_, p in rows)):
        assert compared(form(rows), form(others)).verdict != "pass"
        assert compared(form(rows), form(rows)).verdict == "pass"


def test_without_a_shape_the_judged_share_is_unknown():
    large = torch.arange(2560.0).reshape(40, 64) / 7
    report = compared(repr(large), repr(large))
    assert "judged an unknown share" in str(report) and report.coverage.actual == 0
    assert "judged 1.41%" in str(compared(f"{large.shape} {large}", repr(large)))


@pytest.mark.parametrize("word", ["True", "cat"])
def test_a_column_of_words_that_one_table_has_lost(word):
    whole, less = "a,b,c,d\n" + table().replace("\n", f",{word}\n"), "a,b,c\n" + table()
    assert compared(whole, less).verdict == compared(less, whole).verdict == "undecided"
    assert compared(whole, whole).verdict == compared(X, whole).verdict == "pass"
