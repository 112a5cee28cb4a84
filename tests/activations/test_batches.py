"""Micro-batches and DDP's ranks against one large batch, whose own gradients are the oracle."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import compare
from torch import nn
from torch.nn import functional as F

import tensordiff

IDS = torch.randint(3, 90, (6, 12), generator=torch.Generator().manual_seed(1))
LENGTHS = torch.tensor([5, 7, 12, 12, 9, 12])
MASK = (torch.arange(12) < LENGTHS[:, None]).long()
LABELS = IDS.masked_fill(MASK == 0, -100)


def count(labels):
    return (labels[:, 1:] != -100).sum()


def language_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
    settings = transformers.LlamaConfig(**sizes, num_attention_heads=4, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")


def by_all_tokens(model, ids, labels, **more):
    return model(ids, labels=labels, num_items_in_batch=count(LABELS), **more).loss


def reweighted(model, ids, labels, **more):
    return model(ids, labels=labels, **more).loss * count(labels) / count(LABELS)


def outside(model, ids, labels, **more):
    logits = model(ids, **more).logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / count(LABELS)


def mean_of_means(model, ids, labels, **more):
    return model(ids, labels=labels, **more).loss * len(ids) / len(IDS)


def recorded(folder, loss, sizes=(6,), dtype=torch.float32, skipped=(), trim=False, change=None):
    model = language_model().to(dtype)
    if change:
        change(model)
    with tensordiff.record(model, folder, gradients=True):
        for number, rows in enumerate(torch.arange(6).split(sizes)):
            at = rows, slice(int(LENGTHS[rows].max()) if trim else None)
            if number not in skipped:
                loss(model, IDS[at], LABELS[at], attention_mask=MASK[at]).backward()
    return folder


def causes(report):
    return " ".join(report.causes)


@pytest.mark.parametrize("loss", [by_all_tokens, reweighted, outside])
@pytest.mark.parametrize(
    "how",
    [
        {"sizes": (3, 3)},
        {"sizes": (1, 3, 2)},
        {"sizes": (2, 2, 2), "dtype": torch.bfloat16},
        {"sizes": (2, 4), "trim": True},
    ],
    ids=["even", "uneven", "bfloat16", "own lengths"],
)
def test_sound_accumulation_passes(loss, how):
    report = compare(recorded("whole", loss), recorded("parts", loss, **how), align=True)
    assert report.ok, str(report)
    assert not report.causes


@pytest.mark.parametrize("how", [{}, {"dtype": torch.bfloat16}, {"trim": True}], ids=str)
def test_a_mean_of_means_fails(how):
    whole, parts = recorded("whole", mean_of_means), recorded("parts", mean_of_means, (2, 4), **how)
    report = compare(whole, parts, align=True)
    assert report.verdict == "fail"
    first = (2 / 6) / float(count(LABELS[:2]) / count(LABELS))
    assert f"micro-batches weigh {first:.3g} and " in causes(report)
    assert "mean of their means" in causes(report)
    assert compare(parts, whole, align=True).verdict == "fail"


def test_a_lost_micro_batch_or_backward_pass_fails():
    whole = recorded("whole", outside)
    report = compare(whole, recorded("lost", outside, (2, 2, 2), skipped=[1]), align=True)
    assert report.verdict == "fail"
    assert "4 rows in all, and the whole batch 6" in causes(report)

    def without_backward(model, ids, labels, **more):
        loss = outside(model, ids, labels, **more)
        return loss.detach().requires_grad_() if len(ids) == 2 else loss

    parts = recorded("parts", without_backward, (3, 2, 1))
    assert compare(whole, parts, align=True).verdict == "fail"


def test_a_fault_in_one_micro_batch_is_blamed_on_its_module():
    def change(model):
        layer = model.model.layers[1].mlp.up_proj
        layer.register_forward_hook(lambda m, a, out: out * (1.1 if len(out) == 2 else 1))

    parts = recorded("parts", outside, (4, 2), change=change)
    found = compare(recorded("whole", outside), parts, align=True).first_divergence
    assert found.module == "model.layers.1.mlp.up_proj"
    assert "of 2 micro-batches of actual, only step 1 differs" in [f.text for f in found.findings]


def test_images_over_two_updates_and_a_sum_for_a_mean():
    def train(folder, parts, divisor):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(288, 10))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with tensordiff.record(model, folder, gradients=True):
            for images in torch.randn(2, 8, 3, 8, 8):
                for part in images.chunk(parts):
                    (model(part).square().mean() / divisor).backward()
                optimizer.step()
                optimizer.zero_grad()
        return folder

    whole = train("whole", 1, 1)
    assert compare(whole, train("sound", 4, 4), align=True).ok
    assert compare(train("halves", 2, 2), "sound", align=True).ok
    report = compare(whole, train("summed", 4, 1), align=True)
    assert report.verdict == "fail"
    assert "4 times those of the whole batch: their losses are summed" in causes(report)


def test_losses_without_gradients():
    def evaluate(folder, sizes, shift=0.0):
        model = language_model()
        model.register_forward_hook(lambda m, a, out: {"loss": out.loss + shift})
        with torch.no_grad(), tensordiff.record(model, folder):
            for rows in torch.arange(6).split(sizes):
                model(IDS[rows], labels=LABELS[rows])
        return folder

    whole = evaluate("whole", 6)
    assert compare(whole, evaluate("sound", 2), align=True).ok
    assert compare(whole, evaluate("off", 2, shift=0.3), align=True).verdict == "fail"


JOB = """
import os, sys, torch, tensordiff
from torch import distributed, nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8)
        self.layers = nn.Sequential(*layers)
    def forward(self, x, kept):
        return (self.layers(x).square().mean(-1) * kept).sum() / kept.sum()

