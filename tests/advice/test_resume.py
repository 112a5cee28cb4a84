"""Whose optimizer state an entry is, and why a resumed run went astray."""

import json
from pathlib import Path

import pytest
import torch
from helpers import by_key, compare, kinds
from torch import nn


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
    assert report.causes == ("the optimizer of actual was reset: its step is 2, not 6",)
    assert kinds(by_key(report)["optimizer/state/0/step"]) == ["restarted"]
    assert str(report).index("was reset") < str(report).index("weight")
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


def test_a_zeroed_moment_fails():
    actual = trained()
    actual["optimizer"]["state"][0]["exp_avg_sq"].zero_()
    assert compare(trained(), actual).verdict == "fail"


@pytest.mark.parametrize(("step", "cause"), [(6, "was reset"), (2, "different steps")])
def test_a_trainer_whose_scheduler_began_again_is_not_at_another_step(step, cause):
    for name, forget_at, epoch, global_step in (("a", None, 6, 6), ("b", 4, 2, step)):
        Path(name).mkdir()
        torch.save(trained(forget_at)["optimizer"], f"{name}/optimizer.pt")
        torch.save({"last_epoch": epoch}, f"{name}/scheduler.pt")
        Path(name, "trainer_state.json").write_text(json.dumps({"global_step": global_step}))
    assert cause in compare("a", "b").causes[0]


@pytest.mark.parametrize("kind", ["markdown", "junit", "tsv", "html", "json"])
def test_every_report_gives_the_cause(cli, kind):
    torch.save(trained(), "a.pt")
    torch.save(trained(forget_at=3), "b.pt")
    assert (
        "the optimizer of actual was reset" in cli("compare", "a.pt", "b.pt", "--report", kind).out
    )
