"""llama-eval-callback's log and llama-debug's folder, as `write.py` made them."""

import gzip
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, compare

import tensordiff
from tensordiff._base import limits

from .responses import REAL

REFERENCE = ROOT / "tests/engines/reference"


def log(name, edit=lambda text: text, path=None):
    text = gzip.decompress((REAL / f"{name}.log.gz").read_bytes()).decode()
    Path(path or f"{name}.log").write_text(edit(text))
    return path or f"{name}.log"


def without_standard_error(text):
    return re.sub(r"(?m)^[\d.]+ [IW] .*\n", "", text)


def in_node(header, edit):
    def edited(text):
        start = text.index(header)
        end = text.index("\n", text.index("sum = ", start))
        return text[:start] + edit(text[start:end]) + text[end:]

    return edited


@pytest.mark.parametrize("name", ["f16", "f16_no_flash", "q8_0"])
@pytest.mark.parametrize("options", [{"align": True}, {}])
def test_a_sound_log_agrees_and_is_no_proof(name, options):
    report = compare(REFERENCE, log(name), **options)
    assert [each.code for each in report.undecided] == ["partly_printed"]
    paired = {entry.key for entry in report.entries if entry.actual}
    outputs = [f"model.layers.1.self_attn.{each}_proj.output" for each in "qkvo"]
    assert paired >= {*outputs, "model.embed_tokens.output", "output/logits"}


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("f16_wrong_rope_base", "model.layers.0.self_attn"),
        ("f16_transposed", "model.layers.1.self_attn.o_proj"),
    ],
)
@pytest.mark.parametrize("edit", [lambda text: text, without_standard_error])
def test_the_first_module_that_is_off_is_named(name, module, edit):
    report = compare(REFERENCE, log(name, edit), align=True)
    assert (report.verdict, report.first_divergence.module) == ("fail", module)


def test_a_fault_between_the_corners_shows_in_the_sum():
    other_sum = in_node("ffn_up-0 = ", lambda text: re.sub(r"sum = \S+", "sum = 500.0", text))
    found = compare(REFERENCE, log("f16", other_sum), align=True).first_divergence
    assert found.module == "model.layers.0.mlp.up_proj"
    assert "its sum does not" in found.findings[0].text


def test_a_nan_is_named():
    nan = in_node("ffn_gate-0 = ", lambda text: re.sub(r"-?\d+\.\d+", "-nan", text))
    found = compare(REFERENCE, log("f16", nan), align=True).first_divergence
    assert found.module == "model.layers.0.mlp.gate_proj"


def test_an_early_release_summed_only_its_corners():
    def as_it_was(text):
        def summed(node):
            total = sum(map(float, re.findall(r"-?\d+\.\d{4}\b", node[1])))
            return f"{node[1]}sum = {total:f}"

        text = re.sub(r"(?s)(\n    \[\n.*?)sum = \S+", summed, without_standard_error(text))
        return text.replace("common_debug_cb_eval:", "ggml_debug:")

    assert compare(REFERENCE, log("f16", as_it_was), align=True).verdict == "undecided"


def test_other_tokens_blame_no_module():
    doubled = log("f16", lambda text: re.sub(r"(I   )17\n", r"\g<1>1\n", text))
    found = compare(REFERENCE, doubled, align=True).first_divergence
    assert (found.module, [each.kind for each in found.findings]) == (None, ["inputs"])


def test_two_logs_pair_by_name():
    assert compare(log("f16"), log("f16_no_flash")).verdict == "undecided"
    assert compare(log("f16"), log("f16_wrong_rope_base")).first_divergence.key == "Qcur-0/ROPE"
    assert compare(log("f16"), log("f16_transposed")).first_divergence.key == "attn_out-1/MUL_MAT"


def test_a_log_that_was_cut_short_says_so():
    report = compare(REFERENCE, log("f16", lambda text: text[: len(text) // 3]), align=True)
    assert report.verdict == "undecided"
    assert "before the result" in report.undecided[0].text


def test_windows_line_ends_and_any_name_do():
    path = log("f16_transposed", lambda text: text.replace("\n", "\r\n"), "output")
    assert compare(REFERENCE, path, align=True).verdict == "fail"


def test_what_cannot_be_aligned_is_refused(monkeypatch):
    with pytest.raises(tensordiff.TensorDiffError, match="recording as EXPECTED"):
        compare(log("f16"), REFERENCE, align=True)
    with pytest.raises(tensordiff.TensorDiffError, match="several passes"):
        compare(REFERENCE, log("f16", lambda text: text * 2, "twice.log"), align=True)
    nodes = Path("f16.log").read_text().count("cb_eval")
    monkeypatch.setattr(limits, "LOGGED_NODES", nodes)
    assert compare("f16.log", "f16.log").verdict == "undecided"
    monkeypatch.setattr(limits, "LOGGED_NODES", nodes - 1)
    with pytest.raises(tensordiff.TensorDiffError, match="past the limit"):
        compare("f16.log", "f16.log")


def test_llama_debugs_logits_are_held_against_a_recording():
    assert compare(REFERENCE, REAL / "debug", align=True).verdict == "pass"
    for options in ({}, {"allow_missing": True}):
        report = compare(REFERENCE, REAL / "debug_wrong_rope_base", align=True, **options)
        assert (report.verdict, report.first_divergence.key) == ("fail", "lm_head.output")


def test_llama_debugs_folder_and_its_file_open_as_they_are():
    ids = np.array([1, 17, 5, 40, 23, 9, 31, 12], np.int32)
    saved = {"tokens": ids, "logits": np.fromfile(REAL / "debug/llamacpp-tiny.bin", np.float32)}
    assert compare(saved, REAL / "debug").verdict == "pass"
    assert compare(saved, REAL / "debug/llamacpp-tiny.bin").verdict == "pass"
    assert compare(saved, REAL / "debug_wrong_rope_base").verdict == "fail"


def test_printed_logits_that_are_not_the_saved_ones_are_undecided():
    shutil.copytree(REAL / "debug", "debug")
    shutil.copy(REAL / "debug_wrong_rope_base/llamacpp-tiny.txt", "debug")
    assert compare(REAL / "debug", "debug").verdict == "undecided"
