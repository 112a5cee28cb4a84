"""Trains small healthy models, and prints how near they come to each limit of `history`.

    python tests/history/measure.py FOLDER

It needs no download. The runs stay in FOLDER, so that a second call only measures.
"""

import argparse
import copy
import functools
import itertools
import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tensordiff._base.progress import no_progress
from tensordiff._commands.history import history_of, measured
from tensordiff._history import damage, jumps, limits
from tensordiff._history.finding import find_families
from tensordiff._history.reading import Reader
from tensordiff._history.roles import Role
from tensordiff._history.steps import steps_of
from tensordiff._options.options import Options
from tensordiff._storage.inputs import Inputs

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


def followed(paths):
    reader = Reader(Options(), Inputs())
    (series,) = measured(find_families(paths, reader), reader, no_progress)
    return series


def figures(series):
    """Pairs of what a limit is set against, and its value at one step of one weight."""
    usual, gaps = damage.usual_moves(series), series.gaps()
    for track in series.weights:
        steps = steps_of(track)
        yield from figures_of_pace(steps, gaps)
        for step in steps if track.role is Role.WEIGHT else ():
            yield from figures_of_damage(step, usual.get(step.place, 0.0))


def figures_of_pace(steps, gaps):
    steps = jumps._from_its_first_gradient(steps)
    for count, step in enumerate(steps):
        if count and not step.is_negligible:
            factor = step.move.size / jumps.pace_of(steps[:count], gaps).over(gaps[step.place])
            yield "JUMP" if count > 1 else "JUMP_AFTER_ONE", factor
            if steps[0].move.relative < limits.SETTLED and step.move.relative > limits.HALF:
                yield "JUMP_OF_HALF", factor


def figures_of_damage(step, usual):
    yield (
        "ZEROED_SHARE",
        (step.after.spread.zeros - step.before.spread.zeros) / step.after.spread.finite,
    )
    if not damage.is_overwritten_by_training(step, usual):
        yield "RESCALED", max(step.scale, 1 / step.scale)
        if step.is_broad and step.move.likeness is not None:
            yield "UNRELATED", step.move.likeness
            yield "CHANCE", step.move.likeness * step.after.spread.finite**0.5
    elif damage._is_unrelated(step) or damage._is_rescaled(step):
        is_wavering = 1 / limits.GROWN <= step.scale <= limits.GROWN
        kind = "MATRIX" if step.move.is_matrix else "WAVERING" if is_wavering else "VECTOR"
        yield f"NEAR_ZERO_{kind}", step.before.size / usual
        yield "OVER_PEERS", step.move.size / usual
        if step.move.is_matrix:
            yield "GROWN", step.scale
    if step.is_broad and (nearest := damage.nearest_earlier(step)):
        yield (
            "FELL_BACK" if damage.has_a_course(step, usual) else "FELL_BACK, below DRIVEN",
            nearest.share,
        )


def shuffled(weight):
    """Other values with the same distribution, which only their order tells from the old."""
    return weight.flatten()[torch.randperm(weight.numel())].view_as(weight)


def with_zeroed_rows(weight):
    return torch.cat([weight[: len(weight) // 4] * 0, weight[len(weight) // 4 :]])


FAULTS = {  # each takes the weight in the last checkpoint and in the first
    "zeroed": lambda last, first: last * 0,
    "a quarter zeroed": lambda last, first: with_zeroed_rows(last),
    "remade": lambda last, first: shuffled(last),
    "fallen back": lambda last, first: first,
    "times 30": lambda last, first: last * 30,
    "times 1.5": lambda last, first: last * 1.5,
}


def verdicts_with_faults(paths, scratch):
    """Each fault is planted in one trained matrix of the last checkpoint."""
    first, last = load_file(paths[0]), load_file(paths[-1])
    trained = [key for key in last if last[key].ndim > 1 and not last[key].equal(first[key])]
    if not trained:
        return
    key, planted = random.choice(trained), scratch / Path(paths[-1]).name
    for path in paths[:-1]:
        (scratch / Path(path).name).symlink_to(Path(path).resolve())
    for name, fault in FAULTS.items():
        save(last | {key: fault(last[key], first[key])}, planted)
        yield name, verdict_of([str(scratch)])


def verdict_of(paths):
    return history_of(paths, (), Options(), Inputs()).outcome.verdict.value


def main(folder):
    runs = folder / "runs"
    for name in RUNS:
        if not (runs / name).exists():
            train(name, runs)
    random.seed(0), torch.manual_seed(0)
    values, verdicts = defaultdict(list), defaultdict(Counter)
    for run, (schedule, steps) in itertools.product(sorted(runs.iterdir()), SCHEDULES.items()):
        paths = [f"{run}/step{step}.safetensors" for step in steps]
        for name, value in figures(followed(paths)):
            values[name].append(value)
        with tempfile.TemporaryDirectory() as scratch:
            found = [("healthy", verdict_of(paths)), *verdicts_with_faults(paths, Path(scratch))]
        for case, verdict in found:
            verdicts[case][verdict] += 1
            if (case == "healthy") != (verdict == "pass") and case != "times 1.5":
                print(f"{run.name}, {schedule}: {case}: {verdict}")
    for name, each in sorted(values.items()):
        print(f"{name}: from {min(each):.3g} to {max(each):.3g} in {len(each):,} moves")
    for case, counts in verdicts.items():
        print(f"{case}: {dict(counts)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
