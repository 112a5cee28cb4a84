"""Log-probabilities, as trainer and sampler save them."""

import numpy as np
import pytest
import torch
from helpers import compare, kinds, only, random, save_npz

VALUES = -np.abs(random(4, 50))


def test_the_figures_of_per_token_values(cli):
    actual = VALUES + 0.05 * random(4, 50, seed=1)
    found = only({"logps": VALUES}, {"logps": actual}).log_probs
    ratio = np.exp(actual.astype(float) - VALUES)
    terms = ratio - 1 - np.log(ratio)
    assert (found.tokens, found.mean_diff, found.max_abs) == pytest.approx(
        (200, np.log(ratio).mean(), np.abs(np.log(ratio)).max())
    )
    assert (found.ratio_mean, found.ratio_min, found.kl, found.kl_worst_sequence) == pytest.approx(
        (ratio.mean(), ratio.min(), terms.mean(), terms.mean(axis=1).max())
    )
    files = save_npz({"logps": VALUES}, "a.npz"), save_npz({"logps": actual}, "b.npz")
    outcome = cli("compare", *files, "--max-kl", "0.01")
    assert (outcome.code, "KL estimate" in outcome.words) == (0, True)


@pytest.mark.parametrize(("key", "logits"), [("old_logprobs", ()), ("logps", "logps"), ("x", "x")])
def test_per_token_values_are_never_put_through_a_softmax(key, logits):
    entry = only({key: VALUES}, {key: VALUES - 0.7}, max_kl=0.01, logits=logits)
    assert (entry.failed, entry.logits) == (True, None)
    with_nan = VALUES.copy()
    with_nan[1, 2] = np.nan
    assert not compare({key: VALUES}, {key: with_nan}, max_kl=0.01, logits=logits).ok


def test_a_gate_on_logits_leaves_other_keys_their_tolerance():
    expected = {"logits": random(3, 20), "logps": VALUES}
    assert not compare(expected, expected | {"logps": VALUES + 1e-3}, max_kl=0.01).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("key", "logits"), [("logprobs", ()), ("x", "x"), ("logits", ())])
def test_another_temperature(key, logits, dtype):
    scores = torch.from_numpy(3 * random(2, 9, 200))
    scores[..., 5] = -torch.inf
    expected, actual = (scores / 0.6).log_softmax(-1), scores.log_softmax(-1).to(dtype)
    entry = only({key: expected}, {key: actual}, logits=logits, ignore_dtype=True)
    assert kinds(entry) == ["temperature"]
    assert "is 0.6 times" in entry.findings[0].text
    actual[1, 8] = actual[0, 0]
    assert "temperature" not in kinds(only({key: expected}, {key: actual}, logits=logits))


def test_a_shift():
    entry = only({"logps": VALUES[:, 1:]}, {"logps": VALUES[:, :-1]})
    assert entry.findings[0].text == "the same values, 1 position later on axis 1"
    hidden = random(2, 20, 16)
    assert kinds(only({"h": hidden[:, :-2]}, {"h": hidden[:, 2:]})) == ["shifted"]
    assert "shifted" not in kinds(only({"h": hidden}, {"h": random(2, 20, 16, seed=1)}))


def test_log_probabilities_are_not_normalised_again():
    whole = torch.from_numpy(random(3, 9, 50)).log_softmax(-1)
    assert not compare({"logprobs": whole}, {"logprobs": whole - 0.7}, max_kl=0.01).ok
