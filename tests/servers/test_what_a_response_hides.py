"""Short lists of candidates, streams that break off, and fields in no known form."""

import json
from pathlib import Path

import pytest
from helpers import compare

from tensordiff import TensorDiffError

from .responses import chat, codes, logits, saved, tied, with_choice

SCORES = logits()
ERROR = 'error: {"code": 500, "message": "out of memory"}\n'


def both(expected, actual):
    return compare(saved("expected.json", expected), saved("actual.json", actual))


@pytest.mark.parametrize(
    ("lead", "top", "verdict"), [(7, 1, "fail"), (0.01, 1, "undecided"), (0.01, 2, "pass")]
)
def test_a_near_tie_needs_both_tokens_in_both_lists(lead, top, verdict):
    expected, actual = SCORES.copy(), SCORES.copy()
    expected[8, :2], actual[8, :2] = (30, 30 - lead), (30 - lead, 30)
    assert both(chat(expected, top=top), chat(actual, top=top)).verdict == verdict


def test_an_empty_text_does_not_follow_from_a_near_tie():
    expected, actual = chat(tied(SCORES, 8, 0.01)), chat(tied(SCORES, 8, -0.01))
    assert both(expected, actual).ok
    assert both(expected, with_choice(actual, message={"content": ""})).verdict == "fail"


def test_logprobs_in_an_unknown_form_are_plain_values():
    first, second = (
        with_choice(chat(SCORES), logprobs={"values": [x, -1.0]}) for x in (-0.1, -9.0)
    )
    assert both(first, first).ok
    assert both(first, second).verdict == "fail"


def stream(path, last="length", after="data: [DONE]\n"):
    entries = chat(SCORES)["choices"][0]["logprobs"]["content"]
    choices = (
        {"index": 0, "delta": {"content": each["token"]}, "logprobs": {"content": [each]}}
        | {"finish_reason": last if each is entries[-1] else None}
        for each in entries
    )
    chunks = ({"id": "s", "object": "chat.completion.chunk", "choices": [c]} for c in choices)
    Path(path).write_text("".join(f"data: {json.dumps(each)}\n\n" for each in chunks) + after)
    return path


def test_every_line_of_a_stream_counts():
    sound = stream("sound.txt")
    assert compare(sound, stream("a.txt", after=": ping\nevent: done\n")).ok
    assert compare(sound, stream("a.txt", after="data: [DONE]\n* Connection #0 left intact")).ok
    for after in ERROR, json.dumps(chat(SCORES)):
        assert compare(sound, stream("a.txt", after=after)).verdict == "fail"
    with pytest.raises(TensorDiffError, match="no event: 'curl"):
        compare(sound, stream("a.txt", after="curl: (18) transfer closed\n"))


@pytest.mark.parametrize("after", ["", ERROR])
def test_two_streams_that_break_off_are_undecided(after):
    report = compare(stream("a.txt", None, after), stream("b.txt", None, after))
    assert set(codes(report)) == {"answer_not_judged"}
