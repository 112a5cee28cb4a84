"""Keys from paths, selection, and files as people save them."""

import codecs
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FORMATS, compare, placed, random, save_safetensors, save_torch, statuses

import tensordiff

WEIGHTS = {"fc.weight": random(2, 3), "fc.bias": random(2)}


def test_files_pair_by_their_path_less_the_suffix():
    np.save(placed("a/0/fc.weight.npy"), random(2))
    np.save("a/model.norm.weight.npy", random(3))
    torch.save(torch.from_numpy(random(2)), placed("b/0/fc.weight.pt"))
    torch.save(torch.from_numpy(random(3)), "b/model.norm.weight")
    assert statuses(compare("a", "b")) == {"0/fc.weight": "equal", "model.norm.weight": "equal"}


def test_a_sharded_folder_pairs_with_a_bin_folder_and_a_single_file():
    sharded = FORMATS["safetensors index"][0](WEIGHTS, "sharded")
    save_torch(WEIGHTS, "plain/pytorch_model.bin")
    for other in (
        "plain",
        save_safetensors(WEIGHTS, "any.safetensors"),
        "sharded/model.safetensors.index.json",
    ):
        assert statuses(compare(sharded, other)) == dict.fromkeys(WEIGHTS, "equal")


def test_a_cache_of_symbolic_links():
    FORMATS["safetensors index"][0](WEIGHTS, "snapshot")
    Path("blobs").mkdir()
    for number, path in enumerate(list(Path("snapshot").iterdir())):
        path.rename(f"blobs/{number}")
        path.symlink_to(f"../blobs/{number}")
    assert compare("snapshot", WEIGHTS).ok


def test_a_tensor_that_the_index_does_not_list_is_kept():
    FORMATS["safetensors index"][0](WEIGHTS, "sharded")
    save_safetensors(
        {"fc.bias": WEIGHTS["fc.bias"], "stray": random(1)}, "sharded/part-1.safetensors"
    )
    assert statuses(compare(WEIGHTS, "sharded"))["stray"] == "unexpected"


def test_two_files_that_claim_one_key_are_both_kept():
    for folder, value in (("a", 1), ("b", 2)):
        np.save(placed(f"{folder}/x.npy"), np.zeros(1))
        torch.save(torch.tensor(value), f"{folder}/x.pt")
    assert statuses(compare("a", "b")) == {"x": "equal", "x#2": "different"}


def test_unknown_files_and_hidden_folders_are_listed_as_skipped(cli):
    np.save(placed("a/x.npy"), np.zeros(1))
    np.save(placed("a/.git/y.npy"), np.zeros(1))
    Path("a/config.json").write_text("{}")
    outcome = cli("compare", "a", "a", "--json")
    assert [entry["key"] for entry in outcome.json["entries"]] == ["x"]
    assert [skipped["file"] for skipped in outcome.json["skipped"]] == ["a/.git", "a/config.json"]
    assert "config.json" in cli("compare", "a", "a").out


def test_link_loops_and_pipes_do_not_hang_the_walk(cli):
    np.save(placed("a/deep/x.npy"), np.zeros(1))
    Path("a/deep/up").symlink_to("..")
    os.mkfifo("a/pipe")
    assert cli("compare", "a", "a").code == 0
    os.mkfifo("a/pipe.npy")
    assert cli("compare", "a", "a").code == cli("peek", "a/pipe").code == 2


def test_natural_order():
    for number in (10, 2, 1):
        np.save(placed(f"a/step{number}.npy"), np.zeros(1))
    assert list(tensordiff.load("a")) == ["step1", "step2", "step10"]


def test_upper_case_suffixes_and_odd_paths():
    shutil.copy(
        save_safetensors(WEIGHTS, "w.safetensors"), placed("my [run] é/*/MODEL 1.SAFETENSORS")
    )
    assert set(tensordiff.load("my [run] é")) == {f"*/MODEL 1/{key}" for key in WEIGHTS}


@pytest.mark.parametrize("name", ["safetensors", "torch", "legacy", "npz", "hdf5", "gguf"])
@pytest.mark.parametrize("suffix", ["", ".pt", ".safetensors", ".npy", ".npz", ".onnx"])
def test_a_file_with_the_wrong_suffix_is_known_by_content(name, suffix):
    shutil.copy(FORMATS[name][0](WEIGHTS, "right"), f"wrong{suffix}")
    assert compare(WEIGHTS, f"wrong{suffix}", tensors_only=True).ok


def test_an_index_with_a_bom_and_crlf():
    index = Path(FORMATS["bin index"][0](WEIGHTS, "a"), "pytorch_model.bin.index.json")
    index.write_bytes(codecs.BOM_UTF8 + index.read_bytes().replace(b",", b",\r\n\r\n") + b"\r\n")
    assert compare("a", WEIGHTS).ok


NEST = {
    "model": {"fc.weight": torch.ones(1), "fc2.weight": torch.ones(1)},
    "state": {0: [torch.ones(1)]},
    "a[0]": 1,
}


@pytest.mark.parametrize(
    ("args", "keys"),
    [
        (["--attributes", "model/fc"], ["model/fc.weight"]),
        (["--attributes", "state/0/0", "a[0]"], ["state/0/0", "a[0]"]),
        (["--attributes", "state", "--attributes=a[0]"], ["state/0/0", "a[0]"]),
        (["--include", "*weight", "--exclude", "*fc?.*"], ["model/fc.weight"]),
        (["--include", "a[0]"], ["a[0]"]),
        (["--tensors-only", "--exclude", "model*"], ["state/0/0"]),
    ],
)
def test_selection_before_or_after_the_paths(cli, args, keys):
    torch.save(NEST, "a.pt")
    for command in (["peek", "a.pt"], ["compare", "a.pt", "a.pt"]):
        for line in ([*command, *args, "--json"], [command[0], "--json", *args, *command[1:]]):
            assert [entry["key"] for entry in cli(*line).json["entries"]] == keys


def test_attributes_count_from_the_start_of_each_file(cli):
    torch.save(NEST, placed("run/rank0.pt"))
    assert [
        e["key"] for e in cli("peek", "run", "--attributes", "state", "--json").json["entries"]
    ] == ["rank0/state/0/0"]


@pytest.mark.parametrize("flag", ["--attributes", "--include", "--raw", "--logits", "--shards"])
def test_a_selector_that_matches_nothing_is_trouble(cli, flag):
    torch.save(NEST, "a.pt")
    outcome = cli("compare", "a.pt", "a.pt", flag, "mod")
    assert outcome.code == 2
    assert f"{flag} mod matches no" in outcome.err
