"""A GGUF's fields and vocabulary against its source's config and tokenizer."""

import json
from pathlib import Path

import numpy as np
import pytest
from converted.editing import TEXT_ONLY, Converted
from helpers import compare

import tensordiff

TOKENS, EOS = "tokenizer.ggml.tokens", "tokenizer.ggml.eos_token_id"
KNOWN_OR_NOT = pytest.mark.parametrize("is_known", [True, False])


def judged(model, auto_pair=True):
    return compare("source", model.save(), dequantize=True, auto_pair=auto_pair)


def failed(model):
    return [
        entry.key.removeprefix(f"{model.architecture}.")
        for entry in judged(model).entries
        if entry.failed
    ]


def opened(name, is_known=True):
    model = Converted(name)
    if not is_known:
        model.rename_architecture("newer")
    assert not failed(model)
    return model


# Sizes that the tensors' shapes show; then, by architecture, those and what llama.cpp ignores.
NOT_IN_A_CONFIG = {
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "embedding_length_per_layer_input",
    "ssm.inner_size",
}
ALSO_NOT = {
    "bloom": {"context_length"},
    "command-r": {"rope.scaling.type"},
    "cohere2": {"rope.scaling.type"},
    "deepseek2": {"attention.key_length", "attention.key_length_mla", "attention.value_length"},
    "mamba": {"context_length", "attention.head_count"},
    "mamba2": {"context_length", "attention.head_count"},
    "phi3": {"attention.sliding_window"},
}


def another(value):
    if isinstance(value, list):
        return [another(each) for each in value]
    return {bool: lambda: not value, str: lambda: "other"}.get(type(value), lambda: value * 2 + 1)()


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_every_field_that_the_config_gives_is_judged(name):
    model = Converted(name)
    own = [key for key in model.fields if key.startswith(f"{model.architecture}.")]
    model.fields |= {key: another(model.fields[key]) for key in own}
    passing = {key.removeprefix(f"{model.architecture}.") for key in own} - set(failed(model))
    assert passing - NOT_IN_A_CONFIG == ALSO_NOT.get(model.architecture, set())


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("llama", "rope.freq_base"),
        ("llama", "attention.head_count_kv"),
        ("llama", "attention.layer_norm_rms_epsilon"),
        ("llama", "context_length"),
        ("qwen2", "rope.scaling.type"),
        ("qwen2", "rope.scaling.original_context_length"),
        ("gemma2", "attention.sliding_window"),
        ("gemma3_text", "attention.sliding_window"),
        ("granite", "attention.scale"),
        ("granite", "residual_scale"),
        ("deepseek_v3", "expert_weights_norm"),
        ("phi3", "rope.scaling.attn_factor"),
        ("bert", "attention.causal"),
        ("phi", "rope.dimension_count"),
    ],
)
def test_a_lost_field_fails(name, field):
    model = opened(name)
    del model.fields[f"{model.architecture}.{field}"]
    assert failed(model) == [field]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("qwen2", "rope.freq_base"),
        ("llama-linear", "rope.scaling.type"),
        ("gemma2", "attn_logit_softcapping"),
    ],
)
def test_a_field_may_be_absent_where_llama_cpp_takes_the_right_value(name, field):
    model = Converted(name)
    del model.fields[f"{model.architecture}.{field}"]
    assert judged(model).ok


