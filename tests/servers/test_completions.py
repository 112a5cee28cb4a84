"""Two servers' responses, and a response against logits. `write.py` made those of llama-server."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tokenizers
from helpers import ROOT, compare, kinds

import tensordiff
from tensordiff._base import limits

from .responses import REAL, VOCABULARY, chat, completion, log_softmax, logits, noisy, saved, tied

SCORES = logits()


def both(expected, actual, **options):
    return compare(saved("expected.json", expected), saved("actual.json", actual), **options)


def candidates(report):
    return next(entry for entry in report.entries if entry.candidates)


def codes(report):
    return [each.code for each in report.undecided]


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ("completion.json", "completion_other_kernels.json"),
        ("completion.json", "native.json"),
        ("completion.json", "chat.json"),
        ("chat.json", "chat_stream.txt"),
        ("logits.npz", "completion.json"),
        ("chat.json", "logits.npz"),
    ],
)
def test_a_sound_llama_server_passes(expected, actual):
    report = compare(REAL / expected, REAL / actual)
    assert report.verdict == "pass"
    assert candidates(report).candidates.positions == 12


@pytest.mark.parametrize("expected", ["completion.json", "logits.npz"])
def test_llama_server_with_a_wrong_rope_base_fails(expected):
    report = compare(REAL / expected, REAL / "completion_wrong_rope_base.json")
    assert report.verdict == "fail"
    assert "no near tie" in report.causes[0]


def test_a_penalty_shows_in_the_tokens_although_the_logprobs_agree():
    report = compare(REAL / "completion.json", REAL / "completion_penalized.json")
    assert (report.verdict, candidates(report).status) == ("fail", "equal")
    assert "penalties" in report.causes[0]


def test_llama_servers_temperature_is_found():
    report = compare(REAL / "completion.json", REAL / "completion_tempered.json")
    assert "is 0.7 times" in candidates(report).findings[0].text


def test_the_two_forms_of_logprobs_pair_and_their_stamps_are_harmless():
    assert both(chat(SCORES), completion(noisy(SCORES, 2e-3), top=3)).verdict == "pass"
    assert both(chat(SCORES), chat(SCORES, "b"), strict=True).verdict == "fail"


def test_the_figures_are_those_of_the_shared_candidates():
    other = noisy(SCORES, 1e-3)
    found = candidates(both(chat(SCORES, top=VOCABULARY), chat(other, top=VOCABULARY))).candidates
    p, q = log_softmax(SCORES), log_softmax(other)
    assert found.median == pytest.approx(np.median(np.abs(p - q).mean(axis=1)))
    assert found.worst == pytest.approx(np.abs(p - q).max())
    assert found.worst_position == np.abs(p - q).max(axis=1).argmax()
    assert found.kl_max == pytest.approx((np.exp(p) * (p - q)).sum(axis=1).max(), rel=1e-3)


@pytest.mark.parametrize(
    ("size", "precision", "verdict"),
    [
        (0.01, None, "pass"),
        (0.01, "float32", "fail"),
        (0.05, None, "undecided"),
        (0.05, "bfloat16", "pass"),
        (0.05, "float16", "fail"),
        (0.4, None, "fail"),
    ],
)
def test_noise_is_held_to_a_precision(size, precision, verdict):
    wide = SCORES + 3 * (SCORES.max(axis=1, keepdims=True) == SCORES)  # no ties
    assert both(chat(wide), chat(noisy(wide, size)), precision=precision).verdict == verdict


def test_logits_in_bfloat16_show_in_their_gaps():
    large = SCORES + 20 + 3 * (SCORES.max(axis=1, keepdims=True) == SCORES)
    rounded = large.astype(ml_dtypes.bfloat16).astype(float)
    report = both(chat(large), chat(rounded))
    assert report.verdict == "pass"
    assert candidates(report).candidates.median_limit == 0.16


@pytest.mark.parametrize(("off", "verdict"), [(0.04, "pass"), (0.08, "undecided"), (0.3, "fail")])
def test_one_position_that_stands_out_does_not_pass(off, verdict):
    other = SCORES.copy()
    other[5, np.argsort(other[5])[-3]] -= off
    assert both(chat(SCORES), chat(other)).verdict == verdict


@pytest.mark.parametrize("temperature", [0.7, 1.006])
def test_a_temperature_fails_however_small(temperature):
    report = both(chat(SCORES), chat(SCORES / temperature))
    assert (report.verdict, kinds(candidates(report))) == ("fail", ["temperature"])


def test_a_candidate_that_one_list_lacks_is_a_difference():
    other = SCORES.copy()
    other[4, np.argsort(other[4])[-2]] -= 30
    wide = {"max_kl": 1e-3}
    assert both(chat(SCORES), chat(other), **wide).verdict == "fail"
    assert both(chat(SCORES), chat(SCORES, top=2), **wide).verdict == "pass"


def after_a_tie(at, lead):
    expected, actual = tied(SCORES, at, lead), noisy(tied(SCORES, at, -lead), 2e-3)
    actual[at + 1 :] = logits(seed=5)[at + 1 :]
    return chat(expected), chat(actual)


def test_nothing_after_a_near_tie_is_judged():
    report = both(*after_a_tie(6, 0.01))
    found = candidates(report).candidates
    assert (report.verdict, found.parts_at, found.near_tie) == ("pass", 6, True)
    assert report.coverage.expected == pytest.approx(7 / 12)
    assert "near tie" in str(report).splitlines()[-1]


def test_a_parting_that_is_no_tie_fails():
    report = both(*after_a_tie(6, 1.0))
    assert (report.verdict, candidates(report).candidates.near_tie) == ("fail", False)
    assert "part at position 6" in report.causes[0]


def test_a_gate_may_accept_a_parting_and_does_not_make_it_a_tie():
    report = both(*after_a_tie(6, 1.0), min_top1=0.8)
    assert (report.verdict, candidates(report).candidates.near_tie) == ("pass", False)


def test_a_tie_at_the_start_leaves_too_little_to_judge():
    assert codes(both(*after_a_tie(2, 0.01))) == ["early_tie"]
    assert both(*after_a_tie(3, 0.01)).verdict == "pass"


def test_sampled_texts_that_part_are_undecided():
    assert codes(both(chat(SCORES, chosen={2: 7}), chat(SCORES, chosen={2: 8}))) == ["sampled"]
    assert both(chat(SCORES), chat(SCORES, chosen={2: 8})).verdict == "fail"


def test_without_candidates_a_tie_does_not_show():
    sides = (chat(tied(SCORES, 6, lead), top=0) for lead in (0.01, -0.01))
    assert "ties_not_shown" in codes(both(*sides))


def test_a_shorter_completion_is_missing_tokens():
    assert both(chat(SCORES), chat(SCORES[:9])).verdict == "fail"
    assert both(chat(SCORES), chat(SCORES[:9]), allow_missing=True).verdict == "pass"


def test_a_prompt_of_another_length_is_the_cause():
    longer = chat(noisy(SCORES, 1.0))
    longer["usage"]["prompt_tokens"] += 1
    assert any("7 tokens in expected, and 8" in text for text in both(chat(SCORES), longer).causes)


@pytest.mark.parametrize("options", [{}, {"max_kl": 1.0}, {"min_top1": 0.1}, {"atol": 5.0}])
def test_a_null_logprob_is_a_nan(options):
    broken = chat(SCORES)
    broken["choices"][0]["logprobs"]["content"][3]["top_logprobs"][2]["logprob"] = None
    assert both(chat(SCORES), broken, **options).verdict == "fail"


def test_nan_on_both_sides_does_not_pass():
    broken = json.loads(re.sub(r'"logprob": [^,]+', '"logprob": null', json.dumps(chat(SCORES))))
    assert both(broken, broken).verdict == "undecided"


def test_lines_pair_in_order_and_batches_by_name():
    first, second = chat(SCORES), chat(logits(seed=3))
    swapped = saved("a.jsonl", first, second), saved("b.jsonl", second, first)
    assert compare(*swapped).verdict == "fail"
    named = [{"custom_id": n, "response": {"body": r}} for n, r in (("x", first), ("y", second))]
    assert compare(saved("a.jsonl", *named), saved("b.jsonl", *named[::-1])).verdict == "pass"


def test_responses_that_share_an_id_are_no_stream():
    lines = [chat(SCORES), chat(logits(seed=3))]
    assert len(compare(*[saved("a.jsonl", *lines)] * 2).entries) == 6


def test_an_error_among_the_responses_fails():
    good, error = chat(SCORES), {"error": {"message": "out of memory"}}
    assert compare(saved("a.jsonl", good, good), saved("b.jsonl", good, error)).verdict == "fail"


def test_the_logprobs_of_a_prompt_are_judged():
    def with_prompt(logprob):
        response = chat(SCORES)
        row = {"17": {"logprob": logprob, "rank": 1, "decoded_token": "a"}}
        return response | {"prompt_logprobs": [None, row]}

    assert both(with_prompt(-0.5), with_prompt(-0.5001)).verdict == "pass"
    assert both(with_prompt(-0.5), with_prompt(-2.5)).verdict == "fail"


def test_a_data_set_with_choices_is_plain_json():
    report = both({"id": 1, "choices": [{"text": "a"}]}, {"id": 2, "choices": [{"text": "a"}]})
    assert report.verdict == "fail"


def test_damage_and_size_are_refused(monkeypatch):
    broken = completion(SCORES)
    broken["choices"][0]["logprobs"]["token_logprobs"].pop()
    with pytest.raises(tensordiff.TensorDiffError, match="not as a server writes them"):
        both(broken, broken)
    monkeypatch.setattr(limits, "LOGGED_NUMBERS", 60)
    assert both(chat(SCORES), chat(SCORES)).ok
    with pytest.raises(tensordiff.TensorDiffError, match="past the limit"):
        both(chat(SCORES), chat(SCORES, top=6))


def test_a_fingerprint_keeps_the_candidates():
    tensordiff.fingerprint(saved("a.json", chat(SCORES)), "a.tdfp")
    assert compare("a.tdfp", "a.json").verdict == "pass"
    assert compare("a.tdfp", saved("b.json", chat(SCORES, top=4))).verdict == "fail"


def test_the_json_report_fits_its_schema():
    import jsonschema

    schema = json.loads((ROOT / "docs/report.schema.json").read_text())
    report = both(*after_a_tie(6, 1.0)).to_dict()
    jsonschema.validate(report, schema)
    assert report["entries"][0]["candidates"]["parts_at"] == 6


# Against a reference's logits.

PROMPT = logits(7, seed=9)


@pytest.fixture
def tokenizer():
    words = {f"t{at}": at for at in range(VOCABULARY)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t0")).save("tokenizer.json")
    return {"tokenizer": "tokenizer.json"}


@pytest.mark.parametrize(
    "rows",
    [SCORES, np.vstack([PROMPT, SCORES]), np.vstack([PROMPT, SCORES, PROMPT[:1]])[None]],
    ids=["of the completion", "with the prompt", "and the last token"],
)
def test_the_rows_of_the_completion_are_found(rows, tokenizer):
    np.save("logits.npy", rows)
    assert compare("logits.npy", saved("a.json", chat(SCORES)), **tokenizer).verdict == "pass"
    report = compare("logits.npy", saved("b.json", chat(SCORES / 0.8)), **tokenizer)
    assert (report.verdict, kinds(candidates(report))) == ("fail", ["temperature"])


def test_logits_that_end_early_leave_tokens_unjudged(tokenizer):
    np.save("logits.npy", SCORES[:8])
    assert compare("logits.npy", saved("a.json", chat(SCORES)), **tokenizer).verdict == "fail"


def test_a_reference_that_generated_may_part_at_a_tie(tokenizer):
    expected, actual = tied(SCORES, 6, 0.01), tied(SCORES, 6, -0.01)
    actual[7:] = logits(seed=5)[7:]
    np.savez("steps.npz", **{f"logits/{at}": row[None] for at, row in enumerate(expected)})
    report = compare("steps.npz", saved("a.json", chat(actual)), **tokenizer)
    assert (report.verdict, candidates(report).candidates.parts_at) == ("pass", 6)


def test_tokens_need_their_tokenizer(tokenizer):
    np.save("logits.npy", SCORES)
    with pytest.raises(tensordiff.TensorDiffError, match="give --tokenizer"):
        compare("logits.npy", saved("a.json", chat(SCORES)))
    report = compare("logits.npy", "a.json", tokenizer=REAL / "tokenizer.json")
    assert not report.ok
    assert "unknown_tokens" in codes(report)


def test_the_bytes_of_llama_servers_tokens_find_their_ids():
    response = json.loads((REAL / "completion_tempered.json").read_text())
    sound = json.loads((REAL / "completion.json").read_text())
    for name, each in (("tempered.json", response), ("sound.json", sound)):
        text = json.dumps(each).replace('"id": ', '"number": ')
        Path(name).write_text(text)
    options = {"tokenizer": REAL / "tokenizer.json"}
    assert compare(REAL / "logits.npz", "sound.json", **options).verdict == "pass"
    report = compare(REAL / "logits.npz", "tempered.json", **options)
    assert (report.verdict, codes(report)) == ("fail", [])
