"""JSON, JSON Lines, and text in folders."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tensordiff

X = np.random.default_rng(4).standard_normal((4, 30)).astype(np.float32)


def compared(expected, actual, **options):
    Path("e.json").write_text(json.dumps(expected))
    Path("a.json").write_text(json.dumps(actual))
    return tensordiff.compare(expected="e.json", actual="a.json", **options)


def test_ids_get_the_causes_of_a_tensor():
    ids = np.random.default_rng(0).integers(5, 9999, 60).tolist()
    for actual, kind in (([1, *ids], "padded"), ([*ids[1:], 2], "shifted")):
        findings = compared({"ids": ids}, {"ids": actual}).entries[0].findings
        assert [finding.kind for finding in findings] == [kind]


def test_max_kl_judges_log_probabilities():
    expected = -np.abs(X[0].astype(float))
    for shift, verdict in ((1e-3, "pass"), (0.3, "fail")):
        pair = ({"logprobs": (expected - by).tolist()} for by in (0, shift))
        assert compared(*pair, max_kl=1e-3).verdict == verdict


@pytest.mark.parametrize("decimals", [4, 20])
def test_a_list_is_held_to_its_digits(decimals):
    rounded = X.astype(float).round(decimals).tolist()
    assert compared({"y": np.nextafter(X, 9).tolist()}, {"y": rounded}).verdict == "pass"
    assert compared({"y": (X + 2e-4).tolist()}, {"y": rounded}).verdict == "fail"


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ({"lr": 1e-4}, {"lr": 1.000001e-4}),
        ({"betas": [0.9, 0.999]}, {"betas": [0.9, 0.9990001]}),
        ({"loss_weights": [0.5, 0.5]}, {"loss_weights": [0.5, 0.6]}),
        ({"factors": [1.08] * 48}, {"factors": [1.08] * 47 + [1.080001]}),
        ({"model_type": "m", "f": X[0].tolist()}, {"model_type": "m", "f": (X[0] + 1e-6).tolist()}),
        ({"flags": [True, False]}, {"flags": [1, 0]}),
        ({"seeds": [1 << 70]}, {"seeds": [(1 << 70) + 1]}),
        ({"holes": [1.5, 2.5]}, {"holes": [1.5, None]}),
    ],
)
def test_settings_stay_exact(expected, actual):
    assert compared(expected, actual).verdict == "fail"
    assert compared(expected, expected).verdict == compared(actual, actual).verdict == "pass"


def test_json_fits_tensors_lists_and_numbers():
    torch.save({"y": torch.tensor(X), "sizes": [1, 2.5], "loss": torch.tensor(0.1)}, "e.pt")
    for loss, verdict in ((0.1, "pass"), (0.11, "fail")):
        Path("a.json").write_text(json.dumps({"y": X.tolist(), "sizes": [1, 2.5], "loss": loss}))
        assert tensordiff.compare(expected="e.pt", actual="a.json").verdict == verdict


def test_json_lines_are_a_list():
    Path("rows.jsonl").write_text("\r\n\r\n".join(map(json.dumps, X.tolist())), "utf-8-sig")
    np.testing.assert_array_equal(tensordiff.load("rows.jsonl")["tensor"].numpy(), X)
    Path("r.jsonl").write_text('{"ids": [[1], [2, 3]]}\n{"ids": [4]}\n')
    assert list(tensordiff.load("r.jsonl")) == ["0/ids/0", "0/ids/1", "1/ids"]
    Path("r.jsonl").write_text('{"ids": [4]}\n{"ids": [4\n')
    with pytest.raises(tensordiff.TensorDiffError, match="line 2"):
        tensordiff.load("r.jsonl")


TEXTS = {
    "README.md": "tensor([1.5, 2.5])",
    "notes.txt": "We tried 3 seeds, with betas [0.9, 0.999].",
    "vocab.txt": "0\n1\n2\n",
    "merges.txt": "1 2\n3 4\n",
    "train.log": f"loss: {torch.tensor(X)}",
    "scores.json": json.dumps(X.tolist()),
    "metrics.csv": "step,loss,accuracy\n1,0.5,\n2,,0.7\n",
    "iteration.txt": "1000",
}


def folder(name, files):
    Path(name).mkdir()
    for file, text in files.items():
        Path(name, file).write_text(text)
    return name


def test_beside_named_tensors_all_text_is_a_side_file():
    np.savez(Path(folder("m", TEXTS), "model.npz"), w=X)
    np.savetxt("m/table.txt", X)
    assert list(tensordiff.load("m")) == ["w"]


def test_beside_arrays_only_tables_and_printouts_are_dumps(cli):
    for side in "ea":
        np.save(Path(folder(side, TEXTS), "w.npy"), X)
    np.save("e/q.npy", X), np.save("e/k.npy", X)
    np.savetxt("a/q.csv", X, delimiter=",")
    Path("a/k.txt").write_text(repr(torch.tensor(X)))
    assert sorted(tensordiff.load("a")) == ["k", "q", "w"]
    assert cli("compare", "e", "a").code == 0
    np.savetxt("a/q.csv", X * 2, delimiter=",")
    assert cli("compare", "e", "a").code == 1
    Path("a/q.csv").write_text("1.5,2.5\n1.5,2.5\n3.5\n")
    shown = cli("compare", "e", "a")
    assert shown.code == 1 and "line 3 has 1 filled" in shown.words


def test_logs_and_json_are_read_where_nothing_else_is():
    files = {name: TEXTS[name] for name in ("train.log", "scores.json", "vocab.txt")}
    assert list(tensordiff.load(folder("d", files))) == ["scores", "train/loss"]
