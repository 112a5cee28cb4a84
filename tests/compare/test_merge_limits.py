"""--adapter: each element must be within rounding, however little it adds to the norm.

docs/training.md gives "rounding" no number. These tests hold it to 2 eps of the merged weight
plus 1 eps of the largest update, where float32 counts as having an eps of 2^-21.
"""

import copy

import peft
import pytest
import torch
from helpers import compare
from torch import nn

EPS = {torch.float32: 2.0**-21, torch.bfloat16: 2.0**-7}
MOST_LEFT = 0.4  # of the update's norm
OUTLIER = (5, 9)

pytestmark = pytest.mark.parametrize("dtype", EPS, ids=str)
both_sides = pytest.mark.parametrize(
    ("share", "failed"), [(0.8, []), (1.2, ["up.weight"])], ids=["inside", "outside"]
)


class Merge:
    """peft's own merge, to be spoiled through `weight`, and the exact update beside it."""

    def __init__(self, dtype, rank):
        torch.manual_seed(0)
        self.base = nn.ModuleDict({"q": nn.Linear(64, 64), "up": nn.Linear(64, 96)}).to(dtype)
        # 2 eps of 1.75 are 3.5 steps of bfloat16, so 3 steps are inside and 4 are outside.
        self.base["up"].weight.data[OUTLIER] = 1.75
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q", "up"])
        tuned = peft.get_peft_model(copy.deepcopy(self.base), config).requires_grad_(False)
        for name in ("q", "up"):
            tuned.base_model.model[name].lora_B["default"].weight.normal_(std=0.03)
        tuned.save_pretrained("adapter", save_embedding_layers=False)
        layer = tuned.base_model.model["up"]
        a, b = (factor["default"].weight.double() for factor in (layer.lora_A, layer.lora_B))
        self.update = 2 * b @ a
        self.exact = self.base["up"].weight.data.double() + self.update
        self.rounded = self.exact.to(dtype).double()
        self.merged = tuned.merge_and_unload()
        self.weight = self.merged["up"].weight.data

    def failed(self):
        # The rule on the norm is far from failing, so it is the elements that decide.
        assert (self.weight - self.exact).norm() < MOST_LEFT / 2 * self.update.norm()
        report = compare(self.base, self.merged, adapter="adapter")
        keys = [entry.key for entry in report.entries if entry.failed]
        assert report.ok == (not keys)
        return keys


@both_sides
def test_a_large_weight_may_be_off_by_two_eps_of_itself(dtype, share, failed):
    merge = Merge(dtype, rank=4)
    merge.weight[OUTLIER] = merge.rounded[OUTLIER] * (1 + share * 2 * EPS[dtype])
    assert merge.failed() == failed


@both_sides
def test_a_weight_near_zero_may_be_off_by_one_eps_of_the_largest_update(dtype, share, failed):
    merge = Merge(dtype, rank=1)  # at higher ranks, the largest update is only bounded
    at = torch.unravel_index(merge.exact.abs().argmin(), merge.exact.shape)
    merge.weight[at] = merge.rounded[at] + share * EPS[dtype] * merge.update.abs().max()
    assert merge.failed() == failed


def test_one_row_that_was_not_merged_fails(dtype):
    merge = Merge(dtype, rank=4)
    assert merge.failed() == []
    merge.weight[40] = merge.base["up"].weight.data[40]
    assert merge.failed() == ["up.weight"]
