"""The models of the planted-bug benchmark, their inputs, and the bugs that each gets."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

F = torch.nn.functional
PROMPTS = (
    "The lighthouse keeper climbed the stairs every evening, although no ship had passed in years.",
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n",
    "In 1912, 37 of the 214 delegates voted against; why? Nobody who was there ever said.",
)


class Bug(NamedTuple):
    module: str
    plant: Callable
    is_subtle: bool = False


def transposed(module):
    """One that is not square keeps its shape, as when it is read in the wrong order."""
    weight = module.weight.data
    module.weight.data = weight.transpose(-1, -2).contiguous().view(weight.shape)


def scaled(factor):
    def plant(module):
        for parameter in module.parameters():
            parameter.data = parameter.data * factor

    return plant


def computes(function):
    return lambda module: setattr(module, "forward", function)


def norm_eps(eps):
    return lambda module: setattr(
        module, "eps" if hasattr(module, "eps") else "variance_epsilon", eps
    )


def rotary_theta(module):
    half = len(module.inv_freq)
    module.inv_freq = 10_000.0 ** -(torch.arange(half) / half)


def with_mask(change):
    def plant(module):
        forward = module.forward

        def changed(*args, attention_mask, **kwargs):
            return forward(*args, attention_mask=change(attention_mask), **kwargs)

        module.forward = changed

    return plant


def window(mask):
    too_far = torch.ones(mask.shape[-2:], dtype=torch.bool).tril(-192)
    return mask.masked_fill(too_far, torch.finfo(mask.dtype).min)


def least_likely_experts(module):
    forward = module.forward

    def wrong(hidden):
        logits, weights, _ = forward(hidden)
        return logits, weights, logits.topk(weights.shape[-1], largest=False).indices

    module.forward = wrong


unmasked = with_mask(torch.zeros_like)
tanh_gelu = computes(partial(F.gelu, approximate="tanh"))


def bugs(linear, square, activation, wrong_activation, norm, eps, **more):
    return {
        "transposed weight": Bug(square, transposed),
        **({"wrong activation": Bug(activation, computes(wrong_activation))} if activation else {}),
        "scale 1.10": Bug(linear, scaled(1.10)),
        "scale 1.02": Bug(linear, scaled(1.02), is_subtle=True),
        f"norm eps {eps:g}": Bug(norm, norm_eps(eps), is_subtle=True),
        **{name.replace("_", " "): bug for name, bug in more.items()},
    }


def pretrained(kind):
    def load(name, dtype, attention):
        torch.manual_seed(0)  # for any head that the checkpoint lacks
        return kind.from_pretrained(name, attn_implementation=attention, dtype=dtype)

    return load


TIMM_NAMES = (
    (r"^(conv|bn)1", r"resnet.embedder.embedder.\1"),
    (r"^layer(\d)\.", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers."),
    (r"(conv|bn)(\d)", lambda found: f"layer.{int(found[2]) - 1}.{found[1]}"),
    (r"downsample\.(\d)", lambda found: f"shortcut.{('conv', 'bn')[int(found[1])]}"),
    (r"\.conv\.", ".convolution."),
    (r"\.bn\.", ".normalization."),
    (r"^fc", "classifier.1"),
)


def timm_resnet(name, dtype, attention):
    """timm's weights in the ResNet of transformers, which saves installing timm."""
    shape = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "num_labels": 1000}
    config = transformers.ResNetConfig(layer_type="basic", **shape)
    model = transformers.ResNetForImageClassification(config)
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    for pattern, text in TIMM_NAMES:
        weights = {re.sub(pattern, text, key): value for key, value in weights.items()}
    model.load_state_dict(weights)
    return model.to(dtype)


def random_mixture(kind, **experts):
    def load(name, dtype, attention):
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = kind(vocab_size=512, **sizes, **heads, **experts)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        return model

    return load


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def images(side):
    def image(name, seed):
        """Random, with detail at every scale as in a photograph."""
        generator = seeded(seed)
        layers = (torch.randn(1, 3, n, n, generator=generator) for n in (4, 8, 16, 32, 128))
        return {"pixel_values": sum(F.interpolate(x, side, mode="bicubic") for x in layers) / 2}

    return image


def sound(seed):
    """Two seconds of a voiced tone that glides and pulses, over a little noise."""
    time = torch.arange(32_000) / 16_000
    phase = 2 * torch.pi * (110 + 30 * seed) * (time + 0.1 * torch.sin(5 * time) / 5)
    voice = sum(torch.sin(n * phase) / n for n in range(1, 20)) * torch.sin(9 * time).relu()
    return 0.2 * voice + 0.01 * torch.randn(len(time), generator=seeded(seed))


