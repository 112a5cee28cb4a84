"""Per-rank checkpoints of the real libraries, against those libraries' own consolidation."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, by_key, compare, kinds
from safetensors.torch import load_file, save_file

import tensordiff
from tensordiff import TensorDiffError

STORED = ROOT / "tests/training"
NAMES = ["zero1_2", "zero2_2", "zero2_3", "zero3_2", "fsdp2_2", "fsdp2_4", "sharded", "hf_shards"]


def copied(name):
    return Path(shutil.copytree(STORED / name, name))


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_the_library_s_own_consolidation(name, cli):
    oracle = STORED / f"{name}.safetensors"
    whole = tensordiff.load(STORED / name, consolidate=True)
    assert compare(oracle, {key: whole[key] for key in load_file(oracle)}, exact=True).ok
    assert compare(STORED / name, STORED / name, consolidate=True, exact=True, strict=True).ok
    suggestions = cli("compare", oracle, STORED / name, "--json").json["suggestions"]
    assert [suggestion["args"] for suggestion in suggestions] == [["--consolidate"]]


@pytest.mark.parametrize("name", ["zero2_2", "zero3_2", "fsdp2_2"])
def test_against_an_export_the_training_state_is_left_out_with_a_word(name):
    weights = {k: v for k, v in load_file(STORED / f"{name}.safetensors").items() if "/" not in k}
    report = compare(weights, STORED / name, consolidate=True, exact=True)
    assert report.ok
    assert "training state on one side only" in report.left_out
    weights["fc.weight"][4, 6] += 1
    assert by_key(compare(weights, STORED / name, consolidate=True))["fc.weight"].failed


def test_another_number_of_ranks():
    assert compare(STORED / "fsdp2_2", STORED / "fsdp2_4", consolidate=True).ok
    report = compare(STORED / "zero2_2", STORED / "zero2_3", consolidate=True, structure_only=True)
    assert report.ok
    assert by_key(report)["optimizer/fc.weight/exp_avg"].actual.shape == (5, 7)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("zero2_2", "*/*rank_1*optim*"),
        ("zero3_2", "*/*rank_0*optim*"),
        ("zero3_2", "*/*rank_1*model*"),
        ("fsdp2_2", "model*1.pt"),
        ("fsdp2_4", "optim*3.pt"),
        ("sharded", "rank1.pt"),
        ("hf_shards", "shard-00001*"),
    ],
)
def test_a_missing_rank_is_trouble(name, file):
    next(copied(name).glob(file)).unlink()
    with pytest.raises(TensorDiffError, match=r"rank \d of \d is missing"):
        tensordiff.load(name, consolidate=True)


@pytest.mark.parametrize("file", ["*/*rank_1*optim*", "*/*rank_1*model*"])
def test_ranks_from_different_steps_are_trouble(file):
    shutil.copy(next((STORED / "zero3_2_earlier").glob(file)), next(copied("zero3_2").glob(file)))
    with pytest.raises(TensorDiffError, match="different steps"):
        tensordiff.load("zero3_2", consolidate=True)


def test_replicas_are_checked():
    path = copied("fsdp2_4") / "model_world_size_4_rank_3.pt"
    piece = tensordiff.load(path)["fc.bias/_local_tensor"].numpy()
    path.write_bytes(path.read_bytes().replace(piece.tobytes(), (piece + 1).tobytes()))
    report = compare(STORED / "fsdp2_2", "fsdp2_4", consolidate=True)
    assert [entry.key for entry in report.entries if entry.failed] == ["fc.bias"]
    assert "rank" in kinds(by_key(report)["fc.bias"])
    assert "replicas differ" in compare("fsdp2_4", "fsdp2_4", consolidate=True).discrepancies


def test_masters_beside_a_trainer_s_own_weights_keep_their_folder():
    save_file({"fc.weight": torch.ones(5, 7)}, copied("zero2_2") / "model.safetensors")
    assert {"fc.weight", "global_step2/fc.weight"} <= set(
        tensordiff.load("zero2_2", consolidate=True)
    )