@KNOWN_OR_NOT
def test_rope_scaling_that_is_lost_turned_off_or_added(is_known):
    model = opened("llama-linear", is_known)
    kind, factor = (f"{model.architecture}.rope.scaling.{name}" for name in ("type", "factor"))
    model.fields[kind] = "none"
    assert failed(model) == ["rope.scaling.type"]
    del model.fields[kind], model.fields[factor]
    assert failed(model) == ["rope.scaling.factor"]
    model.configure(rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert not failed(model)
    model.fields[factor] = 2.0
    assert failed(model) == ["rope.scaling.factor"]


@KNOWN_OR_NOT
@pytest.mark.parametrize(
    ("name", "tensor"),
    [("llama", "rope_freqs"), ("gemma4_text", "rope_freqs"), ("phi3", "rope_factors_long")],
)
def test_rope_scaling_that_is_held_as_a_tensor(name, tensor, is_known):
    model, key = opened(name, is_known), f"{tensor}.weight"
    model.tensors[key] = np.ones_like(model.tensors[key])
    assert failed(model) == [key]
    del model.tensors[key]
    assert failed(model) == [key]


@KNOWN_OR_NOT
def test_another_window_or_end_token(is_known):
    model = opened("gemma3_text", is_known)
    model.fields |= {f"{model.architecture}.attention.sliding_window": 513, EOS: 0}
    assert set(failed(model)) == {"attention.sliding_window", EOS}


def test_a_window_that_llama_cpp_lacks_is_told():
    model = Converted("mistral")
    report = judged(model)
    assert report.ok and any("past 4,096 tokens" in text for text in report.warnings)
    model.configure(sliding_window=None)
    assert not any("window" in text for text in judged(model).warnings)


def test_configs_as_transformers_4_wrote_them():
    model = Converted("qwen2")
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    model.configure(without=["rope_parameters"], rope_theta=10_000, rope_scaling=scaling)
    assert judged(model).ok
    model.configure(rope_theta=500)
    assert failed(model) == ["rope.freq_base"]

    model = Converted("gemma3_text")
    model.configure(without=["rope_parameters", "rms_norm_eps", "layer_types"], rope_scaling=None)
    assert judged(model).ok
    model.configure(rope_local_base_freq=20_000, rope_scaling={"rope_type": "linear", "factor": 8})
    assert failed(model) == ["rope.freq_base_swa", "rope.scaling.factor"]


@pytest.mark.parametrize("rope", [{"factor": "8"}, {"partial_rotary_factor": "half"}])
def test_a_config_with_a_wrong_type_is_named(rope):
    model = Converted("llama")
    model.configure(rope_parameters={"rope_type": "llama3"} | rope)
    with pytest.raises(tensordiff.TensorDiffError, match=r"config\.json"):
        judged(model)


def test_fields_are_checked_when_the_tensors_are_paired_by_hand():
    model = Converted("qwen3")
    model.rename_architecture("newer")
    model.save_weights(model.tensors)
    assert judged(model, auto_pair=False).ok
    model.fields["newer.rope.freq_base"] = 5.0
    assert judged(model, auto_pair=False).verdict == "fail"


def test_the_pooling_of_a_sentence_transformer():
    model = Converted("bert")
    Path("source/modules.json").write_text("[]")
    Path("source/1_Pooling").mkdir()
    model.configure("1_Pooling/config.json", pooling_mode_mean_tokens=True)
    assert failed(model) == ["pooling_type"]
    model.fields["bert.pooling_type"] = 1
    assert judged(model).ok


def test_any_end_token_that_the_source_names_will_do():
    model = Converted("llama")
    model.fields[EOS] = 13
    assert failed(model) == [EOS]
    model.configure("generation_config.json", eos_token_id=[2, 13])
    assert judged(model).ok
    del model.fields[EOS]
    assert failed(model) == [EOS]


@KNOWN_OR_NOT
@pytest.mark.parametrize("name", ["llama", "mistral", "bert", "gemma4_text"])
def test_another_vocabulary(name, is_known):
    model = opened(name, is_known)
    tokens = model.fields[TOKENS]
    for changed in (
        [*tokens[:5], tokens[6], tokens[5], *tokens[7:]],
        [token.replace("<turn>", "[PAD13]") for token in tokens],
        tokens[:12],
    ):
        model.fields[TOKENS] = changed
        assert failed(model) == [TOKENS]
    del model.fields[TOKENS]
    assert TOKENS in failed(model)


@pytest.mark.parametrize("is_joined", [True, False])
def test_many_merges_in_either_spelling(is_joined):
    model, path = Converted("llama"), Path("source/tokenizer.json")
    pairs = [[f'"{number}],', "\\"] for number in range(5000)]
    joined = model.fields["tokenizer.ggml.merges"] = [" ".join(pair) for pair in pairs]
    document = json.loads(path.read_text(encoding="utf-8"))
    document["model"]["merges"] = joined if is_joined else pairs
    path.write_text(json.dumps(document, indent=2))
    assert judged(model).ok
    joined.pop()
    assert failed(model) == ["tokenizer.ggml.merges"]


def test_a_mask_token_may_be_dropped_only_from_a_unigram_vocabulary():
    model = Converted("llama")
    model.configure("added_tokens.json", **{"<mask>": 14})
    assert failed(model) == [TOKENS]
    model.fields["tokenizer.ggml.model"] = "t5"
    assert judged(model).ok


def test_a_word_in_the_place_of_padding(cli):
    model = Converted("llama")
    model.fields[TOKENS][15] = "ba"
    model.fields["tokenizer.ggml.token_type"][15] = 1
    outcome = cli("compare", "source", model.save(), "--dequantize", "--auto-pair")
    assert outcome.code == 1 and "token 15 is 'ba'" in outcome.words


@pytest.mark.parametrize(("name", "field"), [("llama", "merges"), ("mistral", "scores")])
def test_another_order_of_merging(name, field):
    model, key = Converted(name), f"tokenizer.ggml.{field}"
    model.fields[key].reverse()
    assert failed(model) == [key]
    del model.fields[key]
    assert failed(model) == [key]


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_vocabulary_in_plain_files(name):
    model, path = Converted(name), Path("source/tokenizer.json")
    document = json.loads(path.read_text(encoding="utf-8"))
    words = document["model"]["vocab"]
    path.unlink()
    if name == "bert":
        Path("source/vocab.txt").write_text("\n".join(words))
    else:
        model.configure("vocab.json", **words)
        merges = "\n".join(map(" ".join, document["model"]["merges"]))
        Path("source/merges.txt").write_text(f"#version: 0.2\n{merges}\n", encoding="utf-8")
    model.configure("added_tokens.json", **{"<turn>": len(words)})
    assert judged(model).ok
    model.fields[TOKENS][6] = "z"
    assert failed(model) == [TOKENS]


@pytest.mark.parametrize(
    ("name", "file"), [("llama", "tokenizer.json"), ("gemma", "tokenizer.model")]
)
def test_a_damaged_tokenizer_is_named(name, file):
    model, path = Converted(name), Path("source", file)
    path.write_bytes(path.read_bytes()[:21])
    with pytest.raises(tensordiff.TensorDiffError, match=file):
        judged(model)
