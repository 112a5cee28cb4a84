"""Traces four real bugs across the releases of transformers that had them and that fixed them.

    python benchmarks/releases.py FOLDER [--bugs NAME ...] [--keep FOLDER]

Needs the `examples` extra. pip installs the old releases into FOLDER, once, and they run on this
environment's torch and NumPy. The models are small, with seeded random weights. Each pair of runs
is judged by a plain `--trace`, once its logits have shown that it is as buggy or as sound as
claimed. Exits 1 on a false alarm, or on a bug that is not named.
"""

import argparse
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import tensordiff

INSTALLED = "installed"
# The relative error of logits that still agree. A bug must cause three times as much.
FLOAT32_NOISE, AUTOCAST_NOISE = 1e-5, 0.02
SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,
}


class Setting(NamedTuple):
    """How a model is loaded and called."""

    name: str
    options: dict  # for `from_pretrained`
    tokens: int = 48
    autocast: bool = False


class Bug(NamedTuple):
    model_type: str
    config: dict
    buggy: tuple[str, ...]  # the release that it is known from, and the last one before the fix
    fixed: str
    trigger: Setting
    harmless: dict[str, Setting]  # by buggy release, a setting in which it is right
    modules: tuple[str, ...]  # any of them is the right one to blame
    sharpness: float = 1  # a factor on the weights of queries and keys


EAGER, SDPA = {"attn_implementation": "eager"}, {"attn_implementation": "sdpa"}
ATTENTION = "model.layers.0.self_attn"
BUGS = {
    # The published configs say "gelu" and mean its tanh approximation. It was taken literally.
    "gemma-gelu": Bug(
        "gemma",
        {"head_dim": 32, "hidden_act": "gelu"},
        buggy=("4.38.1", "4.38.2"),
        fixed="4.39.0",
        trigger=Setting("default", {}),
        harmless={"4.38.1": Setting("tanh-config", {"hidden_act": "gelu_pytorch_tanh"})},
        modules=("model.layers.0.mlp.act_fn",),
    ),
    # Autocast rounded the positions and their angles to bfloat16. The rotary module has since
    # moved out of the attention, so across that move the fault first shows in the attention.
    "llama-rotary": Bug(
        "llama",
        {},
        buggy=("4.38.1",),
        fixed="4.38.2",
        trigger=Setting("autocast", {}, tokens=600, autocast=True),
        harmless={"4.38.1": Setting("float32", {}, tokens=600)},
        modules=(f"{ATTENTION}.rotary_emb", "model.rotary_emb", ATTENTION),
        sharpness=2,
    ),
    # `model` left the sliding window out of the mask that it makes for sdpa. From 4.40.0 to 4.41.2
    # the mask has a window, but it is one token too long.
    "mistral-window": Bug(
        "mistral",
        {"sliding_window": 24},
        buggy=("4.38.1", "4.41.2"),
        fixed="4.42.0",
        trigger=Setting("sdpa", SDPA),
        harmless={"4.38.1": Setting("eager", EAGER), "4.41.2": Setting("short", SDPA, tokens=20)},
        modules=(ATTENTION, "model"),
    ),
    # The attention scores were not capped. Only eager attention caps them since, so all runs use
    # it. Before 4.42.2, every second layer also lost its causal mask, from layer 1 on.
    "gemma2-softcap": Bug(
        "gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "attn_logit_softcapping": 50.0},
        buggy=("4.42.0", "4.42.2"),
        fixed="4.42.3",
        trigger=Setting("eager", EAGER),
        harmless={"4.42.2": Setting("no-cap", EAGER | {"attn_logit_softcapping": None})},
        modules=(ATTENTION,),
        sharpness=5,
    ),
}


class Pair(NamedTuple):
    setting: Setting
    expected: str
    actual: str
    is_buggy: bool


def pairs(bug):
    for release in bug.buggy:
        yield Pair(bug.trigger, INSTALLED, release, is_buggy=True)
        yield Pair(bug.trigger, bug.fixed, release, is_buggy=True)
    yield Pair(bug.trigger, INSTALLED, bug.fixed, is_buggy=False)
    for release, setting in bug.harmless.items():
        yield Pair(setting, INSTALLED, release, is_buggy=False)
        yield Pair(setting, bug.fixed, release, is_buggy=False)


def run_name(release, setting):
    return f"{release}-{setting.name}"


