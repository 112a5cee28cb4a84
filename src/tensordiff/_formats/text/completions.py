"""Saved responses of OpenAI-style servers: one, a list, JSON Lines, or a stream's chunks."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensordiff._base import keys
from tensordiff._base.errors import FormatError
from tensordiff._conventions import servers
from tensordiff._formats.interface import Contents, parse_json
from tensordiff._model.dump import Holds
from tensordiff._tensor.logged import Completion, Position, Token
from tensordiff._tensor.printed import PrintedTensor

from .curves import check_size
from .fields import fields_of
from .parsed import Document, Log, Parsed

_Json = dict[str, Any]
_EVENT, _ERROR_EVENT, _END_OF_A_STREAM = "data:", "error:", "[DONE]"
_WITHOUT_DATA = (":", "event:", "id:", "retry:")  # the other lines of server-sent events
_SAID_AGAIN = ("role", "id", "type", "finish_reason")  # by a stream; its other texts come in pieces


def read(parsed: Parsed) -> Contents | None:
    records = [_as_openai(record) for record in _records(parsed) if isinstance(record, dict)]
    if not any(_is_a_response(body) for _, body in records):
        return None
    if isinstance(parsed, Document) and isinstance(parsed.value, list):
        if len(records) < len(parsed.value):
            raise FormatError("it holds completions, and values that are not responses")
    root: dict[str, Any] = {}
    try:
        responses = _joined(records)
        for number, (name, body) in enumerate(responses):
            prefix = name or (str(number) if responses[1:] else "")
            for key, leaf in _entries(body):
                if keys.join(prefix, key) in root:
                    raise FormatError(f"it holds {keys.join(prefix, key)} twice")
                root[keys.join(prefix, key)] = leaf
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        what = f"{type(error).__name__}: {error}"
        raise FormatError(f"its logprobs are not as a server writes them ({what})") from None
    return Contents(root, _holds=Holds.COMPLETIONS)


def _records(parsed: Parsed) -> list[Any]:
    if isinstance(parsed, Document):
        return parsed.value if isinstance(parsed.value, list) else [parsed.value]
    if not (isinstance(parsed, Log) and parsed.text.lstrip().startswith(_EVENT + " {")):
        return []
    records, has_ended = [], False
    for line in filter(None, map(str.strip, parsed.text.split("\n"))):
        is_an_event = line.startswith((_EVENT, _ERROR_EVENT, "{"))
        if line.endswith(_END_OF_A_STREAM):
            has_ended = True  # curl may go on with words of its own
        elif is_an_event:
            records.append(_event(line))
            has_ended = False
        elif not (has_ended or line.startswith(_WITHOUT_DATA)):
            raise FormatError(f"its stream has a line that is no event: {line[:60]!r}")
    return records


def _event(line: str) -> Any:
    if line.startswith(_ERROR_EVENT):  # as llama-server sends one
        return {"error": parse_json(line.removeprefix(_ERROR_EVENT))}
    return parse_json(line.removeprefix(_EVENT))


def _as_openai(record: _Json) -> tuple[str, _Json]:
    """With its name, if a batch gave it one."""
    if "custom_id" in record and isinstance(response := record.get("response"), dict):
        if isinstance(body := response.get("body"), dict):
            return str(record["custom_id"]), body | {
                "error": record.get("error") or body.get("error")
            }
    if "completion_probabilities" in record:  # llama-server's own /completion
        rest = dict(record)
        choice = {
            "text": rest.pop("content", None),
            "token_ids": rest.pop("tokens", None),
            "finish_reason": "length" if rest.pop("stop_type", None) == "limit" else "stop",
            "logprobs": {"content": rest.pop("completion_probabilities")},
        }
        usage = {"prompt_tokens": rest.get("tokens_evaluated")}
        return "", rest | {"choices": [choice], "usage": usage}
    return "", record


def _is_a_response(body: _Json) -> bool:
    """A data set of questions has `choices` too."""
    choices = body.get("choices")
    if not (isinstance(choices, list) and choices and all(isinstance(c, dict) for c in choices)):
        return False
    return "completion" in str(body.get("object")) or all("logprobs" in each for each in choices)


def _joined(records: Sequence[tuple[str, _Json]]) -> list[tuple[str, _Json]]:
    """The chunks of a stream share an id. Each but the last of a choice has no `finish_reason`."""
    responses: list[tuple[str, _Json]] = []
    streams: dict[str, _Json] = {}
    extended: dict[str, _Json] = {}
    for name, body in records:
        stream = str(body.get("id"))
        if stream in streams:
            _extend(extended.setdefault(stream, streams[stream]), body)
            continue
        responses.append((name, body))
        if "id" in body and _is_a_response(body) and _is_unfinished(body["choices"][0]):
            streams[stream] = body
    for choice in (choice for whole in extended.values() for choice in whole["choices"]):
        choice[servers.FINISH_REASON] = choice.get(servers.FINISH_REASON) or servers.CUT_OFF
    return responses


def _is_unfinished(choice: _Json) -> bool:
    return "delta" in choice or choice.get("finish_reason", "") is None


def _extend(whole: _Json, chunk: _Json) -> None:
    for choice in chunk.get("choices") or ():
        known = (each for each in whole["choices"] if each.get("index") == choice.get("index"))
        if earlier := next(known, None):
            _append(earlier, choice)
        else:
            whole["choices"].append(choice)
    whole |= {key: value for key, value in chunk.items() if key != "choices" and value is not None}


def _append(whole: _Json, more: _Json) -> None:
    for key, value in more.items():
        earlier = whole.get(key)
        if isinstance(earlier, dict) and isinstance(value, dict):
            _append(earlier, value)
        elif key == "tool_calls" and earlier and value:
            for call in value:
                _append_to_its_call(earlier, call)
        elif (
            type(earlier) is type(value)
            and isinstance(value, str | list)
            and key not in _SAID_AGAIN
        ):
            whole[key] += value
        elif value is not None:
            whole[key] = value


def _append_to_its_call(calls: list[_Json], piece: _Json) -> None:
    if call := next((each for each in calls if each.get("index") == piece.get("index")), None):
        _append(call, piece)
    else:
        calls.append(piece)


def _entries(body: _Json) -> Iterator[tuple[str, Any]]:
    if not _is_a_response(body):
        yield from fields_of(body, "error")  # it stands where a response should
        return
    rest, usage = dict(body), body.get("usage") or {}
    for number, choice in enumerate(rest.pop("choices")):
        fields = dict(choice)
        prefix = f"choices/{fields.pop('index', number)}"
        message = _message(fields.pop("message", None) or fields.pop("delta", None) or {})
        fields.setdefault("text", message.pop("content", None) or "")
        if positions := _positions(fields.get("logprobs") or {}):
            del fields["logprobs"]  # in any other form, they stay as plain values
            yield from _parts(prefix, Completion(positions, usage.get("prompt_tokens")))
        yield from _of_the_prompt(f"{prefix}/prompt", fields.pop("prompt_logprobs", None))
        yield from fields_of(fields | message, prefix)
    yield from _of_the_prompt("prompt", rest.pop("prompt_logprobs", None))
    yield from fields_of(rest)


def _message(written: _Json) -> _Json:
    """Without what only tells one server's way of writing from another's."""
    message = {key: value for key, value in written.items() if key != "role" and value != ""}
    if "reasoning" in message and message.get("reasoning_content") in (None, message["reasoning"]):
        message["reasoning_content"] = message.pop("reasoning")
    for call in message.get("tool_calls") or ():
        with suppress(KeyError, TypeError, ValueError, RecursionError):  # then it stays as it is
            arguments = json.loads(call["function"]["arguments"], object_pairs_hook=_once_each)
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return message


def _once_each(pairs: list[tuple[str, Any]]) -> _Json:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return fields


def _positions(logprobs: _Json) -> list[Position]:
    if "tokens" not in logprobs:
        return list(
            map(_position, [*(logprobs.get("content") or ()), *(logprobs.get("refusal") or ())])
        )
    tokens = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        Position(
            _token({"token": text}),
            None if logprob is None and not at else _logprob(logprob),
            [(_token({"token": name}), _logprob(value)) for name, value in (top or {}).items()],
        )
        for at, (text, logprob, top) in enumerate(
            zip(tokens, logprobs["token_logprobs"], tops, strict=True)
        )
    ]


def _position(entry: _Json) -> Position:
    top = entry.get("top_logprobs") or entry.get("top_probs") or ()
    return Position(_token(entry), _value(entry), [(_token(each), _value(each)) for each in top])


def _token(entry: _Json) -> Token:
    text = entry["token"].encode(errors="surrogatepass")
    if by_id := servers.TOKEN_BY_ID.fullmatch(text):
        return Token(text, int(by_id[1]))
    octets, number = entry.get("bytes"), entry.get("id")
    spelling = bytes(list(octets)) if octets else text
    return Token(spelling, number if type(number) is int else None)


def _value(entry: _Json) -> float:
    if "prob" in entry:  # llama-server's `post_sampling_probs`
        return math.log(entry["prob"]) if entry["prob"] else -math.inf
    return _logprob(entry["logprob"])


def _logprob(value: Any) -> float:
    """JSON has no NaN, so servers write null for it."""
    if value is None:
        return math.nan
    return -math.inf if float(value) <= servers.FLOOR else float(value)


def _of_the_prompt(prefix: str, rows: list[_Json | None] | None) -> Iterator[tuple[str, Any]]:
    """vLLM's `prompt_logprobs`. Each row has the prompt's own token first, by its id."""
    positions = []
    for row in filter(None, rows or ()):
        top = [
            (_token({"token": each.get("decoded_token") or "", "id": int(number)}), _value(each))
            for number, each in row.items()
        ]
        positions.append(Position(*top[0], top))
    if positions:
        yield from _parts(prefix, Completion(positions))


def _parts(prefix: str, completion: Completion) -> Iterator[tuple[str, Any]]:
    """All that the completion holds, also as plain tensors and values, for `peek` and the like."""
    positions = completion.positions
    yield f"{prefix}/{servers.LOGPROBS}", completion
    yield f"{prefix}/{servers.TOKENS}", [each.token.text for each in positions]
    if width := max(len(each.top) for each in positions):
        check_size(width * len(positions))
        table = np.full((len(positions), width), -np.inf)
        for row, each in zip(table, positions, strict=True):
            row[: len(each.top)] = [logprob for _, logprob in each.top]
        yield f"{prefix}/{servers.TOP_LOGPROBS}", PrintedTensor(table)
        names = [[token.text for token, _ in each.top] for each in positions]
        yield f"{prefix}/{servers.TOP_TOKENS}", names
