"""Hugging Face models against the tensors that llama.cpp's converter made of them."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from converted.editing import FILES, HERE, TEXT_ONLY, WITH_A_TOWER, Converted
from helpers import compare, config, kinds

from tensordiff._conventions.gguf.architectures import ARCHITECTURES
from tensordiff._conventions.gguf.names import Step

FLAGS = "--dequantize", "--auto-pair"
LAYER = "model.layers.0"


def against_gguf(source, converted, **options):
    return compare(source, converted, dequantize=True, auto_pair=True, **options)


def judged(model, **options):
    return against_gguf("source", model.save(), **options)


def failures(report):
    return {entry.key: kinds(entry) for entry in report.entries if entry.failed}


def doubts(report):
    return {each.code for each in report.undecided}


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_a_real_conversion_passes(name):
    source, converted = HERE / name.partition(".")[0], HERE / f"{name}.gguf"
    report = against_gguf(source, converted)
    assert report.ok, failures(report)
    assert against_gguf(converted, source).ok


def test_each_known_architecture_has_a_real_conversion():
    readers = (gguf.GGUFReader(HERE / f"{name}.gguf") for name in FILES)
    assert {each.fields["general.architecture"].contents() for each in readers} == {*ARCHITECTURES}


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_every_tensor_of_a_gguf_is_judged(name):
    model = Converted(name)
    model.tensors = {name: -tensor for name, tensor in model.tensors.items()}
    tensors = [entry for entry in judged(model).entries if entry.actual.shape is not None]
    assert all(entry.failed for entry in tensors)
    assert {entry.actual.key for entry in tensors} == set(model.tensors)


def test_the_gguf_package_is_not_asked_for_names(monkeypatch):
    monkeypatch.delattr(gguf, "get_tensor_name_map")
    monkeypatch.delattr(gguf, "MODEL_ARCH_NAMES")
    assert against_gguf(HERE / "qwen3", HERE / "qwen3.gguf").ok


def as_it_is(weight):
    return weight


def squeezed(weight):
    return weight.squeeze()


def swapped(weight):
    return weight.swapaxes(1, 2)


QKVZ, GATE_UP = "linear_attn.in_proj_qkvz.weight", "experts.gate_up_proj"
# For each step: models, their GGUF's tensor, the source's, and what a converter that lacks the
# step would make of it.
WITHOUT_A_STEP = {
    Step.INTERLEAVE_QUERIES: [
        (name, "attn_q.weight", "q_proj.weight", as_it_is)
        for name in ("llama", "granite", "granitemoe", "smollm3", "ministral3", "olmo")
    ]
    + [("llama-linear", "attn_q.bias", "q_proj.bias", as_it_is)],
    Step.INTERLEAVE_KEYS: [
        (name, "attn_k.weight", "k_proj.weight", as_it_is) for name in ("mixtral", "olmo")
    ],
    Step.HALVES_FOR_SECTIONS: [("glm4v", "attn_q.weight", "q_proj.weight", as_it_is)],
    Step.PLUS_1: [
        (name, "attn_norm.weight", f"{LAYER}.input_layernorm.weight", as_it_is)
        for name in ("gemma", "gemma2", "gemma3_text", "qwen3_next", "qwen3_5_text")
    ],
    Step.MINUS_EXP: [(name, "ssm_a", "A_log", as_it_is) for name in ("mamba", "qwen3_next")],
    Step.TRANSPOSE: [
        ("gpt2", "attn_output.weight", "attn.c_proj.weight", as_it_is),
        ("gpt_oss", "ffn_down_exps.weight", "experts.down_proj", as_it_is),
        ("llama4_text", "ffn_down_exps.weight", "experts.down_proj", as_it_is),
        ("deepseek_v2", "attn_k_b.weight", "kv_b_proj.weight", lambda w: w.reshape(4, 7, 6)[:, :4]),
    ],
    Step.SQUEEZE: [
        ("mamba", "ssm_conv1d.weight", "conv1d.weight", as_it_is),
        ("lfm2", "shortconv.conv.weight", "conv.conv.weight", as_it_is),
    ],
    Step.AS_A_COLUMN: [("mamba2", "ssm_d", "mixer.D", as_it_is)],
    Step.BY_GROUP: [("mamba2", "ssm_norm.weight", "mixer.norm.weight", as_it_is)],
    Step.QKV_APART: [
        ("bloom", "attn_qkv.weight", "query_key_value.weight", as_it_is),
        ("gpt_neox", "attn_qkv.bias", "query_key_value.bias", as_it_is),
    ],
    Step.WITHOUT_PADDING_POSITIONS: [
        ("roberta", "position_embd.weight", "position_embeddings.weight", lambda w: w[:-1])
    ],
    Step.FIRST_HALF: [
        ("llama4_text", "ffn_gate_exps.weight", GATE_UP, lambda w: swapped(w)[:, ::2])
    ],
    Step.SECOND_HALF: [
        ("granitemoe", "ffn_up_exps.weight", "input_linear.weight", lambda w: w[:, :16])
    ],
    Step.EVEN_ROWS: [("gpt_oss", "ffn_gate_exps.weight", GATE_UP, lambda w: swapped(w)[:, :16])],
    Step.ODD_ROWS: [("gpt_oss", "ffn_up_exps.bias", f"{GATE_UP}_bias", lambda w: w[:, 16:])],
    Step.LATENT_KEYS: [
        (
            "deepseek_v2",
            "attn_k_b.weight",
            "kv_b_proj.weight",
            lambda w: swapped(w[:16].reshape(4, 4, 6)),
        )
    ],
    Step.LATENT_VALUES: [
        ("deepseek_v2", "attn_v_b.weight", "kv_b_proj.weight", lambda w: w[16:].reshape(4, 3, 6))
    ],
    Step.QKV_OF_QKVZ: [("qwen3_next", "attn_qkv.weight", QKVZ, lambda w: w[:20])],
    Step.Z_OF_QKVZ: [("qwen3_next", "attn_gate.weight", QKVZ, lambda w: w[20:])],
    Step.TILE_VALUE_ROWS: [
        ("qwen3_5_moe_text", "attn_gate.weight", "in_proj_z.weight", as_it_is),
        ("qwen3_5_moe_text", "ssm_a", "A_log", lambda w: -np.exp(w)),
    ],
    Step.TILE_VALUE_COLUMNS: [("qwen3_5_text", "ssm_out.weight", "out_proj.weight", as_it_is)],
    Step.TILE_VALUES_OF_QKV: [
        ("qwen3_5_text", "ssm_conv1d.weight", "conv1d.weight", squeezed),
        ("qwen3_5_moe_text", "attn_qkv.weight", "in_proj_qkv.weight", as_it_is),
    ],
}


@pytest.mark.parametrize("step", Step, ids=lambda step: step.name)
def test_a_file_without_a_required_transform_fails(step):
    for name, tensor, ending, naively in WITHOUT_A_STEP[step]:
        model = Converted(name)
        place = tensor if tensor in model.tensors else f"blk.0.{tensor}"
        assert place in model.tensors
        model.tensors[place] = naively(model.weight(ending))
        (key,) = failures(judged(model))
        assert ending in key, name


@pytest.mark.parametrize(("name", "tensor"), [("gemma4_text", "attn"), ("qwen3_next", "ssm")])
def test_a_transform_that_is_not_required_fails(name, tensor):
    model = Converted(name)
    model.tensors[f"blk.0.{tensor}_norm.weight"] += 1
    assert len(failures(judged(model))) == 1


def test_a_transform_whose_sizes_are_not_given_is_undecided():
    model = Converted("llama-linear")
    Path("source/config.json").unlink()
    assert judged(model).ok
    del model.fields["llama.attention.head_count"]
    report = judged(model)
    assert (report.verdict, doubts(report)) == ("undecided", {"unknown_conversion"})


def test_a_rename_does_not_excuse_a_transform():
    model, name, key = (
        Converted("mistral"),
        "blk.0.attn_q.weight",
        f"{LAYER}.self_attn.q_proj.weight",
    )
    for sound in (True, False):
        if not sound:
            model.tensors[name] = model.weight(key)
        assert judged(model, rename=[f"{name}=>{key}"]).ok == sound
        assert against_gguf("model.gguf", "source", rename=[f"{key}=>{name}"]).ok == sound


def test_gate_and_up_swapped():
    model = Converted("qwen2")
    gate, up = "blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"
    model.tensors |= {gate: model.tensors[up], up: model.tensors[gate]}
    assert failures(judged(model)) == {
        f"{LAYER}.mlp.{role}_proj.weight": ["swapped"] for role in ("gate", "up")
    }


def test_experts_in_the_wrong_order_lost_or_added():
    model, name = Converted("qwen3_moe"), "blk.0.ffn_down_exps.weight"
    experts, keys = (
        model.tensors[name],
        [f"{LAYER}.mlp.experts.{n}.down_proj.weight" for n in (1, 2)],
    )
    model.tensors[name] = experts[[0, 2, 1]]
    assert failures(judged(model)) == {key: ["swapped"] for key in keys}
    model.tensors[name] = experts[:2]
    assert list(failures(judged(model))) == keys[1:]
    model.tensors[name] = experts[[0, 1, 2, 2]]
    assert list(failures(judged(model))) == [f"{name}[3]"]


def test_a_merged_tensor_with_more_rows_than_its_parts_fails():
    model, name = Converted("qwen3_5_text"), "blk.0.ssm_beta_alpha.weight"
    model.tensors[name] = np.vstack([model.tensors[name], np.ones((1, 16), "f2")])
    assert name in failures(judged(model))


def test_latent_attention_may_be_whole_as_older_converters_wrote_it():
    model = Converted("deepseek_v2")
    del model.tensors["blk.0.attn_k_b.weight"], model.tensors["blk.0.attn_v_b.weight"]
    del model.fields["deepseek2.attention.key_length_mla"]
    model.fields["deepseek2.attention.head_count_kv"] = 4
    assert judged(model).verdict == "fail"
    model.tensors["blk.0.attn_kv_b.weight"] = model.weight("kv_b_proj.weight")
    assert judged(model).ok


def test_a_misnamed_tensor_is_not_paired_by_content():
    model = Converted("qwen2")
    model.tensors["blk.0.ffn_upper.weight"] = model.tensors.pop("blk.0.ffn_up.weight")
    assert set(failures(judged(model))) == {"blk.0.ffn_upper.weight", f"{LAYER}.mlp.up_proj.weight"}


def test_an_unknown_name_fails_if_it_is_lost_and_is_undecided_if_it_may_be_there():
    model = Converted("qwen2")
    model.save_weights(model.weights | {f"{LAYER}.new.weight": np.arange(4.0, dtype="f4")})
    assert list(failures(judged(model))) == [f"{LAYER}.new.weight"]
    model.tensors["blk.0.new.weight"] = np.arange(4.0, dtype="f4")
    assert judged(model).verdict == "undecided"
    assert judged(model, exclude=["*new*"]).ok


@pytest.mark.parametrize("has_a_config", [True, False])
def test_an_unknown_architecture_is_undecided(cli, has_a_config):
    model = Converted("qwen3")
    model.rename_architecture("newer")
    if not has_a_config:
        for path in Path("source").glob("*.json"):
            path.unlink()
    outcome = cli("compare", "source", model.save(), *FLAGS)
    assert outcome.code == 3 and "the architecture 'newer'" in outcome.words


def test_a_side_without_a_head_must_have_it_in_its_embedding():
    model = Converted("qwen2")
    head = model.tensors.pop("output.weight")
    assert list(failures(judged(model))) == ["lm_head.weight"]
    tied = model.weights | {"lm_head.weight": model.weights["model.embed_tokens.weight"]}
    model.save_weights(tied)
    assert judged(model).ok

    del tied["lm_head.weight"]
    model.save_weights(tied)
    model.tensors["output.weight"] = model.tensors["token_embd.weight"]
    assert list(failures(judged(model))) == ["output.weight"]  # the config says that it is untied
    model.configure(tie_word_embeddings=True)
    assert judged(model).ok
    model.tensors["output.weight"] = head
    assert judged(model).verdict == "fail"


@pytest.mark.parametrize(("name", "rows", "passes"), [
    ("gemma3_text", 14, True), ("gemma3_text", 13, False), ("gemma2", 15, False)
])  # fmt: skip
def test_only_gemma_3_may_lose_rows_and_only_those_of_no_token(name, rows, passes):
    model = Converted(name)
    model.tensors["token_embd.weight"] = model.tensors["token_embd.weight"][:rows]
    assert judged(model).ok == passes


def test_a_draft_layer_is_required_only_of_a_file_that_counts_it():
    model = Converted("glm4_moe")
    model.tensors = {name: each for name, each in model.tensors.items() if "blk.1." not in name}
    assert judged(model).verdict == "fail"
    del model.fields["glm4moe.nextn_predict_layers"]
    model.fields["glm4moe.block_count"] = 1
    assert judged(model).ok
    model.configure(num_nextn_predict_layers=0)
    assert judged(model).verdict == "fail"


def test_the_pooler_is_required_where_a_classifier_reads_it():
    model, classifier = Converted("bert"), np.ones((1, 16), "f4")
    model.save_weights(model.weights | {"classifier.weight": classifier})
    model.tensors["cls.output.weight"] = classifier
    assert set(failures(judged(model))) == {"pooler.dense.weight", "pooler.dense.bias"}


def test_a_float16_source_is_transformed_in_float16():
    model = Converted("gemma")
    halves = {key: weight.half() for key, weight in model.weights.items()}
    model.save_weights(halves)
    model.tensors["output_norm.weight"] = (halves["model.norm.weight"] + 1).float().numpy()
    assert judged(model).ok


@pytest.mark.parametrize("name", WITH_A_TOWER)
def test_a_tower_is_undecided_until_the_advice_is_followed(cli, name):
    model = Converted(name)
    command = "compare", "source", model.save(), *FLAGS
    report = cli(*command, "--json").json
    assert {each["code"] for each in report["undecided"]} == {"in_another_file"}
    (advice,) = report["suggestions"]
    assert cli(*command, *advice["args"]).code == 0
    del model.tensors["blk.0.ffn_down.weight"]
    model.save()
    assert cli(*command).code == cli(*command, *advice["args"]).code == 1


def test_a_tower_within_the_file_is_not_said_to_be_elsewhere():
    model = Converted("gemma3")
    model.tensors["v.post_ln.weight"] = np.ones(16, "f4")
    report = judged(model)
    assert (report.verdict, doubts(report)) == ("undecided", {"unknown_conversion"})


def test_a_rule_also_excuses_a_tower():
    rules = config('[[rule]]\nmatch = "model.visual.*"\nignore = true')
    assert judged(Converted("qwen3_vl"), config=rules).ok


def test_a_folder_with_a_model_and_its_projector(cli):
    model, projector = Converted("gemma3"), Converted("gemma3")
    projector.architecture, projector.fields = "clip", {}
    projector.tensors = {"v.post_ln.weight": np.ones(4, "f4")}
    Path("both").mkdir()
    model.save("both/model.gguf"), projector.save("both/mmproj.gguf")
    command = "compare", "source", "both", *FLAGS
    (advice,) = cli(*command, "--json").json["suggestions"]
    assert (cli(*command).code, cli(*command, *advice["args"]).code) == (3, 0)
    shutil.copy("both/model.gguf", "both/again.gguf")
    assert "one file at a time" in cli(*command).words
