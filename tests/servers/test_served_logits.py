"""A server's response against a reference's logits."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from helpers import compare, kinds

import tensordiff

from .responses import (
    REAL,
    VOCABULARY,
    candidates,
    chat,
    codes,
    logits,
    saved,
    tied,
    with_choice,
)

SCORES = logits()
PROMPT = logits(6, seed=9)  # the last of its 7 tokens gives the first row of the completion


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


ONE_MORE = np.vstack([SCORES, logits(1, seed=11)])
GREEDY = SCORES.argmax(axis=1).tolist()


def against_one_pass(response, tokenizer, fed=None):
    """Of a prompt of 7 tokens, and the whole completion."""
    ids = {"input_ids": np.array([[*range(7), *fed]])} if fed else {}
    np.savez("logits.npz", logits=np.vstack([PROMPT, ONE_MORE])[None], **ids)
    return compare("logits.npz", saved("a.json", response), **tokenizer)


@pytest.mark.parametrize("usage", [{}, {"prompt_tokens": 7}])
def test_logprobs_that_are_one_position_late_do_not_pass(usage, tokenizer):
    late = chat(ONE_MORE[1:], chosen=dict(enumerate(GREEDY))) | {"usage": usage}
    assert codes(against_one_pass(late, tokenizer)) == ["rows_unknown"]
    assert against_one_pass(late, tokenizer, GREEDY).verdict == "fail"
    assert against_one_pass(chat(SCORES) | {"usage": usage}, tokenizer).ok


@pytest.mark.parametrize("fed", [None, GREEDY])
def test_the_length_of_the_prompt_shows_a_lost_first_token(fed, tokenizer):
    assert codes(against_one_pass(chat(ONE_MORE[1:]), tokenizer, fed)) == ["rows_unknown"]
    assert against_one_pass(chat(SCORES), tokenizer, fed).ok


def test_the_length_of_the_prompt_lines_up_a_sampled_text(tokenizer):
    assert against_one_pass(chat(SCORES, chosen={3: 5}), tokenizer).ok


@pytest.mark.parametrize("count", [1, 5, 11])
def test_a_server_that_stops_before_the_reference_misses_tokens(count, tokenizer):
    assert against_one_pass(chat(SCORES[:count]), tokenizer, GREEDY).verdict == "fail"
    np.savez("steps.npz", **{f"logits/{at}": row[None] for at, row in enumerate(SCORES)})
    assert compare("steps.npz", "a.json", **tokenizer).verdict == "fail"
    assert compare("steps.npz", "a.json", allow_missing=True, **tokenizer).ok


def test_the_padding_of_a_batch_is_no_missing_token(tokenizer):
    rows = np.vstack([PROMPT, ONE_MORE])
    path = saved("a.jsonl", chat(SCORES), chat(SCORES[:8]))
    for rest, verdict in (([0] * 4, "pass"), (GREEDY[8:], "fail")):
        ids = [[*range(7), *GREEDY], [*range(7), *GREEDY[:8], *rest]]
        np.savez("logits.npz", logits=np.stack([rows, rows]), input_ids=np.array(ids))
        assert compare("logits.npz", path, **tokenizer).verdict == verdict


def test_the_last_token_is_held_to_the_references(tokenizer):
    assert against_one_pass(chat(SCORES, chosen={11: 5}), tokenizer, GREEDY).verdict == "fail"
    assert against_one_pass(chat(SCORES, chosen={11: 5}), tokenizer, [*GREEDY[:11], 5]).ok


@pytest.mark.parametrize("is_stacked", [True, False])
def test_the_ids_that_generate_returns_judge_the_sampler(is_stacked, tokenizer):
    steps = {f"logits/{at}": row[None] for at, row in enumerate(SCORES)}
    rows = {"logits": SCORES} if is_stacked else steps
    np.savez("generated.npz", ids=np.array([[*range(7), *GREEDY]]), **rows)
    np.savez("prompt.npz", ids=np.arange(20)[None], **rows)
    for reference in "generated.npz", "prompt.npz":
        assert compare(reference, saved("a.json", chat(SCORES)), **tokenizer).ok
    other = saved("a.json", chat(SCORES, chosen={11: 5}))
    assert compare("generated.npz", other, **tokenizer).verdict == "fail"


def test_what_logits_cannot_judge_does_not_pass(tokenizer):
    sound = chat(SCORES)
    bare = sound["choices"][0] | {"index": 1, "logprobs": None}
    prompted = sound | {"prompt_logprobs": [None, {"17": {"logprob": -0.5}}]}
    for response in (sound | {"choices": [*sound["choices"], bare]}, prompted):
        assert set(codes(against_one_pass(response, tokenizer))) == {"answer_not_judged"}
    assert against_one_pass(prompted, tokenizer | {"exclude": ["*prompt/*"]}).ok
    assert against_one_pass(with_choice(sound, finish_reason="abort"), tokenizer).verdict == "fail"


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