def install(release, target):
    """With the two dependencies whose present versions it refuses, and never torch or NumPy."""
    print(f"installing transformers {release} into {target}", file=sys.stderr)
    tokenizers = "0.15.2" if int(release.split(".")[1]) < 40 else "0.19.1"
    unfinished = target.with_name(f"{target.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pip += ["--no-warn-conflicts", "--target", unfinished]
    subprocess.run([*pip, "huggingface-hub==0.36.2", f"tokenizers=={tokenizers}"], check=True)
    shutil.rmtree(unfinished / "bin", ignore_errors=True)  # or pip warns that it exists
    subprocess.run([*pip, "--no-deps", f"transformers=={release}"], check=True)
    unfinished.rename(target)


def import_release(release, releases):
    """Starts a subprocess, before anything else in it has imported transformers."""
    if release != INSTALLED:
        sys.path.insert(0, str(releases / release))
    if release.startswith("4.42."):
        # These refuse NumPy 2 when they are imported, though their models do not use it.
        check = types.ModuleType("transformers.dependency_versions_check")
        check.dep_version_check = lambda *_: None
        sys.modules[check.__name__] = check
    import transformers

    if release not in (INSTALLED, transformers.__version__):
        raise RuntimeError(f"wanted transformers {release}, and got {transformers.__version__}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def subprocess_under(release, releases):
    if release != INSTALLED and not (releases / release).exists():
        install(release, releases / release)
    fresh = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, fresh, import_release, (release, releases))


def save_checkpoint(bug, folder):
    import transformers

    config = transformers.AutoConfig.for_model(bug.model_type, **SIZES, **bug.config)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.state_dict().items():
        if "norm" in name:
            weight += 0.1 * torch.randn_like(weight)  # as training moves it off its start
        if "q_proj" in name or "k_proj" in name:
            weight *= bug.sharpness
    model.save_pretrained(folder)


def record(checkpoint, setting, folder):
    """Returns the logits."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **setting.options)
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(3, SIZES["vocab_size"], (1, setting.tokens), generator=seeded)
    shutil.rmtree(folder, ignore_errors=True)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=setting.autocast)
    with torch.no_grad(), autocast, tensordiff.record(model, folder):
        # Releases differ in the cache that they return, and a trace rightly fails that.
        result = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return result.logits.double().numpy()


def record_runs(bug, releases, folder):
    """Returns the logits of each run, by its name."""
    checkpoint, logits = folder / "checkpoint", {}
    for release in (*bug.buggy, bug.fixed, INSTALLED):
        settings = {
            run_name(release, pair.setting): pair.setting
            for pair in pairs(bug)
            if release in (pair.expected, pair.actual)
        }
        with subprocess_under(release, releases) as process:
            if release == bug.buggy[0]:  # what the oldest release saves, all can load
                process.submit(save_checkpoint, bug, checkpoint).result()
            for name, setting in settings.items():
                logits[name] = process.submit(record, checkpoint, setting, folder / name).result()
    return logits


def checked_error(bug, pair, expected, actual):
    """The relative error of the logits, which tells the truth about a pair without tensordiff."""
    error = (((actual - expected) ** 2).sum() / (expected**2).sum()) ** 0.5
    noise = AUTOCAST_NOISE if pair.setting.autocast else FLOAT32_NOISE
    if not (error > 3 * noise if pair.is_buggy else error < noise):
        raise RuntimeError(f"{bug.model_type}: the logits differ by {error:.1e}, against {pair}")
    return error


def outcome(bug, pair, report):
    if report.verdict == "undecided":
        return "undecided"
    if not pair.is_buggy:
        return "quiet" if report.verdict == "pass" else "FALSE ALARM"
    if report.verdict == "pass":
        return "MISSED"
    first = report.first_divergence
    return "named" if first and first.module in bug.modules else "WRONG MODULE"


def describe(report):
    """The verdict, and the module that is blamed."""
    if report.verdict == "undecided":
        return f"undecided: {', '.join(sorted({each.code for each in report.undecided}))}", ""
    first = report.first_divergence
    return report.verdict, f"`{first.module}`, at `{first.key}`" if first else ""


def judge(name, releases, folder):
    """Prints a row for each pair, and yields whether it is buggy, and its outcome."""
    bug = BUGS[name]
    logits = record_runs(bug, releases, folder)
    for pair in pairs(bug):
        expected, actual = (run_name(each, pair.setting) for each in (pair.expected, pair.actual))
        error = checked_error(bug, pair, logits[expected], logits[actual])
        report = tensordiff.compare(expected=folder / expected, actual=folder / actual, trace=True)
        right = " or ".join(f"`{each}`" for each in bug.modules) if pair.is_buggy else "none"
        result = outcome(bug, pair, report)
        cells = (name, expected, actual, f"{error:.1e}", *describe(report), right, result)
        print(f"| {' | '.join(cells)} |", flush=True)
        yield pair.is_buggy, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", type=Path, metavar="FOLDER", help="for the old releases")
    parser.add_argument("--bugs", nargs="+", choices=BUGS, default=list(BUGS))
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keep the recordings, as FOLDER/BUG/RELEASE-SETTING",
    )
    args = parser.parse_args()
    print("| Bug | Expected | Actual | Error of logits | Verdict | Blamed | To blame | Outcome |")
    print("|---" * 8 + "|", flush=True)
    results = []
    for name in args.bugs:
        with tempfile.TemporaryDirectory() as scratch:
            results += judge(name, args.releases.resolve(), Path(args.keep or scratch) / name)
    buggy = [result for is_buggy, result in results if is_buggy]
    sound = [result for is_buggy, result in results if not is_buggy]
    print(f"\n{len(buggy)} buggy pairs: {buggy.count('named')} named")
    alarms, undecided = sound.count("FALSE ALARM"), sound.count("undecided")
    print(f"{len(sound)} sound pairs: {alarms} false alarms, {undecided} undecided")
    return int(alarms > 0 or buggy.count("named") < len(buggy))


if __name__ == "__main__":
    sys.exit(main())
