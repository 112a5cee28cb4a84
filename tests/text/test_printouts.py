"""Tensors as torch and NumPy print them, in logs and on standard input."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch

import tensordiff

SMALL = torch.tensor(np.random.default_rng(2).standard_normal((2, 3, 12)), dtype=torch.float32)
LARGE = torch.tensor(np.random.default_rng(3).standard_normal((2, 30, 64)), dtype=torch.float32)


def against(values, text, **options):
    Path("a.txt").write_text(text)
    torch.save(values, "e.pt")
    return tensordiff.compare(expected="e.pt", actual="a.txt", **options)


TENSORS = {
    "float32": SMALL,
    "with a grad_fn": SMALL.clone().requires_grad_() * 1,
    "a parameter": torch.nn.Parameter(SMALL),
    "scientific": SMALL * 1e-7,
    "whole": SMALL.round(),
    "zeros": SMALL * 0,
    "half": SMALL.half(),
    "float64": SMALL.double() / 3,
    "masked": SMALL.masked_fill(SMALL > 1, -torch.inf),
    "ids": (SMALL * 1000).long(),
    "bytes": SMALL.abs().byte(),
    "flags": SMALL > 0,
    "complex": torch.complex(SMALL[0], SMALL[1]),
    "scalar": SMALL[0, 0, 0],
    "one element": SMALL[0, :1, :1],
}
PRINTERS = {
    "torch": repr,
    "NumPy's repr": lambda tensor: repr(tensor.detach().numpy()),
    "NumPy's str": lambda tensor: str(tensor.detach().numpy()),
}


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("name", TENSORS)
def test_a_whole_printout_passes_and_another_fails(name, printer):
    tensor, text = TENSORS[name].detach(), PRINTERS[printer](TENSORS[name])
    assert against(tensor, text).verdict == "pass"
    other = tensor.flatten().clone()
    other[0] = ~other[0] if other.dtype == torch.bool else 77
    assert against(other.reshape(tensor.shape), text).verdict == "fail"


def test_a_dtype_counts_only_if_the_text_gives_it():
    coarse = SMALL.bfloat16()
    assert against(coarse, repr(coarse)).verdict == "pass"
    assert against(coarse, repr(coarse.float())).verdict == "pass"
    assert against(coarse.float(), repr(coarse)).entries[0].reasons == ("dtype",)


@pytest.mark.parametrize("printer", PRINTERS)
def test_corners_can_fail_and_cannot_pass(printer):
    report = against(LARGE, PRINTERS[printer](LARGE))
    assert [each.code for each in report.undecided] == ["partly_printed"]
    assert "72 of 3,840 elements (1.9%)" in report.undecided[0].text
    assert report.coverage.expected == report.coverage.actual == pytest.approx(72 / 3840)
    other = LARGE.clone()
    other[1, 28, 62] += 0.01
    stats = against(other, PRINTERS[printer](LARGE)).entries[0].stats
    assert (stats.mismatched, stats.worst.index) == (1, (1, 28, 62))


@pytest.mark.parametrize(
    "options",
    [{}, {"trace": True}, {"align": True}, {"max_rel_l2": 0.1}, {"structure_only": True}],
)
def test_no_way_of_judging_passes_corners(options):
    assert against(LARGE, repr(LARGE), **options).verdict == "undecided"
    assert tensordiff.compare(expected="a.txt", actual="a.txt", **options).verdict == "undecided"
    if "structure_only" not in options:
        assert against(LARGE, repr(LARGE * 2), **options).verdict == "fail"


def test_corners_of_unlike_width_are_compared_where_both_have_them():
    Path("e.txt").write_text(np.array2string(LARGE.numpy(), edgeitems=2))
    for tensor, verdict in ((LARGE, "undecided"), (-LARGE, "fail")):
        Path("a.txt").write_text(repr(tensor))
        report = tensordiff.compare(expected="e.txt", actual="a.txt")
        assert (report.verdict, report.entries[0].stats.count) == (verdict, 32)


def test_corners_show_a_wrong_shape():
    assert against(LARGE[:, :5], repr(LARGE)).verdict == "fail"
    assert against(LARGE[0], repr(LARGE)).verdict == "fail"
    wider = torch.cat([LARGE[:, :9], LARGE], 1)
    assert against(wider, f"{LARGE.shape} {LARGE}").verdict == "fail"


def test_corners_have_figures_and_no_fingerprint(cli):
    Path("a.txt").write_text(repr(LARGE))
    assert "nan" not in cli("peek", "a.txt", "--stats").out.lower()
    assert cli("fingerprint", "a.txt", "--out", "a.tdfp").code == 2
    torch.save(LARGE * 2, "e.pt")
    assert cli("compare", "e.pt", "a.txt", "--report", "html=r.html").code == 1


def test_a_log_gives_its_tensors_their_labels():
    x = SMALL[0, :2, :3]
    Path("run.log").write_text(
        f"[2026-01-02 10:00:01,123] starting [1/10], see [3]\n[  0.25] a time stamp\n"
        f"2026-01-02 10:00:02 INFO layer 0 output: {x}\n[rank0]: q = {x.numpy()!r}\n"
        f"after norm:\n{x.numpy()}\nk {x.shape} {x}\nq: {x}\n{ {'w': x, 'b': x[0]} }\n"
        f"both {(x, x)}\nh[0] {x}\nids: [1, 2, 3]\nThat is all.\n{x}\n"
    )
    keys = ["layer 0 output", "q", "after norm", "k", "q#2", "w", "b", "both", "both#2", "h[0]"]
    assert list(tensordiff.load("run.log")) == [*keys, "ids", "0"]


@pytest.mark.parametrize("printer", PRINTERS)
def test_a_damaged_printout_is_an_error(printer):
    text = f"good: {SMALL}\nbad: {PRINTERS[printer](SMALL)}"
    for damaged in (text[:-40], text[:-40] + " oops " + text[-40:]):
        Path("a.log").write_text(damaged)
        with pytest.raises(tensordiff.TensorDiffError, match="cannot be read"):
            tensordiff.compare(expected="a.log", actual="a.log")


def test_rows_beside_the_tensors_are_not_lost_in_silence():
    assert against(SMALL, f"{SMALL}\n1.5 2.5\n").verdict == "undecided"
    assert against(SMALL, f"{SMALL}\ny: 1.5 -2.5 0.5\n").verdict == "undecided"


def test_corners_are_no_distribution():
    report = against(LARGE, repr(LARGE * 1.1), logits=["tensor"], max_kl=1e-9)
    assert (report.verdict, report.entries[0].logits) == ("undecided", None)


@pytest.mark.parametrize("form", ["printed", "table", "JSON", "npy"])
def test_standard_input_is_read_once(cli, monkeypatch, form):
    values, file = SMALL[0].numpy(), io.BytesIO()
    np.save("e.npy", values)
    {
        "printed": lambda: file.write(repr(SMALL[0]).encode()),
        "table": lambda: np.savetxt(file, values),
        "JSON": lambda: file.write(str(values.tolist()).encode()),
        "npy": lambda: np.save(file, values),
    }[form]()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(file.getvalue())))
    assert cli("compare", "e.npy", "-").code == cli("compare", "-", "e.npy").code == 0
    assert "only one input" in cli("compare", "-", "-").err


def test_empty_standard_input_is_trouble(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    assert "is empty" in cli("peek", "-").err
