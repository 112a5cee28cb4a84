"""history, --adapter, and optimizer state."""

import copy
import itertools
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from helpers import by_key, compare, kinds, random, save_safetensors
from torch import nn

from tensordiff import TensorDiffError


def run(rates, steps=None, spoil=lambda step, weights: None):
    weights = {f"layers.{n}.weight": random(32, 32, seed=n) for n in range(3)}
    weights["norm.weight"], weights["bias"] = np.ones(32, "f4"), np.zeros(32, "f4")
    states = []
    for number, (step, rate) in enumerate(zip(steps or range(2, 99, 2), [0, *rates], strict=False)):
        for seed, key in enumerate(key for key in weights if "norm" not in key):
            weights[key] = weights[key] + rate * random(*weights[key].shape, seed=9 * number + seed)
        spoil(number, weights)
        save_safetensors(weights, f"run/checkpoint-{step}/model.safetensors")
        states.append(dict(weights))
    return states


def test_the_figures_and_what_never_moved(cli):
    states = run([1e-3] * 6)
    found = cli("history", "run", "--json").json
    assert found["checkpoints"][-3:] == [f"run/checkpoint-{n}" for n in (10, 12, 14)]
    entries = {entry["key"]: entry for entry in found["entries"]}
    series = [state["layers.1.weight"] for state in states]
    oracle = [np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in itertools.pairwise(series)]
    assert entries["layers.1.weight"]["rel_l2"] == pytest.approx(oracle, rel=1e-4)
    assert [key for key, entry in entries.items() if entry["unchanged"]] == ["norm.weight"]
    shown = cli("history", "run", "--report", "html=h.html")
    assert (shown.code, found["first_anomaly"]) == (0, None)
    assert "Never moved (1): norm.weight" in shown.words
    assert "layers.{0-2}.weight" in shown.words
    assert "norm.weight" in Path("h.html").read_text()


@pytest.mark.parametrize(
    ("rates", "steps"),
    [
        ([1e-4, 3e-4, 5e-4, 1e-3, 5e-4, 1e-4, 1e-6], None),
        ([0, 1e-3, 2e-3], None),
        ([1e-4, 2e-4, 2e-2], [1, 2, 3, 500]),
    ],
)
def test_warm_up_decay_and_uneven_gaps_are_no_anomaly(rates, steps, cli):
    run(rates, steps)
    assert cli("history", "run").code == 0


@pytest.mark.parametrize("kind", ["jump", "nonfinite", "lost"])
def test_the_first_anomaly(kind, cli):
    def spoil(number, weights):
        if number == 4:
            weights["layers.1.weight"] *= 1.05 if kind == "jump" else np.nan
            weights.pop("layers.1.weight" if kind == "lost" else "", None)

    run([1e-3] * 6, spoil=spoil)
    outcome = cli("history", "run", "--json")
    found = outcome.json["first_anomaly"]
    assert (outcome.code, found["kind"]) == (1, kind)
    assert (found["checkpoint"], found["key"]) == ("run/checkpoint-10", "layers.1.weight")


@pytest.mark.parametrize(("key", "at"), [("layers.1.weight", 1), ("norm.weight", 4)])
def test_a_jump_without_a_past(key, at, cli):
    def spoil(number, weights):
        weights[key] = weights[key] * (30 if number == at else 1)

    run([1e-3] * 6, spoil=spoil)
    found = cli("history", "run", "--json").json["first_anomaly"]
    assert (found["checkpoint"], found["key"]) == (f"run/checkpoint-{2 + 2 * at}", key)


def test_a_steady_divergence(cli):
    run([1e-4 * 6**n for n in range(7)])
    assert cli("history", "run").code == 1


def test_frozen_is_a_gate(cli):
    run([1e-3])
    codes = [cli("history", "run", "--frozen", glob).code for glob in ("norm*", "*weight", "", "x")]
    assert codes == [0, 1, 1, 2]
    assert cli("history", "run/checkpoint-2").code == 2


class Transposed(nn.Module):
    """As GPT-2 stores its weights."""

    def __new__(cls, *sizes):
        from transformers.pytorch_utils import Conv1D

        return Conv1D(*sizes)


def base(linear=nn.Linear):
    torch.manual_seed(0)
    parts = {"embed": nn.Embedding(32, 32), "q": linear(32, 32), "up": linear(32, 48)}
    return nn.ModuleDict(parts | {"conv": nn.Conv2d(4, 8, 3), "head": nn.Linear(48, 3)})


