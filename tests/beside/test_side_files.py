"""What differs beside the weights fails, unless it is harmless."""

import json
from pathlib import Path

import pytest
import safetensors.numpy
import torch
from helpers import (
    compare,
    config,
    placed,
    random,
    save_indexed,
    save_npz,
    save_safetensors,
    statuses,
)

WEIGHTS = {"w": random(3)}


def folders(expected, actual):
    for side, files in (("a", expected), ("b", actual)):
        save_safetensors(WEIGHTS, f"{side}/model.safetensors")
        for name, content in files.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            Path(placed(f"{side}/{name}")).write_bytes(data)
    return "a", "b"


def configs(expected, actual, name="config.json"):
    return folders({name: expected}, {name: actual})


@pytest.mark.parametrize(
    ("expected", "actual", "status"),
    [
        (
            {"c.json": b'{"a":1,"b":[NaN]}'},
            {"c.json": b'\xef\xbb\xbf{"b": [NaN],\r\n "a": 1.0}'},
            "equal",
        ),
        ({"c.json": b'{"a":1,"a":2}'}, {"c.json": b'{"a":3,"a":2}'}, "different"),
        ({"c.json": b"[1]"}, {"c.json": b"[1"}, "different"),
        ({"c.json": [[1]]}, {"c.json": [[True]]}, "different"),
        ({"sub/merges.txt": b"a b"}, {"sub/merges.txt": b"a c"}, "different"),
        ({".hidden/outputs": b"1"}, {".hidden/outputs": b"2"}, "different"),
        ({"large": bytes(1 << 22) + b"1"}, {"large": bytes(1 << 22) + b"2"}, "different"),
        ({"config.json": {"n": 1}}, {}, "missing"),
        ({}, {"vocab.txt": b"a"}, "unexpected"),
    ],
    ids=range(9),
)
def test_whatever_is_not_equal_fails(cli, expected, actual, status):
    paths, fails = folders(expected, actual), status != "equal"
    report = compare(*paths, allow_missing=True, allow_unexpected=True)
    assert (report.ok, report.side_files[0].status) == (not fails, status)
    assert cli("compare", *paths, "--report", "junit=out.xml").code == fails
    assert ("<failure" in Path("out.xml").read_text()) == fails
    excluded = compare(*paths, strict=True, exclude=list(expected | actual))
    assert (excluded.ok, excluded.warnings) == (True, ())


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ({"README.md": b"a", "LICENSE": b"a"}, {"README.md": b"b", "train.log": b"b"}),
        (
            {"config.json": {"transformers_version": "4.1"}},
            {"config.json": {"transformers_version": "5.0"}},
        ),
        (
            {"config.json": {"_name_or_path": "a", "use_cache": True}},
            {"config.json": {"use_cache": False}},
        ),
    ],
)
def test_harmless_things_take_one_line_and_fail_only_under_strict(cli, expected, actual):
    shown = cli("compare", *folders(expected, actual))
    assert (shown.code, shown.out.count("Harmless"), "Side files" in shown.out) == (0, 1, False)
    assert cli("compare", "a", "b", "--strict").code == 1


def test_a_config_that_is_no_json_is_named():
    (warning,) = compare(*configs({"n": 1}, b'{"n": 1,}')).warnings
    assert warning.startswith("b/config.json: its bytes were compared, since its JSON is not valid")


def test_git_and_caches_are_not_entered():
    assert compare(*folders({".git/HEAD": b"a"}, {".cache/x.lock": b"b"})).ok


def test_a_trainer_s_paths_are_harmless_and_its_rate_is_not():
    folders({}, {})
    for rate, passes in ((1e-3, True), (2e-3, False)):
        torch.save(
            {"output_dir": "a", "run_name": "a", "learning_rate": 1e-3}, "a/training_args.bin"
        )
        torch.save(
            {"output_dir": "b", "run_name": "b", "learning_rate": rate}, "b/training_args.bin"
        )
        assert compare("a", "b").ok == passes


OLD, NEW = {"transformers_version": "4.40.0"}, {"transformers_version": "5.1.0"}
HEADS = {"hidden_size": 64, "num_attention_heads": 4}


