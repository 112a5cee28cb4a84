"""The files of other debugging tools, from their real writers; see `write.py`."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import tensordiff

from .write import HERE, VALUES


def assert_holds(path, arrays):
    dump = tensordiff.load(path)
    assert list(dump) == list(arrays)
    for key, array in arrays.items():
        np.testing.assert_array_equal(dump[key].numpy(), array, strict=True)


def test_polygraphy(cli):
    outputs = {"z": VALUES[0], "a": VALUES[2], "1/z": VALUES[1], "1/a": VALUES[2]}
    runs = HERE / "polygraphy_onnxrt.json", HERE / "polygraphy_trt.json"
    for run in runs:
        assert_holds(run, outputs)
    assert_holds(HERE / "polygraphy_inputs.json", {"x": VALUES[0]})
    assert cli("compare", *runs).code == 0


def test_sglang_pairs_by_name_and_keeps_its_order(cli):
    keys = ("q/layer_id=0", "attn_out/layer_id=0", "1/q/layer_id=0")
    assert_holds(HERE / "sglang", dict(zip(keys, VALUES, strict=True)))
    both = HERE / "sglang", HERE / "sglang_with_one_more"
    assert cli("compare", *both).code == 1
    assert cli("compare", *both, "--exclude", "extra").code == 0
    for file in shutil.copytree(both[0], Path("off")).iterdir():
        saved = torch.load(file)
        torch.save(saved | {"value": saved["value"] * 2}, file)
    report = tensordiff.compare(expected=both[0], actual="off", trace=True)
    assert report.first_divergence.key == keys[0]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = torch.nn.Linear(8, 300), torch.nn.GELU()
        self.down = torch.nn.Linear(300, 8)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


def debugged(folder, use_repr, is_faulty=False):
    debugging = pytest.importorskip("transformers.model_debugging_utils")
    torch.manual_seed(0)
    model, x = Model(), torch.randn(1, 5, 8)
    model.act = torch.nn.ReLU() if is_faulty else model.act
    try:
        with debugging.model_addition_debugger_context(model, folder, use_repr=use_repr):
            model.forward(x)
    finally:
        torch.set_printoptions(profile="default")
    return f"{folder}/Model_debug_tree_FULL_TENSORS.json"


@pytest.mark.parametrize(("use_repr", "verdict"), [(True, "undecided"), (False, "pass")])
def test_the_model_debugger(use_repr, verdict):
    trees = [debugged(name, use_repr, name == "bad") for name in ("good", "again", "bad")]
    for good, again, bad in (trees, ("good", "again", "bad")):
        assert tensordiff.compare(expected=good, actual=again).verdict == verdict
        report = tensordiff.compare(expected=good, actual=bad, trace=True)
        assert report.first_divergence.module == "act"
    good, again, bad = (tree.replace("FULL_TENSORS", "SUMMARY") for tree in trees)
    assert tensordiff.compare(expected=good, actual=again).verdict == "undecided"
    assert tensordiff.compare(expected=good, actual=bad).verdict == "fail"


def test_weights_of_other_runtimes_are_named(cli):
    Path("ir.xml").write_text('<?xml version="1.0"?>\n<net name="Model0" version="11">\n</net>')
    VALUES.tofile("ir.bin")
    Path("model.bin").write_bytes(struct.pack("<IH", 6, 12) + b"WhisperSpec\0" + bytes(range(99)))
    assert "OpenVINO" in cli("compare", "ir.bin", "model.bin").err
    assert "OpenVINO" in cli("compare", "ir.xml", "ir.bin").err
    assert "CTranslate2" in cli("compare", "model.bin", "ir.bin").err