def adapted(model, size=0.05, **settings):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q", "up"]} | settings)
    tuned = peft.get_peft_model(copy.deepcopy(model), config)
    for parameter in (p for p in tuned.parameters() if p.requires_grad):
        parameter.data += size * torch.randn_like(parameter)
    tuned.save_pretrained("adapter", save_embedding_layers=False)
    return tuned


SETTINGS = [
    {},
    {"use_rslora": True, "rank_pattern": {"up": 8}, "alpha_pattern": {"^q": 3}},
    {"target_modules": ["embed", "conv", "q"], "modules_to_save": ["head"], "bias": "lora_only"},
    {"fan_in_fan_out": True},
    {"fan_in_fan_out": True, "target_modules": ["q"]},
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("settings", SETTINGS)
def test_peft_s_own_merge_passes(settings, dtype):
    model = base(Transposed if settings.get("fan_in_fan_out") else nn.Linear).to(dtype)
    merged = adapted(model, **settings).merge_and_unload()
    assert compare(model, merged, adapter="adapter").ok
    assert not compare(model, merged).ok


@pytest.mark.parametrize("size", [0.05, 0.0003])
def test_a_merge_that_was_left_out_or_scaled(size):
    model = base().bfloat16()
    tuned = adapted(model, size)
    assert compare(model, copy.deepcopy(tuned).merge_and_unload(), adapter="adapter").ok
    assert kinds(by_key(compare(model, model, adapter="adapter"))["q.weight"]) == ["unmerged"]
    tuned.base_model.model["up"].scaling["default"] *= 2
    entries = by_key(compare(model, tuned.merge_and_unload(), adapter="adapter"))
    assert (entries["q.weight"].failed, entries["up.weight"].failed) == (False, True)
    assert size < 0.01 or "about 2 times" in entries["up.weight"].findings[0].text


@pytest.mark.parametrize("change", [{"use_dora": True}, {"peft_type": "IA3"}, {"r": 9}])
def test_an_adapter_that_cannot_be_merged_is_trouble(change):
    adapted(base())
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TensorDiffError, match="--adapter"):
        compare(base(), base(), adapter="adapter")


def trained(forget_at=None, steps=6, rate=1e-3, groups=lambda model: model.parameters()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(groups(model), rate)
    for step in range(steps):
        if step == forget_at:
            optimizer.state.clear()
        (1e-2 * model(torch.ones(8)).square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": steps}


def test_a_resume_that_went_wrong_leads_with_its_cause():
    report = compare(trained(), trained(forget_at=4))
    assert report.causes == ("the optimizer of actual began again: its step is 2, not 6",)
    assert kinds(by_key(report)["optimizer/state/0/step"]) == ["restarted"]
    assert str(report).index("began again") < str(report).index("weight")
    assert "different steps" in compare(trained(), trained(steps=2)).causes[0]
    assert compare(trained(), trained(rate=1e-2)).causes == (
        "the learning rate is 0.01, not 0.001",
    )
    states = ({"rng_state": torch.Generator().manual_seed(n).get_state()} for n in (0, 1))
    assert "random state" in compare(*(trained() | state for state in states)).causes[0]


def test_a_parameter_is_named_only_where_the_checkpoint_determines_it():
    def names(groups):
        entries = compare(*[trained(groups=groups)] * 2).entries
        return [entry.parameter for entry in entries if entry.key.endswith("exp_avg")]

    assert names(lambda model: model.parameters())[2:4] == ["model/1.weight", "model/1.bias"]
    assert names(lambda model: [model[1].weight, model[2].bias]) == [None, "model/2.bias"]
    assert names(lambda model: [model[1].weight, model[0].weight]) == [None, None]
    assert names(lambda model: [("b", model[1].weight)]) == ["b"]


def test_a_zeroed_moment_fails_under_strict():
    actual = trained()
    actual["optimizer"]["state"][0]["exp_avg_sq"].zero_()
    assert [compare(trained(), actual, strict=strict).ok for strict in (False, True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("step", "cause"), [(6, "began again"), (2, "different steps")])
def test_a_trainer_whose_scheduler_began_again_is_not_at_another_step(step, cause):
    for name, forget_at, epoch, global_step in (("a", None, 6, 6), ("b", 4, 2, step)):
        Path(name).mkdir()
        torch.save(trained(forget_at)["optimizer"], f"{name}/optimizer.pt")
        torch.save({"last_epoch": epoch}, f"{name}/scheduler.pt")
        Path(name, "trainer_state.json").write_text(json.dumps({"global_step": global_step}))
    assert cause in compare("a", "b").causes[0]
