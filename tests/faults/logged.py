"""Curves, completions and llama.cpp's output, with one change made. `KINDS` is as in `inputs`."""

import gzip
import re
import shutil
from pathlib import Path

import numpy as np
from curves import logs
from helpers import ROOT
from servers import responses

from . import changes
from .changes import pick
from .inputs import both_ways


def curves(generator, change):
    loss = logs.loss(generator.integers(1000))
    expected, actual = (logs.rows(loss=loss, grad_norm=loss**2, step_time=loss) for _ in "ea")
    change(generator, actual)
    write = pick(generator, logs.WRITERS)
    return both_ways(write("expected", expected), write("actual", actual))


def one_step_off(generator, lines):
    pick(generator, lines)[pick(generator, ["loss", "grad_norm"])] *= 1.001


def drifts_off(generator, lines):
    for number, line in enumerate(lines):
        line["loss"] *= 1 + 1e-4 * number * generator.standard_normal()


def step_lost(generator, lines):
    lines.remove(pick(generator, lines))


def steps_renumbered(generator, lines):
    for line in lines:
        line["step"] += 10


def metric_lost(generator, lines):
    for line in lines:
        del line["grad_norm"]


def turns_nan(generator, lines):
    pick(generator, lines)["loss"] = float("nan")


def ran_slower(generator, lines):
    for line in lines:
        line["step_time"] *= 2
        line["loss"] *= 1 + 1e-6 * generator.standard_normal()


def completions(generator, change):
    scores = responses.logits(seed=generator.integers(1000))
    actual = responses.chat(scores, "other")
    change(generator, actual["choices"][0])
    expected = pick(generator, [responses.chat, responses.completion])(scores)
    return both_ways(responses.saved("e.json", expected), responses.saved("a.json", actual))


def _a_position(generator, choice):
    return pick(generator, choice["logprobs"]["content"])


def candidate_off(generator, choice):
    pick(generator, _a_position(generator, choice)["top_logprobs"])["logprob"] -= 0.1


def chosen_logprob_off(generator, choice):
    _a_position(generator, choice)["logprob"] -= 0.1


def candidate_replaced(generator, choice):
    _a_position(generator, choice)["top_logprobs"][0] |= {"token": "x", "bytes": None}


def runner_up_taken(generator, choice):
    position = _a_position(generator, choice)
    position |= position["top_logprobs"][1]


def last_token_lost(generator, choice):
    choice["logprobs"]["content"].pop()


def logprobs_lost(generator, choice):
    choice["logprobs"] = None


def text_changed(generator, choice):
    choice["message"]["content"] += " "


def stopped_otherwise(generator, choice):
    choice["finish_reason"] = "stop"


def fewer_candidates(generator, choice):
    for position in choice["logprobs"]["content"]:
        position["top_logprobs"].pop()


def node_log(generator, change):
    """It has no harmless changes to pass, since its corners prove nothing."""
    text = gzip.decompress((responses.REAL / "f16.log.gz").read_bytes()).decode()
    Path("eval.log").write_text(change(generator, text))
    return [["compare", ROOT / "tests/engines/reference", "eval.log", "--align"]]


def number_changed(generator, text):
    found = pick(generator, list(re.finditer(r"\d\.\d{4}", text)))
    return f"{text[: found.start()]}7.7777{text[found.end() :]}"


def log_cut_short(generator, text):
    return text[: generator.integers(len(text) // 4, len(text))]


def saved_logits(generator, change):
    shutil.copytree(responses.REAL / "debug", "debug")
    change(generator, Path("debug"))
    against_torch = ["compare", ROOT / "tests/engines/reference", "debug", "--align"]
    return [against_torch, *both_ways(responses.REAL / "debug", "debug")]


def logits_reordered(generator, folder):
    (folder / "llamacpp-tiny.txt").unlink()
    path = folder / "llamacpp-tiny.bin"
    generator.permutation(np.fromfile(path, np.float32)).tofile(path)


def token_changed(generator, folder):
    ids = np.fromfile(path := folder / "llamacpp-tiny-tokens.bin", np.int32)
    ids[generator.integers(len(ids))] += 1
    ids.tofile(path)


OF_CURVES = [one_step_off, drifts_off, step_lost, steps_renumbered, metric_lost, turns_nan]
OF_COMPLETIONS = [candidate_off, chosen_logprob_off, candidate_replaced, runner_up_taken]
OF_COMPLETIONS += [last_token_lost, logprobs_lost, text_changed, stopped_otherwise]
KINDS = {
    "curves": (curves, OF_CURVES, [changes.nothing, ran_slower]),
    "completions": (completions, OF_COMPLETIONS, [changes.nothing, fewer_candidates]),
    "llama-eval-callback": (node_log, [number_changed, log_cut_short], []),
    "llama-debug": (saved_logits, [logits_reordered, token_changed], [changes.nothing]),
}