def rope(theta, kind="default", **more):
    return {"rope_parameters": {"rope_theta": theta, "rope_type": kind, **more}}


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        ({"rope_theta": 5e5, "rope_scaling": None}, rope(5e5), True),
        ({"rope_theta": 5e5}, rope(1e4), False),
        (
            {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}},
            rope(5e5, "linear", factor=2),
            True,
        ),
        ({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}}, rope(5e5), False),
        ({"rope_theta": 5e5}, {}, False),
        ({"sliding_window": None}, {}, True),
        ({"sliding_window": 4096}, {}, False),
        ({"sliding_window": 4096}, {"sliding_window": None}, False),
        (HEADS, HEADS | {"head_dim": 16, "mlp_bias": False}, True),
        (HEADS, HEADS | {"head_dim": 32}, False),
        ({"torch_dtype": "float32"}, {"dtype": "float32"}, True),
        ({"torch_dtype": "float32"}, {"dtype": "bfloat16"}, False),
        ({"of_this_model": 1}, {"of_this_model": 2}, False),
        ({"text_config": {"rms_norm_eps": 1e-5}}, {"text_config": {"rms_norm_eps": 1e-6}}, False),
    ],
)
def test_a_config_is_compared_by_meaning(old, new, passes):
    paths = configs(OLD | old, NEW | new)
    assert compare(*paths).ok == compare(*paths[::-1]).ok == passes


@pytest.mark.parametrize("stamps", [(OLD, NEW), (NEW, OLD), (NEW, NEW), (NEW, {})])
@pytest.mark.parametrize(
    ("kind", "value", "is_its_default"),
    [
        ("gpt_neox", {"use_parallel_residual": True}, True),
        ("gpt_neox", {"use_parallel_residual": False}, False),
        ("llama", {"rms_norm_eps": 1e-6}, True),
        ("llama", {"rms_norm_eps": 1e-5}, False),
        ("llama", {"hidden_act": "relu"}, False),
        ("mixtral", {"rope_theta": 1e6}, True),
        ("mixtral", {"rope_theta": 1e4}, False),
    ],
)
def test_a_value_on_one_side_must_be_the_model_s_default(stamps, kind, value, is_its_default):
    first, second = (stamp | {"model_type": kind} for stamp in stamps)
    assert compare(*configs(first | value, second)).ok == is_its_default


@pytest.mark.parametrize(
    ("name", "old", "new", "passes"),
    [
        ("scheduler_config.json", {}, {"of_a_later_release": 3}, True),
        ("scheduler_config.json", {"clip_sample": False}, {}, False),
        ("generation_config.json", {}, {"max_length": 10}, False),
        ("generation_config.json", {"bad_words_ids": [[5]]}, {}, False),
        ("tokenizer_config.json", {}, {"padding_side": "right"}, True),
        ("tokenizer_config.json", {}, {"padding_side": "left"}, False),
        (
            "adapter_config.json",
            {"target_modules": ["q", "v"]},
            {"target_modules": ["v", "q"]},
            True,
        ),
        (
            "adapter_config.json",
            {"base_model_name_or_path": "/a/b"},
            {"base_model_name_or_path": "c/d"},
            True,
        ),
        (
            "adapter_config.json",
            {"base_model_name_or_path": "a/b"},
            {"base_model_name_or_path": "c/d"},
            False,
        ),
        ("modules.json", {"path": "1_Pooling"}, {"path": "1_Cls"}, False),
    ],
)
def test_other_configs_saved_by_a_newer_release(name, old, new, passes):
    assert compare(*configs(OLD | old, NEW | new, name)).ok == passes


@pytest.mark.parametrize(
    ("name", "contents", "passes"),
    [
        ("added_tokens.json", {"<pad>": 7}, True),
        ("added_tokens.json", {"hello": 8}, False),
        ("generation_config.json", {"eos_token_id": 2, "top_k": 50}, True),
        ("generation_config.json", {"eos_token_id": 0}, False),
        ("system_prompt.md", b"text", False),
    ],
)
def test_a_new_file_passes_only_if_its_values_were_there(name, contents, passes):
    files = {
        "config.json": {"eos_token_id": 2},
        "tokenizer.json": {"added_tokens": [{"id": 7, "content": "<pad>"}]},
    }
    assert compare(*folders(files, files | {name: contents})).ok == passes