def waveform(name, seed):
    wave = sound(seed)
    return {"input_values": ((wave - wave.mean()) / wave.std())[None]}


def spectrogram(name, seed):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(sound(seed).numpy(), sampling_rate=16_000, return_tensors="pt")
    ids = tokenized(name, PROMPTS[seed]).input_ids
    return {"input_features": features.input_features, "decoder_input_ids": ids, "use_cache": False}


def tokenized(name, text, **options):
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", **options)


def prompt(name, seed):
    return dict(tokenized(name, PROMPTS[seed]), use_cache=False)


def long_prompt(name, seed):
    words = " ".join(PROMPTS).split(" ")
    text = " ".join(words[at] for at in torch.randint(len(words), (300,), generator=seeded(seed)))
    return dict(tokenized(name, text, max_length=256, truncation=True), use_cache=False)


def padded_batch(name, seed):
    return dict(tokenized(name, [PROMPTS[seed], PROMPTS[seed][:30]], padding=True))


def translation(name, seed):
    answer = tokenized(name, PROMPTS[seed - 1]).input_ids.roll(1)
    answer[:, 0] = 0
    return prompt(name, seed) | {"decoder_input_ids": answer}


def random_tokens(name, seed):
    return {"input_ids": torch.randint(512, (1, 128), generator=seeded(seed)), "use_cache": False}


class Model(NamedTuple):
    name: str
    load: Callable
    inputs: Callable  # from the name and a seed
    bugs: dict
    has_sdpa: bool = False  # it is also run with sdpa, against eager attention
    is_slow: bool = False  # its bugs are traced on one input only
    is_held_out: bool = False  # it had no part in the tuning of any limit


CAUSAL, BASE = pretrained(transformers.AutoModelForCausalLM), pretrained(transformers.AutoModel)
CLASSIFIER = pretrained(transformers.AutoModelForImageClassification)
TRANSLATOR = pretrained(transformers.AutoModelForSeq2SeqLM)
STAGE = "resnet.encoder.stages.2.layers.1.layer"
RESNET_BUGS = bugs(
    *(f"{STAGE}.0.convolution", f"{STAGE}.1.convolution"),
    *(f"{STAGE}.0.activation", F.silu, f"{STAGE}.0.normalization", 1e-3),
)


def bert_bugs(eps):
    return bugs(
        *("encoder.layer.4.output.dense", "encoder.layer.3.attention.self.query"),
        *("encoder.layer.2.intermediate.intermediate_act_fn", F.silu),
        *("embeddings.LayerNorm", eps),
        no_padding_mask=Bug("encoder.layer.1.attention.self", unmasked),
    )


def mixture_bugs():
    return bugs(
        *("model.layers.0.self_attn.o_proj", "model.layers.2.self_attn.q_proj"),
        *(None, None, "model.layers.0.input_layernorm", 1e-4),
        wrong_router=Bug("model.layers.1.mlp.gate", least_likely_experts),
    )


