"""GGUFs that llama.cpp's converter wrote, with one change made. `KINDS` is as in `inputs`."""

from converted.editing import TEXT_ONLY, Converted

from . import changes
from .changes import pick
from .inputs import both_ways

TOKENS = "tokenizer.ggml.tokens"


def converted(generator, change):
    model = Converted(pick(generator, TEXT_ONLY))
    change(generator, model)
    return both_ways("source", model.save(), "--dequantize", "--auto-pair")


def _a_weight(generator, model):
    return pick(generator, [name for name in model.tensors if not name.startswith("rope_")])


def tensor_lost(generator, model):
    del model.tensors[pick(generator, model.tensors)]


def tensor_misnamed(generator, model):
    name = pick(generator, model.tensors)
    model.tensors[f"other.{name}"] = model.tensors.pop(name)


def tensor_scaled(generator, model):
    model.tensors[_a_weight(generator, model)] *= 1.07


def rows_reversed(generator, model):
    name = pick(generator, [name for name, tensor in model.tensors.items() if len(tensor) > 1])
    model.tensors[name] = model.tensors[name][::-1]


def layer_count_changed(generator, model):
    model.fields[f"{model.architecture}.block_count"] += 1


def rope_scaled(generator, model):
    model.fields[f"{model.architecture}.rope.scaling.type"] = "linear"
    model.fields[f"{model.architecture}.rope.scaling.factor"] = pick(generator, [2.0, 3.0])


def end_token_changed(generator, model):
    model.fields["tokenizer.ggml.eos_token_id"] = int(generator.integers(5, 12))


def tokens_swapped(generator, model):
    tokens, (first, second) = model.fields[TOKENS], generator.permutation(13)[:2]
    tokens[first], tokens[second] = tokens[second], tokens[first]


def template_lost(generator, model):
    model.configure("tokenizer_config.json", chat_template="{{ messages }}")


def special_token_not_added(generator, model):
    role = "eos" if model.architecture == "gemma4" else pick(generator, ["bos", "eos"])
    model.configure("tokenizer_config.json", **{f"add_{role}_token": True})
    model.fields[f"tokenizer.ggml.add_{role}_token"] = False


def architecture_unknown(generator, model):
    model.rename_architecture("newer")


def model_renamed(generator, model):
    model.fields["general.name"] = "Another name"


FAULTS = [tensor_lost, tensor_misnamed, tensor_scaled, rows_reversed, layer_count_changed]
FAULTS += [rope_scaled, end_token_changed, tokens_swapped, architecture_unknown]
FAULTS += [template_lost, special_token_not_added]
KINDS = {"GGUF and source": (converted, FAULTS, [changes.nothing, model_renamed])}