def test_merges_have_two_spellings():
    def tokenizer(*merges):
        return {"model": {"merges": merges}}

    assert compare(*configs(tokenizer("a b"), tokenizer(["a", "b"]), "tokenizer.json")).ok
    assert not compare(*configs(tokenizer("a b"), tokenizer(["a", "c"]), "tokenizer.json")).ok


def test_every_changed_setting_is_shown(cli):
    names = [f"setting_{number}" for number in range(30)]
    shown = cli("compare", *configs(dict.fromkeys(names, 1), dict.fromkeys(names, 2)))
    assert all(name in shown.out for name in names)


def test_one_key_can_be_excluded_or_ruled():
    paths = configs({"eps": 1e-5, "n": 1}, {"eps": 1.01e-5, "n": 1})
    assert compare(*paths, exclude="config.json/eps").ok
    assert not compare(*paths, exclude="config.json/n").ok
    assert not compare(*paths, rtol=0.1).ok
    assert compare(*paths, config=config('[[rule]]\nmatch = "config.json/eps"\nrtol = 0.1')).ok


def test_a_flag_accepts_the_change_that_it_asks_for():
    source, quantized = (
        {"dtype": "float32", "n": 1},
        {"dtype": "float16"},
    )
    assert compare(*configs(source, quantized | {"n": 1}), dequantize=True).ok
    assert not compare("a", "b").ok
    assert not compare(*configs(source, quantized | {"n": 2}), dequantize=True).ok


def test_an_export_in_another_layout_needs_no_config():
    folders({"config.json": {"n": 1}}, {})
    save_npz(WEIGHTS, "export/model.npz")
    assert [compare("a", actual).ok for actual in ("export", "b/model.safetensors", "b")] == [
        True,
        True,
        False,
    ]


def test_two_json_files_are_plain_values():
    configs({"lr": 0.1, "x": {"y": [1]}}, {"x": {"y": [1]}, "lr": 0.2}, "c.json")
    assert statuses(compare("a/c.json", "b/c.json")) == {"lr": "different", "x/y": "equal"}


@pytest.mark.parametrize(
    ("expected", "actual", "passes"),
    [
        ({"lora_alpha": "8"}, {"lora_alpha": "16"}, False),
        ({"lora_alpha": "8"}, None, False),
        ({"format": "pt"}, None, True),
    ],
)
def test_metadata(expected, actual, passes):
    for name, metadata in (("a", expected), ("b", actual)):
        safetensors.numpy.save_file(WEIGHTS, f"{name}.safetensors", metadata)
    paths = "a.safetensors", "b.safetensors"
    assert (compare(*paths).ok, compare(*paths, strict=True).ok) == (passes, False)
    assert compare(*paths, exclude="__metadata__/*").ok


@pytest.mark.parametrize("listed", [["v", "w"], ["w"]])
def test_an_index_that_omits_a_key_is_no_pass(listed):
    weights = WEIGHTS | {"v": random(2)}
    save_safetensors(weights, "a/part.safetensors")
    index = {"weight_map": dict.fromkeys(listed, "part.safetensors")}
    Path("a/model.safetensors.index.json").write_text(json.dumps(index))
    assert compare(weights, "a").ok == (len(listed) == 2)


@pytest.mark.parametrize("lost", [False, True])
def test_a_rank_that_lacks_what_its_peer_has_but_not_a_tied_embedding(lost):
    whole = {f"{stage}.{name}": random(4) for stage in (0, 1) for name in "abc"}
    whole["tied"] = random(4)
    for rank in (0, 1):
        for stage in (0, 1):
            own = {key: value for key, value in whole.items() if key[0] in (str(stage), "t")}
            if lost and rank == stage == 1:
                del own["1.c"]
            save_npz(own, f"run/mp_rank_{rank}_{stage}/model.npz")
    assert compare(whole, "run", shards="mp_rank_*").verdict == ("undecided" if lost else "pass")


def test_new_shards_are_another_layout_but_a_config_that_they_have_must_agree():
    folders({"config.json": {"n": 1}}, {})
    save_indexed(WEIGHTS, "shards", save_safetensors, "model.safetensors")
    assert compare("a", "shards").ok
    Path("shards/config.json").write_text('{"n": 2}')
    assert not compare("a", "shards").ok
