"""A replay also judges the two untouched runs, so it passes nothing that their trace fails."""

import pytest
import torch
from helpers import compare, random
from tiny_models import recorded
from torch import nn

import tensordiff

X = torch.from_numpy(random(2, 8, 32))
MASK = torch.arange(8) < torch.tensor([[8], [3]])


class Pooled(nn.Module):
    """It counts on its padding being zeros."""

    def __init__(self, padding):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Linear(32, 32)
        self.encoder.register_forward_hook(
            lambda module, args, output: output.masked_fill(~MASK[..., None], padding)
        )
        self.eval()

    def forward(self, x, attention_mask):
        return self.encoder(x).sum(1)


@pytest.mark.parametrize(("padding", "found"), [(0, "pass"), (1, "fail"), (torch.nan, "fail")])
def test_what_reaches_the_result_through_the_padding(padding, found):
    report = tensordiff.compare_models(
        expected=Pooled(0), actual=Pooled(padding), args=(X,), kwargs={"attention_mask": MASK}
    )
    assert report.verdict == found
    assert ("the two whole runs" in str(report).replace("\n    ", " ")) == (found == "fail")


def test_rounding_that_ruins_a_weight_is_not_shared_by_the_untouched_run():
    """Two nearly equal rows cancel, and bfloat16 cannot hold their difference."""
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(32, 32, bias=False)).requires_grad_(False).eval()
    reference[0].weight.copy_(1 + 0.004 * torch.randn(32, 32))
    x = torch.tensor([1.0, -1.0]).repeat(8, 16)
    port = nn.Sequential(nn.Linear(32, 32, bias=False)).requires_grad_(False).eval().bfloat16()
    port.load_state_dict(reference.state_dict())
    recorded("port", port, lambda model: model(x.bfloat16()))
    assert not compare(
        recorded("reference", reference, lambda model: model(x)), "port", trace=True
    ).ok
    with tensordiff.replay(reference, "port", out="replayed"):
        reference(x)
    assert compare("replayed", "port", trace=True).first_divergence.module == "0"


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.seen, self.total, self.calls = nn.Linear(32, 32), [], torch.zeros(32), 0
        self.requires_grad_(False).eval()

    def forward(self, x):
        self.seen.append(self.fc(x))
        self.total += x.sum((0, 1))
        self.calls += 1
        return sum(self.seen) + self.total / self.calls


def test_the_untouched_run_leaves_a_model_s_own_state_as_it_was():
    recorded("port", Remembering(), lambda model: [model(X + n) for n in range(3)])
    with tensordiff.replay(reference := Remembering(), "port", out="replayed"):
        for step in range(3):
            reference(X + step)
    assert compare("replayed", "port", trace=True).ok
    assert (reference.calls, len(reference.seen)) == (3, 3)
