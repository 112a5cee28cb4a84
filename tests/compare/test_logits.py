import numpy as np
import pytest
import torch
from helpers import compare, config, only, random, save_npz
from tokenizers import Tokenizer, models

from tensordiff import TensorDiffError

EXPECTED = 3 * random(2, 9, 50)
ACTUAL = EXPECTED + random(2, 9, 50, seed=1)


@pytest.mark.parametrize("shape", [(2, 9, 50), (40,), (17, 150_000)])
def test_figures_against_torch(shape):
    e = torch.from_numpy(3 * random(*shape)).double()
    a = e + torch.from_numpy(random(*shape, seed=1))
    found = only({"logits": e}, {"logits": a}, top_k=3).logits
    kl = torch.nn.functional.kl_div(
        a.log_softmax(-1), e.log_softmax(-1), reduction="none", log_target=True
    ).sum(-1)
    tops = e.topk(3).indices, a.topk(3).indices
    assert (found.kl_mean, found.kl_max) == pytest.approx((kl.mean().item(), kl.max().item()))
    assert found.top1_agreement == pytest.approx(
        (e.argmax(-1) == a.argmax(-1)).double().mean().item()
    )
    shared = (tops[0][..., None] == tops[1][..., None, :]).any(-1)
    assert found.topk_overlap == pytest.approx(shared.double().mean().item())
    assert kl[found.worst.position] == kl.max()
    last = a.reshape(-1, shape[-1])[-1].softmax(-1)
    assert [token.id for token in found.last.actual_top] == last.topk(3).indices.tolist()
    assert [t.probability for t in found.last.actual_bottom] == pytest.approx(
        last.topk(3, largest=False).values.tolist()
    )


def test_which_keys_are_logits():
    dump = dict.fromkeys(("out/logits", "lm_head.output", "scores", "hidden"), EXPECTED)
    assert [bool(e.logits) for e in compare(dump, dump, logits="sco*").entries] == [
        True,
        True,
        True,
        False,
    ]


def test_tokens_are_shown_as_text(cli):
    Tokenizer(models.WordLevel({f"word{n}": n for n in range(50)}, "word0")).save("tokenizer.json")
    paths = save_npz({"logits": EXPECTED}, "a.npz"), save_npz({"logits": ACTUAL}, "b.npz")
    shown = cli("compare", *paths, "--tokenizer", "tokenizer.json").out
    assert f"'word{EXPECTED[-1, -1].argmax()}'" in shown
    assert f"'word{ACTUAL[-1, -1].argmin()}'" in shown
    assert cli("compare", *paths, "--tokenizer", "a.npz").code == 2


def test_gates_stand_in_for_the_element_tolerance():
    sides = {"logits": EXPECTED}, {"logits": ACTUAL}
    found = only(*sides).logits
    assert only(*sides, min_top1=found.top1_agreement, max_kl=found.kl_max).status == "close"
    assert not compare(*sides, min_top1=found.top1_agreement + 0.01).ok
    assert not compare(*sides, max_kl=found.kl_max * 0.99).ok
    assert compare(sides[0], {"logits": EXPECTED + 5}, max_kl=1e-9).ok


def test_gates_pass_no_nan_and_no_other_entry():
    broken = EXPECTED.copy()
    broken[0, 0, 0] = np.nan
    assert not compare({"logits": EXPECTED}, {"logits": broken}, min_top1=0).ok
    assert not compare(
        {"logits": EXPECTED, "h": EXPECTED}, {"logits": ACTUAL, "h": ACTUAL}, max_kl=99
    ).ok
    with pytest.raises(TensorDiffError, match="no logits"):
        compare({"h": EXPECTED}, {"h": EXPECTED}, max_kl=1)


def test_tokens_that_both_sides_ban():
    banned = EXPECTED.copy()
    banned[..., 7] = -np.inf
    assert only({"logits": banned}, {"logits": banned + 1}).logits.kl_max < 1e-9
    assert only({"logits": EXPECTED}, {"logits": banned}).logits.kl_max == np.inf


def test_a_rule_outranks_a_gate():
    rules = config('[[rule]]\nmatch = "logits"\nexact = true')
    assert not compare({"logits": EXPECTED}, {"logits": 3 * EXPECTED}, min_top1=1, config=rules).ok


def test_a_mask_excuses_no_infinity_at_a_kept_position():
    banned, mask = EXPECTED.copy(), np.ones((2, 9))
    banned[0, 0, EXPECTED[0, 0].argmin()] = -np.inf
    sides = {"logits": EXPECTED, "m": mask}, {"logits": banned, "m": mask}
    assert not compare(*sides, min_top1=1, trace=True, mask="m").ok
    mask[0, 0] = 0
    assert compare(*sides, min_top1=1, trace=True, mask="m").ok
