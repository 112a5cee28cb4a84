"""What programs and stored files rely on. These lists may grow, and must never shrink."""

import dataclasses
import inspect
import json
import re

import jsonschema
import numpy as np
import pytest
from helpers import ROOT, compare, statuses

import tensordiff
from tensordiff._cli.main import cli
from tensordiff._options.keywords import Keywords
from tensordiff._options.options import Options, specs

STORED = ROOT / "tests/version_1"
SELECT = "--attributes --include --exclude --tensors-only --raw --dequantize --consolidate"
FLAGS = {
    "compare": f"""{SELECT} --rtol --atol --exact --int-atol --no-equal-nan --ignore-dtype
        --allow-missing --allow-unexpected --allow-undecided --strict --max-rel-l2 --min-cosine
        --min-top1 --max-kl --structure-only --fail-fast --config --allow-tied
        --rename --rename-expected --auto-pair --known-layouts --write-config --adapter
        --shards --logits --top-k --tokenizer --no-explain
        --align
        --trace --trace-threshold --order --baseline --mask --precision -d --diff --all --sort
        -q --quiet -i --interactive --report --json -j --jobs --scheduler -h""",
    "peek": f"{SELECT} --stats --all --json -i --interactive",
    "hist": f"{SELECT} --out --bins",
    "history": f"{SELECT} --frozen --allow-undecided --all --report --json",
    "fingerprint": f"{SELECT} --out --dtype -j --jobs --scheduler",
    "record": "--inputs --out --optimize",
    "git-diff": "",
}
SIGNATURES = {
    "compare": "expected actual options",
    "load": "path raw dequantize consolidate",
    "record": "model directory include exclude gradients",
    "replay": "model recording out options",
    "compare_models": "expected actual args kwargs gradients options",
    "fingerprint": "value out dtype include exclude dequantize consolidate",
    "dump": "value directory name step format",
    "hist": "source other out bins attributes include exclude raw dequantize",
}


def test_exported_names():
    assert set(tensordiff.__all__) == {
        *SIGNATURES,
        "Entry",
        "Report",
        "Tensor",
        "TensorDiffError",
        "TensorDiffWarning",
    }
    assert tensordiff.testing.__all__ == ["assert_close"]
    plugins = """BoxedTensor Contents Fault Folder FolderReader FormatError Reader Source
        StoredTensor Tensor require"""
    assert tensordiff.plugins.__all__ == plugins.split()
    for name, parameters in SIGNATURES.items():
        assert " ".join(inspect.signature(getattr(tensordiff, name)).parameters) == parameters


def test_flags():
    found = {
        name: {flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"}
        for name, command in cli.commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_every_option_is_a_typed_and_documented_keyword():
    names = {option.name for option in dataclasses.fields(Options) if option.metadata}
    assert set(Keywords.__annotations__) == names | set(specs())
    assert all(f" {name}" in tensordiff.compare.__doc__ for name in names)


def test_a_lazy_tensor_is_an_array():
    tensor = tensordiff.load(STORED / "recording")["0/z.output"]
    assert np.asarray(tensor).dtype.name == "bfloat16"
    assert np.asarray(tensor, np.float64).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert tensor.values(1, 4).tolist() == [1, 2, 3]
    assert tensor.element_type.decode(tensor.read_box((0, 1), (2, 2))).tolist() == [[1, 2], [4, 5]]
    with pytest.raises(ValueError, match="lazy"):
        np.asarray(tensor, copy=False)


def test_a_recording_of_version_1():
    loaded = tensordiff.load(STORED / "recording")
    assert list(loaded)[:2] == ["0/z.output", "a"]
    assert (loaded["0/z.output"].dtype, loaded["0/z.output"].numpy().tolist()) == (
        "bfloat16",
        [[0, 1, 2], [3, 4, 5]],
    )
    plain = [loaded[f"args/{name}"] for name in ("lr", "limit", "betas", "raw", "dtype")]
    assert plain == [0.5, np.inf, [0.9, 1j], b"\1", "torch.int8"]
    assert not loaded.warnings


def stored_comparison():
    padded = np.array([[0, 3], [1, 4], [2, 5.125], [9, 9]])
    actual = {"module.0/z.out": padded, "a1": np.array([1]), "a2": np.array([2])}
    return compare(STORED / "recording", actual, config=STORED / "rules.toml")


def test_a_config_of_version_1():
    assert statuses(stored_comparison()) == {"0/z.output": "close", "a": "equal"}


def fields_in(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(fields_in(child, f"{path}/{name}") for name, child in value.items()))
    return (
        {path}.union(*(fields_in(child, path) for child in value))
        if isinstance(value, list)
        else {path}
    )


def test_a_report_of_version_1():
    stored = json.loads((STORED / "report.json").read_text())
    jsonschema.validate(stored, json.loads((ROOT / "docs/report.schema.json").read_text()))
    assert fields_in(stored) <= fields_in(stored_comparison().to_dict())


def test_a_recording_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "tensordiff.jsonl").write_text('{"format": "tensordiff-recording", "version": 4}\n')
    with pytest.raises(tensordiff.TensorDiffError, match="upgrade"):
        tensordiff.load(tmp_path)


@pytest.mark.parametrize("page", sorted(path.name for path in ROOT.glob("docs/*.md")))
def test_the_manual_links_to_pages_that_exist(page):
    assert f"docs/{page}" in (ROOT / "README.md").read_text()
    for target in re.findall(r"\]\(([^)#]+)", (ROOT / "docs" / page).read_text()):
        assert (ROOT / "docs" / target).exists()


def test_a_recording_and_a_replay_of_version_2():
    folder = ROOT / "tests/recording_2"
    assert list(tensordiff.load(folder / "port"))[:3] == ["input", "0.input", "0.output"]
    report = compare(folder / "replayed", folder / "port", trace=True)
    assert [found.module for found in report.divergences] == ["0"]


def test_a_recording_and_a_replay_of_version_3():
    folder = ROOT / "tests/recording_3"
    assert list(tensordiff.load(folder / "port"))[-2:] == ["output/loc", "output/scale"]
    report = compare(folder / "replayed", folder / "port", trace=True)
    assert [found.module for found in report.divergences] == ["fc"]


def test_the_fields_of_a_history(cli):
    names = [f"step{n}.npy" for n in (1, 2)]
    for number, name in enumerate(names):
        np.save(name, np.full(3, [1, np.nan][number]))
    assert fields_in(cli("history", *names, "--json").json) >= {
        *("/schema_version", "/ok", "/checkpoints", "/warnings"),
        *("/entries/key", "/entries/rel_l2", "/entries/unchanged", "/entries/is_weight"),
        *("/first_anomaly/checkpoint", "/first_anomaly/key", "/first_anomaly/kind"),
        *("/moved_though_frozen", "/still_though_trained"),
    }


@pytest.mark.parametrize("name", ["equal_nan", "explain"])
def test_opposed_keywords_are_an_error(name):
    with pytest.raises(tensordiff.TensorDiffError, match="contradict"):
        compare([1.0], [1.0], **{name: True, f"no_{name}": True})
    assert compare([1.0], [1.0], **{name: False, f"no_{name}": True}).ok
