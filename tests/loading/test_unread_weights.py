"""Weights never go unread in a pass."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import shlex
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

import dill
import numpy as np
import onnx
import pytest
import torch
from helpers import compare, placed, random, save_npz, statuses
from torch import nn

import tensordiff

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(4, 3).eval()


def test_frozen_torchscript():
    for name, seed in (("a.pt", 0), ("same.pt", 0), ("other.pt", 1)):
        torch.jit.freeze(torch.jit.script(layer(seed))).save(name)
    assert compare({"c": layer(0).bias}, "a.pt", rename=r"CONSTANTS\.c1=>c", include="c").ok
    assert compare("a.pt", "same.pt", exact=True).ok
    assert compare("a.pt", "other.pt").summary["different"] == 2


def test_every_pickle_and_resource_of_a_package(monkeypatch):
    monkeypatch.setattr(torch.package.package_exporter, "_gate_torchscript_serialization", False)
    for name, seed, blob in (("a.pt", 0, b"1"), ("b.pt", 1, b"2")):
        with torch.package.PackageExporter(name) as package:
            package.extern("**")
            package.save_pickle("model", "model.pkl", layer(seed))
            package.save_pickle(
                "model", "traced", torch.fx.symbolic_trace(nn.Sequential(layer(seed)))
            )
            package.save_pickle("model", "scripted.pkl", torch.jit.script(layer(seed)))
            package.save_binary("data", "blob", blob)
    loaded = tensordiff.load("a.pt")
    for key in ("model/model/weight", "model/traced/0.weight", "ts_code/1/data/weight"):
        np.testing.assert_array_equal(loaded[key], layer(0).weight.detach())
    assert compare("a.pt", "a.pt").ok
    assert compare("a.pt", "b.pt").summary["different"] == 7


class WithConstants(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = layer(0).bfloat16()
        self.register_buffer("transient", torch.arange(3), persistent=False)
        self.table = torch.arange(6.0).reshape(2, 3).t()

    def forward(self, x):
        return self.linear(x) + self.transient + self.table.sum()


def test_an_exported_program():
    model = WithConstants()
    torch.export.save(torch.export.export(model, (torch.ones(4).bfloat16(),)), "a.pt2")
    oracle = model.state_dict() | {"transient": model.transient, "table": model.table}
    assert statuses(compare(dict(oracle), "a.pt2")) == dict.fromkeys(oracle, "equal")


def test_the_attributes_of_onnx_ml_nodes():
    given = {"coefficients": [0.5, 2.0], "classlabels_ints": [3, 4], "post_transform": "SOFTMAX"}
    node = onnx.helper.make_node("LinearClassifier", ["x"], ["y"], domain="ai.onnx.ml", **given)
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [])), "a.onnx")
    found = {key: np.asarray(value).tolist() for key, value in tensordiff.load("a.onnx").items()}
    assert found == {f"y/{name}": value for name, value in given.items()}


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "wrap", [lambda w: w, lambda w: {"w": w}, lambda w: [w], lambda w: (w, 1), lambda w: ("w", w)]
)
def test_a_pickle_under_any_suffix(protocol, wrap):
    for seed, side in enumerate("ab"):
        save_npz({"x": random(2)}, f"{side}/same.npz")
        Path(side, "weights.p").write_bytes(pickle.dumps(wrap(random(5, seed=seed)), protocol))
    assert compare("a", "b").summary["different"] == 1


def tarred(data, mode="w"):
    buffer, member = io.BytesIO(), tarfile.TarInfo("model.npy")
    member.size = len(data)
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zipped(data, name="model.weights.h5"):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


FOREIGN = {
    "optimizer.pt.gz": (gzip.compress, "gzip"),
    "gzipped.pt": (gzip.compress, "gzip"),
    "a b.xz": (lzma.compress, "xz"),
    "weights": (bz2.compress, "bzip2"),
    "model.zst": (lambda data: b"\x28\xb5\x2f\xfd" + data, "zstd"),
    "model.tar": (tarred, "archive"),
    "model.tgz": (lambda data: tarred(data, "w:gz"), "archive"),
    "model.keras": (zipped, "archive"),
    "model.zip": (zipped, "zip archive"),
    "model.joblib": (bytes, "joblib"),
    "model.z": (zlib.compress, "zlib"),
    "model.x": (lambda data: b"\x1c\0\0\0TFL3" + data, "TFLite"),
    "model.ort": (lambda data: b"\x14\0\0\0ORTM" + data, ".ort"),
    "flax_model.msgpack": (bytes, "msgpack"),
    "ckpt.data-00000-of-00001": (bytes, "TensorFlow checkpoint"),
    "params/manifest.ocdbt": (bytes, "Orbax"),
    "store/zarr.json": (bytes, "Zarr"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_foreign_weights_pass_only_with_the_same_bytes(cli, name):
    pack, kind = FOREIGN[name]
    for seed, side in enumerate("ab"):
        save_npz({"state": random(2)}, f"{side}/rng.npz")
        Path(placed(f"{side}/{name}")).write_bytes(pack(random(64, seed=seed).tobytes()))
    shutil.copytree("a", "copy")
    save_npz({"state": random(2)}, "lacking/rng.npz")
    same = cli("compare", "a", "copy")
    assert (same.code, "same bytes" in same.words) == (0, True)
    lenient = "--allow-missing", "--allow-unexpected", "--include", "rng*"
    for other in ("b", "lacking"):
        outcome = cli("compare", "a", other, *lenient)
        assert (outcome.code, kind in outcome.err, "--raw" in outcome.err) == (2, True, False)
        advice = shlex.split(outcome.err.rpartition("leave it out with ")[2])
        assert cli("compare", "a", other, *advice).code == 0
    if "/" not in name:
        assert [cli("compare", f"a/{name}", f"{s}/{name}").code for s in ("copy", "b")] == [0, 2]
        assert kind in cli("peek", f"a/{name}").err


def test_compressed_logs_and_source_code_are_only_side_files():
    for side in "ab":
        save_npz({"w": random(2)}, f"{side}/model.npz")
        Path(side, "train.log.gz").write_bytes(gzip.compress(side.encode()))
        Path(side, "notes.xz").write_bytes(lzma.compress(side.encode() * 99))
        Path(side, "code.zip").write_bytes(zipped(side, "train.py"))
    report = compare("a", "b")
    assert (report.ok, [file.status for file in report.side_files]) == (False, ["different"] * 3)
    assert {file.file for file in report.side_files if file.failed} == {"notes.xz", "code.zip"}


def test_two_pointers_to_foreign_weights_do_not_pass(cli):
    save_npz({"w": random(2)}, "a/model.npz")
    Path("a/model.tflite").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in cli("compare", "a", "a").err


def test_allowing_every_tensor_to_be_absent_is_trouble():
    sides = {"step": 1, "a": random(4), "e": random(0)}, {"step": 1, "b": random(2), "e": random(0)}
    with pytest.raises(tensordiff.TensorDiffError, match="no tensor was compared"):
        compare(*sides, allow_missing=True, allow_unexpected=True)
    assert compare(sides[0], {"step": 1}, allow_missing=True).coverage.expected == 0


def test_the_verdict_says_when_every_tensor_is_empty(cli):
    path = save_npz({"w": random(0), "b": random(0, 3)}, "a.npz")
    assert cli("compare", path, path, "-q").out == "PASS: 2 equal; every compared tensor is empty\n"


@pytest.mark.parametrize(
    ("args", "shares", "words"),
    [
        (["--allow-unexpected"], (1, 0.5), "judged 50% of actual"),
        (["--include", "b"], (0.25, 0.125), "judged 25% of expected, 12.5% of actual"),
        (["--config", "c.toml"], (0.5, 0.25), "judged 50% of expected, 25% of actual"),
        (["--structure-only", "--allow-unexpected"], (0, 0), "(structure only)"),
    ],
)
def test_coverage(cli, args, shares, words):
    both = {"a": random(6, 5), "b": random(10)}
    paths = save_npz(both, "a.npz"), save_npz(both | {"extra": random(40)}, "b.npz")
    rules = '[[rule]]\nmatch = "a"\nside = "both"\nslice = ":2"\n'
    Path("c.toml").write_text(rules + '[[rule]]\nmatch = "extra"\nignore = true')
    assert cli("compare", *paths, *args, "-q").out.endswith(f"{words}\n")
    found = json.loads(cli("compare", *paths, *args, "--json").out)["coverage"]
    assert (found["expected"], found["actual"]) == shares


def set_state(holder, state):
    vars(holder).update(state)


class WithAStateSetter:
    def __init__(self, weight=None):
        self.weight = weight

    def __reduce__(self):
        return WithAStateSetter, (), {"weight": self.weight}, None, None, set_state


def closure_over(weight):
    return lambda x: x @ weight


@pytest.mark.parametrize("holder", [WithAStateSetter, closure_over])
def test_what_a_pickle_sets_by_a_call(holder):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        Path(f"{name}.pkl").write_bytes(dill.dumps({"f": holder(random(4, seed=seed))}))
    assert compare("a.pkl", "b.pkl").ok
    assert not compare("a.pkl", "c.pkl").ok


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("state.lzma", lambda x: lzma.compress(pickle.dumps(x), lzma.FORMAT_ALONE)),
        ("state.gz", lambda x: gzip.compress(pickle.dumps((x.tolist(), 1), protocol=0))),
        ("state.pt.gz", lambda x: b"version https://git-lfs.github.com/spec/v1\n"),
    ],
)
def test_packed_weights_are_no_side_files(cli, name, pack):
    for seed, side in enumerate("ab"):
        save_npz({"w": random(2)}, f"{side}/w.npz")
        Path(side, name).write_bytes(pack(random(4, seed=seed)))
    assert cli("compare", "a", "b").code == (2 if "pt" in name else 1)


@pytest.mark.parametrize(
    "attributes",
    [lambda n: {"ep_cache_context": bytes([255 - n] * 8)}, lambda n: {"table": [n] * 32}],
)
def test_data_in_the_attributes_of_custom_operators(attributes):
    for n in (0, 1):
        node = onnx.helper.make_node("Custom", [], ["y"], domain="vendor", **attributes(n))
        weights = [onnx.numpy_helper.from_array(random(2), "w")]
        graph = onnx.helper.make_graph([node], "g", [], [], weights)
        onnx.save(onnx.helper.make_model(graph), f"{n}.onnx")
    assert not compare("0.onnx", "1.onnx").ok


def test_the_verdict_says_when_most_tensors_are_empty(cli):
    path = save_npz({"a": np.empty(0), "b": np.empty(0), "buffer": random(2)}, "zero.npz")
    assert "2 of 3 compared tensors are empty" in cli("compare", path, path, "-q").words


def test_replicas_against_a_single_rank_are_undecided():
    for side, ranks in (("a", 4), ("b", 1)):
        for rank in range(ranks):
            save_npz({"w": random(4)}, f"{side}/rank{rank}/model.npz")
    assert compare("a", "b", shards=["rank*"]).verdict == "undecided"
    assert compare("a", "b/rank0", shards=["rank*"], strict=True).ok
