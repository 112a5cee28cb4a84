"""history: a tensor may not hold more infinities than before (docs/training.md, "History")."""

import pytest
import safetensors.torch
import torch
from helpers import placed
from torch import nn

STEPS = 5

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def train(dtype, spoil=lambda step, saved: None):
    """Saves each step of a real run. Its causal mask holds -inf from the start."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))
    model.register_buffer("mask", torch.full((8, 8), -torch.inf).triu(1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(16, 32)), torch.randn(16, 8)).backward()
        optimizer.step()
        saved = {key: value.to(dtype, copy=True) for key, value in model.state_dict().items()}
        spoil(step, saved)
        safetensors.torch.save_file(saved, placed(f"run/checkpoint-{step}/model.safetensors"))


def first_anomaly(cli):
    outcome = cli("history", "run", "--json")
    found = outcome.json["first_anomaly"]
    assert (outcome.code, outcome.json["ok"]) == ((1, False) if found else (0, True))
    assert not any(e["unchanged"] for e in outcome.json["entries"] if e["key"].endswith("weight"))
    return found and (found["checkpoint"], found["key"], found["kind"])


def test_infinities_that_were_always_there_are_no_anomaly(cli, dtype):
    train(dtype)
    assert first_anomaly(cli) is None


@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
@pytest.mark.parametrize("since", [2, 4, STEPS])
def test_one_new_infinity_in_a_weight_is_the_first_anomaly(cli, dtype, since, value):
    # All other elements take their usual small step, so there is no jump to give it away.
    def spoil(step, saved):
        if step >= since:
            saved["2.weight"][3, 5] = value

    train(dtype, spoil)
    assert first_anomaly(cli) == (f"run/checkpoint-{since}", "2.weight", "nonfinite")


def test_one_more_infinity_among_many_is_an_anomaly(cli, dtype):
    def spoil(step, saved):
        if step >= 4:
            saved["mask"][7, 0] = -torch.inf

    train(dtype, spoil)
    assert first_anomaly(cli) == ("run/checkpoint-4", "mask", "nonfinite")


def test_one_infinity_fewer_is_no_anomaly(cli, dtype):
    def spoil(step, saved):
        if step >= 4:
            saved["mask"][0, 7] = 0

    train(dtype, spoil)
    assert first_anomaly(cli) is None
