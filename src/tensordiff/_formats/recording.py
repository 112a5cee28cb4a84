"""Recordings: files of tensors, and a manifest that lists them in the order they were made."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from tensordiff._base.errors import FormatError, cause_of
from tensordiff._base.phrases import some
from tensordiff._conventions import files
from tensordiff._model.calls import Call, Role
from tensordiff._model.dump import Fault, Link, Replay, Symbol
from tensordiff._outcome.codes import Code, Fate
from tensordiff._outcome.notices import Notice, sentences
from tensordiff._tensor.source import Source

from .built_in import NPY, SAFETENSORS
from .damage import explained
from .interface import Contents, parse_json, read_header

MANIFEST = files.MANIFEST
FORMAT = "tensordiff-recording"
VERSION = 3
# The names that the writer gives.
TENSOR_FILE = re.compile(r"(rank\d+-)?\d{6,}-[\w.~-]+\.(safetensors|npy)")
RANK_MANIFEST = re.compile(r"tensordiff\.rank\d+\.jsonl")
_MOST_RANKS = 1 << 16
_FILE_FIELDS = ("file", "fed", "untouched")
_FLAGS_OF_A_CALL = ("gradient", "native", "operation", "ragged", "compiled")
_INCOMPLETE = Notice(
    Code.INCOMPLETE_RECORDING,
    "the recording is incomplete: the run stopped before its end",
    label="a recording is incomplete",
)
# How versions 1 and 2 told of a lost value, be it an argument or a result.
_LOST_IN_VERSION_2 = re.compile(
    r"not recorded: (?:arguments and results of type )?((?<=type ).*|meta tensors and DTensors)"
)
_DECODERS: dict[str, Any] = {
    "symbol": Symbol,
    "bytes": bytes.fromhex,
    "complex": complex,
    "float": float,
}


Event = dict[str, Any]


class Manifest(NamedTuple):
    header: Event
    events: list[Event]
    is_complete: bool  # its writer got to the end


def manifest_of_rank(rank: int) -> str:
    """For each rank of a job but the one that came first to the folder."""
    return f"tensordiff.rank{rank}.jsonl"


def read_manifest(source: Source) -> Manifest:
    *lines, torn = read_header(source, 0, source.size).split(b"\n")
    if _is_json(torn):  # it lacks only its line break
        lines, torn = [*lines, torn], b""
    header, *events = [parse_json(line) for line in lines if line.strip()] or [{}]
    if (
        not all(isinstance(line, dict) for line in (header, *events))
        or header.get("format") != FORMAT
    ):
        raise FormatError("not the manifest of a recording")
    if header.get("version") not in range(1, VERSION + 1):
        raise FormatError(f"a recording of version {header.get('version')}; upgrade tensordiff")
    complete = bool(events) and not torn.strip() and events[-1].get("complete") is True
    return Manifest(header, events, complete)


def _is_json(line: bytes) -> bool:
    try:
        parse_json(line)
    except FormatError:
        return False
    return True


def _by_rank(source: Source, first: Manifest) -> dict[int, Manifest]:
    """Empty unless several ranks share the folder."""
    world, found = first.header.get("world", 0), {}
    if world > _MOST_RANKS:
        raise FormatError(f"{world:,} ranks, past the limit of {_MOST_RANKS:,}")
    for rank in range(world):
        try:
            sibling = source.sibling(manifest_of_rank(rank))
        except (FormatError, OSError):
            continue  # the caller warns of it
        if sibling.size:  # or its rank was stopped before its first line
            found[rank] = read_manifest(sibling)
    return found and dict(sorted({**found, first.header["rank"]: first}.items()))


def read(source: Source) -> Contents:
    first = read_manifest(source)
    ranks = _by_rank(source, first)
    manifests = {f"rank{rank}/": manifest for rank, manifest in ranks.items()} or {"": first}
    root: dict[str, Any] = {}
    tensors: dict[str, Any] = {}  # by file, so that keys which share one are known as copies
    calls, links, precisions, notices, facts = {}, {}, {}, [], Event()
    lines = (zip(itertools.repeat(scope), each.events) for scope, each in manifests.items())
    # Ranks run in step with each other.
    for scope, event in filter(None, itertools.chain(*itertools.zip_longest(*lines))):
        if notice := _notice_in(event, scope):
            notices.append(notice)
        if "key" not in event:
            facts |= event
            continue
        key, file = scope + event["key"], event.get("file")
        if key in root:
            raise FormatError(f"it lists {key} twice")
        for name in {event[field] for field in _FILE_FIELDS if field in event} - tensors.keys():
            tensors[name] = _tensor(source, name)
        if "partner" in event:
            fed, untouched = (tensors.get(event.get(field, "")) for field in ("fed", "untouched"))
            links[key] = Link(scope + event["partner"], int(event["unfed"]), fed, untouched)
        root[key] = decode_value(event) if file is None else tensors[file]
        if "module" in event:
            calls[key] = _decode_call(event, scope)
        if "precision" in event:
            precisions[key] = str(event["precision"])
    if not all(manifest.is_complete for manifest in manifests.values()):
        notices.append(_INCOMPLETE)
    if ranks and (absent := [str(r) for r in range(first.header["world"]) if r not in ranks]):
        notices.append(replace(_INCOMPLETE, text=f"these ranks recorded nothing: {some(absent)}"))
    claims = [*tensors, *map(manifest_of_rank, ranks)]
    return Contents(
        root,
        ordered=True,
        claims=claims,
        name="",
        _notices=notices,
        _calls=calls,
        _precisions=precisions,
        _keeps_cache=facts.get("keeps_cache") is True,
        _replay=Replay(links, facts.get("digest")) if "replay" in facts else None,
        _weight_types={str(name): str(kind) for name, kind in facts.get("weights", {}).items()},
    )


def _notice_in(event: Event, scope: str) -> Notice | None:
    if "unrecorded" in event:
        key = scope + event["key"]
        text = (
            f"the result {key}, of type {event['unrecorded']}, could not be recorded; return its"
            " values as ordinary tensors, or exclude that key"
        )
        return Notice(Code.RESULT_NOT_RECORDED, text, keys=(key,), label="a result is not recorded")
    if "undecided" in event:  # it stays so, also if this release does not know its code
        known = (c for c in Code if c == event["undecided"] and c.fate is Fate.UNDECIDED)
        code = next(known, Code.PARTLY_READ) if event["keys"] else Code.PARTLY_READ
        keys = tuple(scope + key for key in event["keys"])
        return Notice(code, str(event["text"]), keys=keys, label=str(event["label"]))
    if lost := _LOST_IN_VERSION_2.fullmatch(str(event.get("warning"))):
        text = (
            f"an earlier release left values out ({lost[1]}) and did not say whether a result was"
            " among them; record the run again"
        )
        return Notice(Code.RESULT_MAY_BE_LOST, text, label="a result may not be recorded")
    note = event.get("note", event.get("warning"))
    return None if note is None else Notice(Code.NOTE, str(note))


def encode_notice(notice: Notice) -> Event:
    """What would not have passed is read back as undecided, and all else as a note."""
    (text,) = sentences([notice])
    if notice.code.fate not in (Fate.UNDECIDED, Fate.DIFFERS, Fate.ERROR):
        return {"note": text}
    return {
        "undecided": notice.code.value,
        "text": text,
        "keys": list(notice.keys),
        "label": notice.label,
    }


def with_leftovers(contents: Contents, neighbours: Iterable[str]) -> Contents:
    """A run that is killed leaves a file, whole or not, that its manifest does not list yet."""
    unlisted = sorted(set(neighbours).difference(contents.claims))
    leftovers = [n for n in unlisted if TENSOR_FILE.fullmatch(n) or RANK_MANIFEST.fullmatch(n)]
    if not leftovers:
        return contents
    text = f"the recording is incomplete: the run stopped at {some(leftovers)}, which is left out"
    notices = [notice for notice in contents._notices if notice != _INCOMPLETE]
    return replace(
        contents,
        claims=[*contents.claims, *leftovers],
        _notices=[*notices, replace(_INCOMPLETE, text=text)],
    )


def encode_call(call: Call) -> Event:
    event = {"module": call.module, "role": call.role, "step": call.step or 0}
    event |= {"place": call.place} if call.place else {}
    return event | {name: True for name in _FLAGS_OF_A_CALL if getattr(call, f"is_{name}")}


def _decode_call(event: Event, scope: str) -> Call:
    module, role, step = event["module"], event["role"], event["step"]
    if type(module) is not str or role not in get_args(Role) or type(step) is not int:
        raise FormatError(f"the call of {event['key']} is not valid")
    flags = {f"is_{name}": name in event for name in _FLAGS_OF_A_CALL}
    return Call(module, role, step or None, scope=scope, place=int(event.get("place", 0)), **flags)


def encode_value(value: Any) -> dict[str, Any]:
    """A plain value as JSON, with a `type` where JSON has none for it."""
    if isinstance(value, Symbol):
        return {"type": "symbol", "value": str(value)}
    if isinstance(value, bytes):
        return {"type": "bytes", "value": value.hex()}
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {"type": type(value).__name__, "value": repr(value)}
    if isinstance(value, list):
        return {"type": "list", "value": [encode_value(child) for child in value]}
    return {"value": value}


def decode_value(event: dict[str, Any]) -> Any:
    if event.get("type") == "list":
        return [decode_value(child) for child in event["value"]]
    return _DECODERS[event["type"]](event["value"]) if "type" in event else event["value"]


def _tensor(manifest: Source, file: str) -> Any:
    try:
        if file.endswith(".npy"):
            return explained(NPY, manifest.sibling(file)).root
        tensors = explained(SAFETENSORS, manifest.sibling(file)).root
        if len(tensors) != 1:
            raise FormatError("it should hold one tensor")
        return next(iter(tensors.values()))
    except (FormatError, OSError) as error:
        return Fault(f"{file}: {cause_of(error)}")
