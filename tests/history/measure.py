"""Trains small healthy models, and prints how near they come to each limit of `history`.

    python tests/history/measure.py FOLDER

It needs no download. The runs stay in FOLDER, so that a second call only measures.
"""

import argparse
import copy
import functools
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

STEPS = 600
SCHEDULES = {
    "every step": range(1, 13),
    "every step, late": range(589, 601),
    "every 10": range(10, 201, 10),
    "every 50": range(50, 601, 50),
    "every 200": range(200, 601, 200),
    "from the start": range(0, 601, 100),
    "doubling": [2**n for n in range(10)],
    "early, then the end": [1, 2, 3, 600],
    "a long last gap": [10, 20, 30, 600],
    "a long first gap": [1, 598, 599, 600],
    "a short last gap": [200, 400, 599, 600],
    "the best and the last": [30, 550, 600],
}
SAVED = {step for steps in SCHEDULES.values() for step in steps}
TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()))


def language_model(kind, **more):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, kind + "Config")(**sizes | more)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora():
    return peft.get_peft_model(language_model("Llama"), peft.LoraConfig(r=4))


def text_loss(model):
    ids = TEXT[torch.randint(len(TEXT) - 32, (4, 1)) + torch.arange(32)]
    return model(ids, labels=ids).loss


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 10)),
    )


def perceptron():
    layers = nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64, affine=False), *layers)


def picture_loss(model):
    classes = torch.randn(10, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(10, (32,))
    return nn.functional.cross_entropy(
        model(classes[labels] + 2 * torch.randn(32, 1, 8, 8)), labels
    )


def optimizer(kind, rate, **more):
    return functools.partial(getattr(torch.optim, kind), lr=rate, **more)


def llama():
    return language_model("Llama")


ADAMW = optimizer("AdamW", 1e-3, weight_decay=0.1)
SGD = optimizer("SGD", 0.1, momentum=0.9, weight_decay=5e-4)
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
RUNS = {  # the model, its loss, its optimizer, and the steps of the warm-up
    "llama": (llama, text_loss, ADAMW, 100),
    "llama-fast": (llama, text_loss, optimizer("AdamW", 5e-3, weight_decay=0.1), 20),
    "llama-bfloat16": (lambda: llama().bfloat16(), text_loss, optimizer("AdamW", 2e-4), 100),
    "llama-sgd": (llama, text_loss, optimizer("SGD", 0.02, momentum=0.9), 100),
    "qwen-adafactor": (lambda: language_model("Qwen2"), text_loss, optimizer("Adafactor", 0.01), 0),
    "opt": (lambda: language_model("OPT", ffn_dim=128), text_loss, ADAMW, 100),
    "experts": (lambda: language_model("Qwen3Moe", **EXPERTS), text_loss, ADAMW, 100),
    "lora": (with_lora, text_loss, ADAMW, 100),
    "lora-sgd": (with_lora, text_loss, optimizer("SGD", 0.1), 0),
    "convolutional-sgd": (convolutional, picture_loss, SGD, 0),
    "convolutional-adam": (
        convolutional,
        picture_loss,
        optimizer("Adam", 3e-3, weight_decay=1e-4),
        50,
    ),
    "perceptron": (perceptron, picture_loss, optimizer("Adam", 1e-3), 0),
}
WITH_AN_AVERAGE = ("llama", "convolutional-sgd")


def train(name, folder):
    """With a cosine decay to zero."""
    torch.manual_seed(0)
    make_model, loss_of, make_optimizer, warm_up = RUNS[name]
    model = make_model().train()
    updater = make_optimizer([each for each in model.parameters() if each.requires_grad])
    schedule = transformers.get_cosine_schedule_with_warmup(updater, warm_up, STEPS)
    average = copy.deepcopy(model.state_dict())
    for step in range(STEPS + 1):
        if step in SAVED:
            save(model.state_dict(), folder / name / f"step{step}.safetensors")
            if name in WITH_AN_AVERAGE:
                save(average, folder / f"{name}-ema" / f"step{step}.safetensors")
        updater.zero_grad()
        loss_of(model).backward()
        updater.step()
        schedule.step()
        for key, value in model.state_dict().items():
            average[key] = average[key].lerp(value, 0.01) if value.is_floating_point() else value


def save(tensors, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: value.clone() for key, value in tensors.items()}, path)


def main(folder):
    for name in RUNS:
        if not (folder / name).exists():
            train(name, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
