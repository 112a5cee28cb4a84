"""An update replaces what an earlier one wrote, and nothing else."""

import os
from pathlib import Path

import pytest
from helpers import compare, random

import tensordiff
from tensordiff import TensorDiffError
from tensordiff._capture.record.golden import check_golden_fingerprint, replace_golden

GOLDEN = Path("golden/test")
OLD, NEW = {"a": random(2), "b": random(3)}, {"a": random(4), "c": random(5)}


@pytest.fixture(autouse=True)
def old_dump(in_scratch_folder):
    replace_golden(GOLDEN, OLD)


def contents():
    return {path: path.read_bytes() for path in GOLDEN.parent.rglob("*") if path.is_file()}


def test_the_users_files_stay_and_stale_tensors_go():
    mine = [GOLDEN / name for name in ("NOTES.md", "plots/a.png", "000009-mine.npy")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    replace_golden(GOLDEN, NEW)
    for path in mine:
        assert path.read_text() == "mine"
        path.unlink()
    assert compare(GOLDEN, NEW, exact=True).ok
    assert (len(contents()), os.listdir("golden")) == (3, ["test"])


def test_a_manifest_with_a_merge_conflict_is_replaced():
    manifest = GOLDEN / "tensordiff.jsonl"
    manifest.write_text(f"<<<<<<< HEAD\n{manifest.read_text()}=======\n")
    replace_golden(GOLDEN, NEW)
    assert compare(GOLDEN, NEW, exact=True).ok


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: (GOLDEN / "000002-c.safetensors").write_text("mine"), "not part of"),
        (lambda: (GOLDEN / "tensordiff.jsonl").write_text("mine"), "not a golden dump"),
        (lambda: (GOLDEN / "000002-b.safetensors").chmod(0o444), "read-only"),
    ],
)
def test_a_refusal_changes_nothing(change, cause):
    change()
    before = contents()
    with pytest.raises(TensorDiffError, match=cause):
        replace_golden(GOLDEN, NEW)
    assert contents() == before


def test_only_a_fingerprint_is_replaced_by_one():
    path = Path("test.tdfp")
    check_golden_fingerprint(path)
    tensordiff.fingerprint(OLD, path)
    check_golden_fingerprint(path)
    path.write_text("mine")
    with pytest.raises(TensorDiffError, match="not a fingerprint"):
        check_golden_fingerprint(path)
