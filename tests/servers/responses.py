"""Responses in the shapes that servers write, from logits that the tests choose."""

import json
from pathlib import Path

import numpy as np

REAL = Path(__file__).parent
VOCABULARY = 60


def logits(positions=12, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal((positions, VOCABULARY))


def noisy(scores, size, seed=1):
    return scores + size * np.random.default_rng(seed).standard_normal(scores.shape)


def log_softmax(scores):
    return scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)


def rows(scores, top=5, chosen=None):
    """For each position: the chosen token, and the likeliest, each with its log-probability."""
    for at, row in enumerate(log_softmax(scores)):
        best = np.argsort(-row).tolist()
        token = (chosen or {}).get(at, best[0])
        yield (f"t{token}", row[token]), [(f"t{each}", row[each]) for each in best[:top]]


def chat(scores, name="a", **how):
    def entry(token, logprob):
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    content = [
        entry(*chosen) | {"top_logprobs": [entry(*each) for each in top]}
        for chosen, top in rows(scores, **how)
    ]
    message = {"role": "assistant", "content": "".join(each["token"] for each in content)}
    choice = {"index": 0, "message": message, "logprobs": {"content": content}}
    return _response(name, "chat.completion", choice)


def completion(scores, name="b", **how):
    """The older form, in which vLLM and SGLang answer /v1/completions."""
    chosen, tops = zip(*rows(scores, **how), strict=True)
    logprobs = {
        "tokens": [token for token, _ in chosen],
        "token_logprobs": [logprob for _, logprob in chosen],
        "top_logprobs": [dict([*top, own]) for own, top in zip(chosen, tops, strict=True)],
        "text_offset": list(range(len(chosen))),
    }
    choice = {"index": 0, "text": "".join(logprobs["tokens"]), "logprobs": logprobs}
    return _response(name, "text_completion", choice | {"matched_stop": 2, "stop_reason": None})


def _response(name, kind, choice):
    choices, usage = [choice | {"finish_reason": "length"}], {"prompt_tokens": 7}
    stamps = {"id": name, "object": kind, "created": 1_700_000_000 + ord(name[0]), "model": name}
    return stamps | {"choices": choices, "usage": usage}


def saved(path, *responses):
    Path(path).write_text("\n".join(map(json.dumps, responses)))
    return path


def tied(scores, at, lead):
    """At that position, the best token leads the runner-up by so much; or trails it."""
    scores, (second, first) = scores.copy(), np.argsort(scores[at])[-2:]
    scores[at, second] = scores[at, first] - lead
    return scores


def candidates(report):
    return next(entry for entry in report.entries if entry.candidates)


def codes(report):
    return [each.code for each in report.undecided]


def with_choice(response, **fields):
    return response | {"choices": [response["choices"][0] | fields]}
