"""What `record model.gguf` does around llama.cpp. None of it needs a build of that."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import save_npz

from tensordiff._capture.record import llama_cpp
from tensordiff._capture.record.ggml import logical, precision_of
from tensordiff._loading.load import load_dump

IDS = np.array([[1, 5, 7]])


@pytest.fixture
def record(cli):
    def run(inputs, *flags, model="model.gguf"):
        Path(model).write_bytes(b"GGUF")
        return cli("record", model, "--inputs", save_npz(inputs, "in.npz"), "--out", "run", *flags)

    return run


def install(monkeypatch, spec):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: spec if name == "llama_cpp" else find(name, *a),
    )


@pytest.mark.parametrize(
    "inputs",
    [
        {"input_ids": IDS},
        {"tokens": IDS[0].astype(np.uint16)},
        {"input_ids": IDS, "attention_mask": np.ones_like(IDS)},
    ],
)
def test_one_sequence_is_taken(inputs):
    assert llama_cpp.token_ids(load_dump(str(save_npz(inputs, "in.npz")))) == [1, 5, 7]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"a": IDS, "b": IDS}, "lacks the input input_ids"),
        ({"attention_mask": IDS}, "lacks the input input_ids"),
        ({"input_ids": IDS, "position_ids": IDS}, "takes no position_ids"),
        ({"input_ids": IDS[:, :0]}, "is empty"),
        ({"input_ids": IDS / 2}, "must be integers"),
        ({"input_ids": IDS.repeat(2, 0)}, "has 2 sequences"),
        ({"input_ids": IDS[None]}, "[T] or [1, T]"),
        ({"input_ids": IDS, "attention_mask": np.array([[1, 1, 0]])}, "marks padding"),
        ({"input_ids": IDS, "attention_mask": np.array([[1, 1]])}, "has the shape [1, 2]"),
    ],
)
def test_other_inputs_are_refused(record, inputs, words):
    outcome = record(inputs)
    assert outcome.code == 2 and words in " ".join(outcome.err.split())
    assert not Path("run").exists()


@pytest.mark.parametrize("model", ["model.gguf", "sha256-0f3a"])
def test_optimize_is_for_onnx(record, model):
    outcome = record({"input_ids": IDS}, "--optimize", model=model)
    assert outcome.code == 2 and "--optimize is for ONNX" in outcome.err


def test_the_missing_extra_is_named(record, monkeypatch):
    install(monkeypatch, None)
    outcome = record({"input_ids": IDS})
    assert outcome.code == 2 and "pip install llama-cpp-python (the 'llama' extra" in outcome.err


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("os.write(2, b'GGML_ASSERT(n) failed'); os._exit(134)", "run it: GGML_ASSERT(n) failed"),
        ("os._exit(9)", "it ended with the status 9"),
        (
            "os.write(2, b'bad magic\\n'); Path(sys.argv[1]).write_text('{\"cannot\": \"load\"}')",
            "llama.cpp cannot load it: bad magic",
        ),
    ],
)
def test_the_engine_s_failure_is_trouble_with_its_reason(record, monkeypatch, program, words):
    install(monkeypatch, object())
    program = f"import os, sys; from pathlib import Path; {program}"
    monkeypatch.setattr(llama_cpp, "_RUNNER", [sys.executable, "-c", program])
    outcome = record({"input_ids": IDS})
    assert outcome.code == 2 and words in outcome.err


@pytest.mark.parametrize(
    "view",
    [lambda a: a, lambda a: a.transpose(1, 0, 2), lambda a: a[:, :, :2], lambda a: a[:, :1]],
)
def test_a_view_is_read_by_its_strides(view):
    whole = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    part = view(whole)
    sizes, strides = [*part.shape[::-1], 1], [*part.strides[::-1], whole.nbytes]
    read = logical(whole.reshape(-1).view(np.uint8), "f16", sizes, strides)
    np.testing.assert_array_equal(read, part, strict=True)
    assert read.flags.c_contiguous


def test_a_scalar_keeps_one_axis():
    assert logical(np.zeros(4, np.uint8), "i32", [1] * 4, [4] * 4).shape == (1,)


@pytest.mark.parametrize(
    ("types", "name"),
    [
        ("f32 i32 i8", None),
        ("f32 f16", "float16"),
        ("f16 bf16", "bfloat16"),
        ("f8_e4m3", "float8"),
        ("q8_0 f16", "int8"),
        ("q6_K", "int6"),
        ("q5_0 q8_0", "int5"),
        *((kind, "int4") for kind in ("q4_K", "iq4_nl", "mxfp4", "nvfp4")),
        ("iq3_xxs", "int3"),
        *((kind, "int2") for kind in ("q2_K", "iq1_s", "tq1_0")),
    ],
)
def test_ggml_s_types_give_the_precision(types, name):
    assert precision_of(types.split()) == name
