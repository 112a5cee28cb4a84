"""A fingerprint gives the verdict that its source would."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers import ROOT, compare, only, placed, random

import tensordiff
from tensordiff import TensorDiffError

STORED = ROOT / "tests/fingerprint_2.tdfp"


def folder(name, theta=1e4, alpha="8", notes=b"a", eps=1e-5, ids=range(500), stamp="5.0.0"):
    """tests/fingerprint_2.tdfp was made from this, with its defaults."""
    metadata = {"format": "pt", "lora_alpha": alpha}
    weights = {"w": np.arange(12, dtype="f4").reshape(3, 4)}
    safetensors.numpy.save_file(weights, placed(f"{name}/model.safetensors"), metadata)
    if theta:
        config = {"rope_theta": theta, "transformers_version": stamp, "dtype": "float32"}
        Path(name, "config.json").write_text(json.dumps(config))
    Path(name, "outputs").write_bytes(notes)
    parameter = torch.ones(2)
    parameter.eps = eps
    torch.save({"p": parameter, "ids": list(ids)}, f"{name}/more.pt")
    return name


def printed(value, name, **options):
    tensordiff.fingerprint(value, f"{name}.tdfp", **options)
    return f"{name}.tdfp"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "pass"),
        ({"stamp": "5.1.0"}, "pass"),
        ({"theta": 5e5}, "fail"),
        ({"theta": None}, "fail"),
        ({"alpha": "16"}, "fail"),
        ({"notes": b"b"}, "fail"),
        ({"eps": 0.1}, "fail"),
        ({"ids": [*range(499), 0]}, "fail"),
    ],
)
def test_on_either_side_and_as_released(change, verdict):
    expected, actual = folder("a"), folder("b", **change)
    for left in expected, printed(expected, "a"), STORED:
        for right in actual, printed(actual, "b"):
            assert compare(left, right).verdict == verdict


def test_long_lists_take_no_room():
    assert Path(printed({"ids": list(range(100_000))}, "a")).stat().st_size < 500


def test_rounding_holds_for_the_config_too():
    rounded = printed(folder("a"), "a", dtype="float16")
    Path("a/config.json").write_text(
        Path("a/config.json").read_text().replace("float32", "float16")
    )
    assert compare(rounded, "a", include="config.json").ok


def test_a_doubt_of_the_source_is_kept():
    weights = {"v": random(2), "w": random(2)}
    safetensors.numpy.save_file(weights, placed("a/part.safetensors"))
    Path("a/model.safetensors.index.json").write_text('{"weight_map": {"w": "part.safetensors"}}')
    assert compare(printed("a", "a"), "a.tdfp").verdict == "undecided"
    assert compare("a.tdfp", weights, exclude="v").ok


def test_version_1_cannot_speak_for_side_files():
    old = ROOT / "tests/fingerprint_1.tdfp"
    Path(placed("a/model.tdfp")).write_bytes(old.read_bytes())
    Path("a/README.md").write_text("a")
    assert compare(old, old).ok
    Path("a/config.json").write_text('{"n": 1}')
    report = compare(old, "a", rename="^model/=>")
    assert [(each.code, each.key) for each in report.undecided] == [
        ("not_in_the_fingerprint", "config.json")
    ]


PATTERNS = {
    "diagonal": np.eye(512),
    "blocks": np.kron(np.eye(32), np.ones((16, 16))),
    "checkerboard": np.kron((-1.0) ** np.add.outer(range(32), range(32)), np.ones((16, 16))),
}


@pytest.mark.parametrize("scale", [1.0, 1e-60, 1e60])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_change_with_a_pattern_is_not_underestimated(pattern, scale):
    expected, change = random(512, 512, dtype="f8"), 0.1 * PATTERNS[pattern]
    truth = np.linalg.norm(change) / np.linalg.norm(expected)
    entry = only(printed({"w": scale * expected}, "a"), {"w": scale * (expected + change)})
    assert entry.stats.rel_l2 > 0.7 * truth


@pytest.mark.parametrize("pattern", [None, *PATTERNS])
def test_joined_pieces_pass_a_gate_only_with_noise(pattern):
    expected = random(512, 512, dtype="f8")
    change = random(512, 512, seed=1) if pattern is None else PATTERNS[pattern]
    change = change / np.linalg.norm(change) * np.linalg.norm(expected)
    for rank, piece in enumerate(np.split(expected + (0.03 if pattern else 0.005) * change, 2)):
        tensordiff.fingerprint({"w": piece}, f"engine/rank{rank}.tdfp")
    report = compare(printed({"w": expected}, "a"), "engine", shards="rank*", max_rel_l2=0.01)
    assert report.ok == (pattern is None)


@pytest.mark.parametrize(
    "damage",
    [{"spread": ["-1", "0", "0", "0", "0", "1", "0", "1"]}, {"shape": [10**12]}, {"shape": [1e12]}],
)
def test_counts_that_do_not_fit_are_refused(damage):
    data = Path(printed({"w": random(4)}, "a")).read_bytes()
    end = 16 + int.from_bytes(data[8:16], "little")
    header = json.loads(data[16:end])
    header["entries"][0] |= damage
    text = json.dumps(header).encode()
    body = data[:8] + len(text).to_bytes(8, "little") + text + data[end:-32]
    Path("a.tdfp").write_bytes(body + hashlib.sha256(body).digest())
    with pytest.raises(TensorDiffError, match=r"do not fit its shape|negative or not a whole"):
        compare("a.tdfp", "a.tdfp")


@pytest.mark.parametrize(
    ("text", "verdict"),
    [("1.5,2.5\n3.5,4.5\n", "pass"), ("p,q\n1.5,2.5\n3.5,4.5\n", "undecided")],
)
def test_a_header_that_it_cannot_keep_is_undecided(text, verdict, cli):
    Path("table.csv").write_text(text)
    tensordiff.fingerprint("table.csv", "a.tdfp")
    assert compare("a.tdfp", "table.csv").verdict == verdict
    cli("fingerprint", "table.csv", "--out", "a.tdfp", "--tensors-only")
    assert compare("a.tdfp", "table.csv").ok
