"""What turns a prompt into tokens: a GGUF's templates, its BOS and EOS, and its special tokens."""

from pathlib import Path

import gguf
import pytest
import tokenizers
from converted.editing import Converted
from helpers import compare
from tokenizers import pre_tokenizers, processors

TEMPLATE, TYPES, PRE = "tokenizer.chat_template", "tokenizer.ggml.token_type", "tokenizer.ggml.pre"


def failed(model):
    report = compare("source", model.save(), dequantize=True, auto_pair=True)
    keys = [entry.key for entry in report.entries if entry.failed]
    assert report.ok != bool(keys)
    return keys


def change_tokenizer(**stages):
    tokenizer = tokenizers.Tokenizer.from_file("source/tokenizer.json")
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    tokenizer.save("source/tokenizer.json")
    return tokenizer


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_the_chat_template_must_be_the_sources(file):
    model = Converted("llama")
    template = "{% for each in messages %}<turn>{{ each.content }}\n{% endfor %}"
    if file.endswith(".json"):
        model.configure(file, chat_template=template)
    else:
        Path("source", file).write_bytes(template.replace("\n", "\r\n").encode())
    model.fields.pop(TEMPLATE, None)
    assert failed(model) == [TEMPLATE]
    model.fields[TEMPLATE] = template.replace("<turn>", "")
    assert failed(model) == [TEMPLATE]
    model.fields[TEMPLATE] = template
    assert failed(model) == []


def test_a_stale_template_that_the_converter_prefers_fails():
    model = Converted("llama")
    model.configure("tokenizer_config.json", chat_template="old")
    Path("source/chat_template.jinja").write_text("new")
    for template, failing in (("old", [TEMPLATE]), ("new", [])):
        model.fields[TEMPLATE] = template
        assert failed(model) == failing


@pytest.mark.parametrize("are_files", [True, False])
def test_a_named_template_must_be_the_sources(are_files):
    model, field = Converted("llama"), f"{TEMPLATE}.tool_use"
    if are_files:
        Path("source/chat_template.jinja").write_text("plain")
        Path("source/additional_chat_templates").mkdir()
        Path("source/additional_chat_templates/tool_use.jinja").write_text("tools")
    else:
        named = {"default": "plain", "tool_use": "tools"}
        listed = [{"name": name, "template": text} for name, text in named.items()]
        model.configure("tokenizer_config.json", chat_template=listed)
    model.fields |= {TEMPLATE: "plain", field: "tools", "tokenizer.chat_templates": ["tool_use"]}
    assert failed(model) == []
    model.fields[field] = "plain"
    assert failed(model) == [field]


@pytest.mark.parametrize("role", ["bos", "eos"])
@pytest.mark.parametrize("adds_it", [True, False])
def test_a_token_is_added_as_the_config_says(role, adds_it):
    model, field = Converted("llama"), f"tokenizer.ggml.add_{role}_token"
    model.configure("tokenizer_config.json", **{f"add_{role}_token": adds_it})
    model.fields[field] = not adds_it
    assert failed(model) == [field]
    model.fields[field] = adds_it
    assert failed(model) == []


@pytest.mark.parametrize(
    "processor",
    [
        processors.ByteLevel(),
        processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
        processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)]),
        processors.Sequence(
            [
                processors.ByteLevel(),
                processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)]),
            ]
        ),
    ],
)
def test_a_token_is_added_as_the_tokenizer_does(processor):
    model = Converted("llama")
    tokens = change_tokenizer(post_processor=processor).encode("ab").tokens
    sound = {
        "tokenizer.ggml.add_bos_token": tokens[0] == "<s>",
        "tokenizer.ggml.add_eos_token": tokens[-1] == "</s>",
    }
    model.fields |= sound
    assert failed(model) == []
    model.fields |= {field: not adds_it for field, adds_it in sound.items()}
    assert failed(model) == list(sound)


def test_the_converter_may_follow_the_tokenizer_against_its_config():
    model = Converted("llama")
    change_tokenizer(post_processor=processors.ByteLevel())
    model.configure("tokenizer_config.json", add_bos_token=True)
    model.fields["tokenizer.ggml.add_bos_token"] = False
    assert failed(model) == []


def test_a_special_token_must_not_be_ordinary_text():
    model = Converted("llama")
    at = model.fields["tokenizer.ggml.tokens"].index("<turn>")
    model.fields[TYPES][at] = int(gguf.TokenType.USER_DEFINED)
    assert failed(model) == []
    model.fields[TYPES][at] = int(gguf.TokenType.NORMAL)
    assert failed(model) == [TYPES]


def test_a_regex_of_the_tokenizers_own_needs_a_pre_tokenizer():
    model = Converted("llama")
    del model.fields[PRE]
    assert failed(model) == []
    split = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
    change_tokenizer(pre_tokenizer=pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel()]))
    assert failed(model) == [PRE]
    for name, failing in (("default", [PRE]), ("llama-bpe", [])):
        model.fields[PRE] = name
        assert failed(model) == failing
