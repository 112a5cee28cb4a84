import os
import sys

import numpy as np
import pytest
import torch
from helpers import random, save_npz
from matplotlib.image import imread, imsave

import tensordiff
from tensordiff._scan.profile import histogram_of, spread_of_tensor
from tensordiff._tensor.tensor import ArrayTensor


def test_bins_agree_with_numpy_across_chunks():
    values = np.append(random(400_000, dtype=np.float64), [np.nan, np.inf])
    tensor = ArrayTensor(values)
    found = histogram_of([tensor], [spread_of_tensor(tensor)], 30)
    assert list(found.counts[0]) == np.histogram(values[:-2], 30)[0].tolist()


def test_any_key_and_any_values_give_a_distinct_file_inside_the_folder(cli):
    odd = [
        np.zeros(3),
        np.full(2, np.nan),
        np.array([-1.7e308, 1.7e308]),
        np.zeros(0),
        np.array([True]),
        random(9),
    ]
    keys = ["../up", "/abs", "a/b", "a_b", "A_B", "$x^" + "y" * 300]
    torch.save(dict(zip(keys, odd, strict=True)) | {"step": 1}, "a.pt")
    outcome = cli("hist", "a.pt", "--out", "plots")
    assert outcome.code == 0
    assert "not drawn: 1 entry" in outcome.out
    assert sorted(os.listdir()) == ["a.pt", "plots"]
    assert len({name.lower() for name in os.listdir("plots")}) == len(keys)


def test_two_dumps_are_overlaid(cli):
    a, b = (
        save_npz({"w": random(999), "v": random(9)}, "a.npz"),
        save_npz({"w": 9 + random(999)}, "b.npz"),
    )
    assert cli("hist", a, b, "--include", "w", "--out", "plots").code == 0
    assert os.listdir("plots") == ["w.png"]
    red, _, blue, _ = imread("plots/w.png").reshape(-1, 4).T
    assert min((red > blue + 0.2).sum(), (blue > red + 0.2).sum()) > 5000


def test_a_live_module():
    files = tensordiff.hist(torch.nn.Linear(4, 4), out="plots")
    assert [(key, path.read_bytes()[1:4]) for key, path in files.items()] == [
        ("weight", b"PNG"),
        ("bias", b"PNG"),
    ]


def test_a_missing_extra_is_one_line(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    outcome = cli("hist", save_npz({"w": random(2)}, "a.npz"), "--out", "plots")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert "pip install matplotlib" in outcome.err


def test_its_own_pictures_are_redrawn_unless_they_are_read_only():
    path = tensordiff.hist({"w": random(9)}, out="plots")["w"]
    first = path.read_bytes()
    tensordiff.hist({"w": random(99)}, out="plots")
    assert (os.listdir("plots"), path.read_bytes() != first) == (["w.png"], True)
    path.chmod(0o444)
    with pytest.raises(tensordiff.TensorDiffError, match="read-only"):
        tensordiff.hist({"w": random(9)}, out="plots")


@pytest.mark.parametrize("kind", ["plotted", "edited", "link"])
def test_any_other_picture_is_kept(cli, kind):
    path = tensordiff.hist({"w": random(9)}, out="plots")["w"]
    if kind == "plotted":
        imsave(path, np.eye(3))
    elif kind == "edited":
        path.write_bytes(path.read_bytes().replace(b"Matplotlib", b"Other tool"))
    else:
        path.symlink_to(path.rename("outside.png").resolve())
    before = path.read_bytes()
    for _ in range(2):
        outcome = cli("hist", save_npz({"w": random(99)}, "a.npz"), "--out", "plots")
        assert (outcome.code, "plots/w.png" in outcome.out) == (0, True)
        assert (sorted(os.listdir("plots")), path.read_bytes()) == (["w.png", "w~2.png"], before)
