"""Two servers' responses. `write.py` made those of llama-server."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from helpers import ROOT, compare, kinds

import tensordiff
from tensordiff._base import limits

from .responses import (
    REAL,
    VOCABULARY,
    candidates,
    chat,
    codes,
    completion,
    log_softmax,
    logits,
    noisy,
    saved,
    tied,
    with_choice,
)

SCORES = logits()


def both(expected, actual, **options):
    return compare(saved("expected.json", expected), saved("actual.json", actual), **options)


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
    assert "not a near tie" in report.causes[0]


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
    assert "diverge at position 6" in report.causes[0]


def test_a_gate_may_accept_a_parting_and_does_not_make_it_a_tie():
    report = both(*after_a_tie(6, 1.0), min_top1=0.8)
    assert (report.verdict, candidates(report).candidates.near_tie) == ("pass", False)


def test_a_tie_at_the_start_leaves_too_little_to_judge():
    assert codes(both(*after_a_tie(2, 0.01))) == ["early_tie"]
    assert both(*after_a_tie(3, 0.01)).verdict == "pass"


def test_early_ties_need_other_completions_that_get_further():
    early, whole = after_a_tie(0, 0.01), (chat(SCORES), chat(SCORES))

    def verdict(*pairs):
        sides = (saved(f"{at}.jsonl", *side) for at, side in enumerate(zip(*pairs, strict=True)))
        return compare(*sides).verdict

    assert verdict(*[early] * 5) == verdict(early, whole, whole) == "undecided"
    assert verdict(early, whole, whole, whole) == "pass"


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"finish_reason": "stop"}, "pass"),
        ({"finish_reason": "abort"}, "fail"),
        ({"finish_reason": None}, "fail"),
        ({"message": {"content": "something else"}}, "fail"),
    ],
)
def test_a_tie_excuses_only_what_follows_from_it(fields, verdict):
    expected, actual = after_a_tie(6, 0.01)
    assert both(expected, with_choice(actual, **fields)).verdict == verdict


def test_a_tie_does_not_excuse_a_later_nan():
    expected, actual = after_a_tie(6, 0.01)
    actual["choices"][0]["logprobs"]["content"][9]["logprob"] = None
    assert codes(both(expected, actual)) == ["nan_in_a_result"]


def test_trouble_on_both_sides_is_no_agreement():
    for trouble in (
        {"error": {"message": "no memory"}},
        with_choice(chat(SCORES), finish_reason="abort"),
    ):
        path = saved("a.jsonl", chat(SCORES), trouble)
        assert set(codes(compare(path, path))) == {"answer_not_judged"}


def with_a_call(arguments, name="call-1", **more):
    call = {"id": name, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return with_choice(chat(SCORES), message={"content": None, "tool_calls": [call | more]})


def test_a_tool_call_is_judged_by_its_name_and_arguments():
    assert both(with_a_call('{"id":1}'), with_a_call('{"id": 1}', "call-2", index=0)).ok
    assert both(with_a_call('{"id":1}'), with_a_call('{"id":2}')).verdict == "fail"
    assert both(with_a_call('{"id":1}'), with_a_call('{"id":1')).verdict == "fail"
    assert both(with_a_call({"id": 1}), with_a_call({"id": 2})).verdict == "fail"


@pytest.mark.parametrize(("rest", "verdict"), [("1}", "pass"), ("2}", "fail")])
def test_the_pieces_of_a_streamed_tool_call_are_joined(rest, verdict):
    first = with_a_call('{"id":', index=0)
    first["choices"][0]["delta"] = first["choices"][0].pop("message")
    delta = {"tool_calls": [{"index": 0, "type": "function", "function": {"arguments": rest}}]}
    second = first | {"choices": [{"index": 0, "delta": delta}]}
    whole = saved("a.json", with_a_call('{"id":1}'))
    assert compare(whole, saved("b.jsonl", first, second)).verdict == verdict


def test_reasoning_pairs_under_both_its_names():
    def saying(**fields):
        return with_choice(chat(SCORES), message={"content": "yes"} | fields)

    assert both(saying(reasoning="so"), saying(reasoning_content="so")).ok
    assert both(saying(), saying(reasoning_content="")).ok
    assert both(saying(reasoning="so"), saying(reasoning_content="no")).verdict == "fail"


@pytest.mark.parametrize(("whole", "verdict"), [(-3.0, "pass"), (-3.5, "fail")])
def test_parts_of_characters_that_a_server_merged_are_left_out(whole, verdict):
    def listing(candidates):
        response = completion(SCORES)
        response["choices"][0]["logprobs"]["top_logprobs"][3] |= candidates
        return response

    sides = listing({"\ufffd": -1.0, "a": -3.0}), listing({"\ufffd": -2.0, "a": whole})
    assert both(*sides).verdict == verdict


def test_other_prompts_fail_even_at_a_near_tie():
    def prompted(own, other):
        row = {own: {"logprob": -1.0}, other: {"logprob": -1.001}}
        return chat(SCORES) | {"prompt_logprobs": [None, *[{"7": {"logprob": -1.0}}] * 5, row]}

    assert "different prompts" in both(prompted("1", "2"), prompted("2", "1")).causes[0]
    assert both(prompted("1", "2"), prompted("1", "2")).ok


def test_two_tokens_with_one_text_are_told_apart_by_their_ids():
    def unspelled(response):
        text = re.sub(r'"token": "t(\d+)"', r'"token": "", "id": \1', json.dumps(response))
        return json.loads(re.sub(r'"bytes": \[.*?\]', '"bytes": []', text))

    expected = unspelled(chat(SCORES))
    assert both(expected, unspelled(chat(SCORES, chosen={2: 8}))).verdict == "fail"
    assert both(expected, expected).ok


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