x = torch.randn(8, 5, 16, generator=torch.Generator().manual_seed(1))
even, uneven = torch.ones(8, 5), torch.ones(8, 5)
uneven[:3, 1:] = 0

def record(folder, model, batches, kept=even, factor=1.0):
    with tensordiff.record(model, folder, gradients=True):
        for rows in batches:
            (factor * model(x[rows], kept[rows]) / len(batches)).backward()
    return model

rank = int(sys.argv[1])
if rank == 0:
    whole = record("whole", Model(), [slice(8)])
    record("whole_uneven", Model(), [slice(8)], uneven)
store = "file://" + os.path.abspath("store")
distributed.init_process_group("gloo", store, rank=rank, world_size=2)
ddp, own = lambda: nn.parallel.DistributedDataParallel(Model()), torch.arange(8).chunk(2)[rank]
sound = record("sound", ddp(), [own])
for ours, theirs in zip(sound.parameters(), whole.parameters()) if rank == 0 else ():
    torch.testing.assert_close(ours.grad, theirs.grad)
record("dealt", ddp(), [slice(rank, 8, 2)])
record("accumulated", ddp(), own.chunk(2))
record("summed", Model(), [own], factor=0.5)
record("doubled", ddp(), [own], factor=2.0)
record("uneven", ddp(), [own], uneven)
record("same_rows", ddp(), [slice(4)])
stale = ddp()
stale.module.layers[3].weight.data *= 1 + 0.1 * rank
record("stale", stale, [own])
mixed = Model()
mixed.layers[0].weight.register_hook(lambda gradient: gradient / 2)
record("mixed", mixed, [own])
distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", JOB, rank], cwd=folder, env=os.environ | loopback)
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return Path(folder)


@pytest.mark.parametrize("name", ["sound", "dealt", "accumulated", "summed"])
def test_ddp_passes_against_one_process(job, name):
    report = compare(job / "whole", job / name, align=True)
    assert report.ok, str(report)
    assert ("which DDP's does not" in " ".join(report.warnings)) == (name == "summed")
    if name != "accumulated":
        assert compare(job / "whole", job / name, trace=True, shards="rank*").ok


def test_the_faults_of_ddp_fail(job):
    reports = {
        name: compare(job / "whole", job / name, align=True)
        for name in ("doubled", "same_rows", "stale", "mixed")
    }
    reports["uneven"] = compare(job / "whole_uneven", job / "uneven", align=True)
    assert {report.verdict for report in reports.values()} == {"fail"}
    assert "mean of their means" in causes(reports["uneven"])
    assert "summed where they should be averaged" in causes(reports["doubled"])
    assert reports["mixed"].first_divergence.key == "layers.0.weight.grad"
    assert not reports["stale"].causes
    stale = reports["stale"].first_divergence
    assert stale.module == "layers.3"
    assert "of 2 ranks of actual, only rank1 differs" in [each.text for each in stale.findings]