MODELS = {
    "distilgpt2": Model(
        "distilbert/distilgpt2",
        CAUSAL,
        prompt,
        bugs(
            *("transformer.h.2.mlp.c_fc", "transformer.h.3.attn.c_proj"),
            *("transformer.h.2.mlp.act", F.silu, "transformer.h.0.ln_1", 1e-6),
            no_causal_mask=Bug("transformer.h.4.attn", unmasked),
            erf_for_tanh_GELU=Bug("transformer.h.2.mlp.act", computes(F.gelu), is_subtle=True),
        ),
        has_sdpa=True,
    ),
    "SmolLM2": Model(
        "HuggingFaceTB/SmolLM2-135M",
        CAUSAL,
        prompt,
        bugs(
            *("model.layers.20.mlp.up_proj", "model.layers.15.self_attn.o_proj"),
            *("model.layers.10.mlp.act_fn", F.gelu, "model.layers.0.input_layernorm", 1e-6),
            no_causal_mask=Bug("model.layers.12.self_attn", unmasked),
            rotary_theta=Bug("model.rotary_emb", rotary_theta),
        ),
        has_sdpa=True,
    ),
    "SmolLM2-256-tokens": Model(
        "HuggingFaceTB/SmolLM2-135M",
        CAUSAL,
        long_prompt,
        {"window of 192": Bug("model.layers.12.self_attn", with_mask(window), is_subtle=True)},
    ),
    "MiniLM": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        BASE,
        padded_batch,
        bert_bugs(eps=1e-5),
        has_sdpa=True,
    ),
    "ResNet-50": Model("microsoft/resnet-50", CLASSIFIER, images(128), RESNET_BUGS),
    "ResNet-18": Model("timm/resnet18.a1_in1k", timm_resnet, images(128), RESNET_BUGS),
    "t5-small": Model(
        "google-t5/t5-small",
        TRANSLATOR,
        translation,
        bugs(
            *(
                "decoder.block.2.layer.2.DenseReluDense.wi",
                "encoder.block.3.layer.0.SelfAttention.o",
            ),
            *("encoder.block.1.layer.1.DenseReluDense.act", F.tanh),
            *("encoder.block.0.layer.0.layer_norm", 1e-2),
            GELU_for_ReLU=Bug("encoder.block.4.layer.1.DenseReluDense.act", computes(F.gelu), True),
        ),
    ),
    "whisper-tiny": Model(
        "openai/whisper-tiny",
        BASE,
        spectrogram,
        bugs(
            *("encoder.layers.1.fc2", "decoder.layers.2.encoder_attn.q_proj"),
            *(
                "decoder.layers.1.activation_fn",
                F.silu,
                "decoder.layers.0.self_attn_layer_norm",
                1e-6,
            ),
        ),
        is_slow=True,
    ),
    "dinov2-small": Model(
        "facebook/dinov2-small",
        BASE,
        images(112),
        bugs(
            *("encoder.layer.8.mlp.fc2", "encoder.layer.5.attention.o_proj"),
            *("encoder.layer.3.mlp.activation_fn", F.silu, "encoder.layer.0.norm1", 1e-5),
            tanh_for_erf_GELU=Bug("encoder.layer.3.mlp.activation_fn", tanh_gelu, is_subtle=True),
        ),
    ),
    "wav2vec2": Model(
        "facebook/wav2vec2-base-960h",
        pretrained(transformers.AutoModelForCTC),
        waveform,
        bugs(
            "wav2vec2.encoder.layers.3.feed_forward.output_dense",
            "wav2vec2.encoder.layers.6.attention.v_proj",
            *("wav2vec2.encoder.layers.2.feed_forward.intermediate_act_fn", F.silu),
            *("wav2vec2.feature_projection.layer_norm", 1e-6),
        ),
        has_sdpa=True,
        is_slow=True,
    ),
    "tiny-Mixtral": Model(
        "",
        random_mixture(transformers.MixtralConfig, num_local_experts=8),
        random_tokens,
        mixture_bugs(),
    ),
    "ViT": Model(
        "google/vit-base-patch16-224",
        CLASSIFIER,
        images(224),
        bugs(
            *("vit.layers.7.mlp.fc2", "vit.layers.4.attention.v_proj"),
            *("vit.layers.2.mlp.activation_fn", F.silu, "vit.layers.0.layernorm_before", 1e-5),
        ),
        is_slow=True,
    ),
    "RoBERTa": Model("FacebookAI/roberta-base", BASE, padded_batch, bert_bugs(eps=1e-12)),
    "MPNet": Model(
        "sentence-transformers/all-mpnet-base-v2",
        BASE,
        padded_batch,
        bugs(
            *("encoder.layer.7.output.dense", "encoder.layer.5.attention.attn.q"),
            *("encoder.layer.2.intermediate.intermediate_act_fn", F.silu),
            *("embeddings.LayerNorm", 1e-12),
        ),
        is_held_out=True,
    ),
    "DistilBERT": Model(
        "distilbert/distilbert-base-uncased",
        BASE,
        padded_batch,
        bugs(
            *("transformer.layer.4.ffn.lin2", "transformer.layer.3.attention.k_lin"),
            *("transformer.layer.1.ffn.activation", F.silu, "embeddings.LayerNorm", 1e-5),
            tanh_for_erf_GELU=Bug("transformer.layer.1.ffn.activation", tanh_gelu, is_subtle=True),
        ),
        is_held_out=True,
    ),
    "flan-t5-small": Model(
        "google/flan-t5-small",
        TRANSLATOR,
        translation,
        bugs(
            *(
                "decoder.block.2.layer.2.DenseReluDense.wi_1",
                "decoder.block.0.layer.1.EncDecAttention.o",
            ),
            *("encoder.block.1.layer.1.DenseReluDense.act", F.silu),
            *("encoder.block.0.layer.0.layer_norm", 1e-2),
        ),
        is_held_out=True,
    ),
    "tiny-OLMoE": Model(
        "",
        random_mixture(
            transformers.OlmoeConfig, num_experts=16, num_experts_per_tok=4, eos_token_id=2
        ),
        random_tokens,
        mixture_bugs(),
        is_held_out=True,
    ),
}


def cast(inputs, dtype):
    return {
        name: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in inputs.items()
    }
