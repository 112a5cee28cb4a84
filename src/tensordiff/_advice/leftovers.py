"""What the names and sizes of leftover keys point to: codes, ranks, or other names."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from tensordiff._base import keys
from tensordiff._base.phrases import counted, some
from tensordiff._conventions.files import PART_OF_A_QUANTIZED_WEIGHT, RANK_WORD
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.infer.content import tensors_in
from tensordiff._pairing.infer.renames import infer_renames, leftovers
from tensordiff._pairing.members import Members, Sides, first_item
from tensordiff._pairing.on_request import split_wholes
from tensordiff._pairing.request import Request
from tensordiff._pairing.rules.rename import Renaming
from tensordiff._pairing.shards.ranks import path_length
from tensordiff._tensor.boxes import Shape


def ways_to_pair_leftovers(sides: Sides, request: Request) -> list[Notice]:
    if quantized := _quantization(sides, request):
        return [quantized]
    if not request.options.shards:
        if found := _shards(sides.actual, sides.expected) or _shards(sides.expected, sides.actual):
            return [found]
    return [] if request.options.auto_pair else _by_names_or_content(sides, request)


def _quantization(sides: Sides, request: Request) -> Notice | None:
    options = request.options
    is_gguf = [dump.is_gguf for dump in request.dumps]
    if is_gguf[0] != is_gguf[1] and not (options.uses_known_layouts and options.dequantize):
        given = {"--dequantize": options.dequantize, "--auto-pair": options.uses_known_layouts}
        args = tuple(flag for flag, is_given in given.items() if not is_given)
        return Notice(Code.LOOKS_QUANTIZED, "to check a GGUF against its source", args=args)
    lone = sides.expected.keys() ^ sides.actual.keys()
    if not options.dequantize and any(PART_OF_A_QUANTIZED_WEIGHT.search(key) for key in lone):
        text = "one side looks quantized; to decode and judge it"
        return Notice(Code.LOOKS_QUANTIZED, text, args=("--dequantize",))
    return None


def _shards(members: Members, other: Members) -> Notice | None:
    """When one side's leftover keys differ from each other only in a numbered part of the path."""
    own = {key: first_item(member) for key, member in members.items()}
    votes: Counter[str] = Counter()
    leftovers = (item for key, item in own.items() if key not in other and item.file)
    for item in itertools.islice(leftovers, 20_000):
        parts = item.key.split("/")
        for place, part in enumerate(parts[: path_length(item)]):
            rest = "/".join(parts[:place] + parts[place + 1 :])
            if keys.DIGITS.search(part) and (rest in other or RANK_WORD.search(part)):
                glob = "?" * len(part) if part.isdigit() else keys.DIGITS.sub("*", part)
                votes[glob] += 1
    for glob, _ in votes.most_common(1):
        names = {part for item in own.values() for part in item.key.split("/")[: path_length(item)]}
        ranks = sorted((name for name in names if keys.matches(glob, name)), key=keys.natural)
        if len(ranks) > 1:
            text = f"{some(ranks)} look like ranks; to join their pieces"
            return Notice(Code.LOOKS_SHARDED, text, args=("--shards", glob))
    return None


def _by_names_or_content(sides: Sides, request: Request) -> list[Notice]:
    expected, actual, options = sides.expected, sides.actual, request.options
    steps = []
    renames, gained = infer_renames(expected, actual, may_read=not options.structure_only)
    if renames:
        args = tuple(arg for rename in renames for arg in ("--rename", rename.text))
        text = f"to pair {counted(gained, 'more key')} by name"
        steps.append(Notice(Code.NEXT_STEP, text, args=args))
        actual = Renaming(renames).apply(actual)
    if options.trace and request.expected.ordered and options.allows("align"):
        # A value that is only lost has no other name, which --align could find.
        if leftovers(expected, actual) and leftovers(actual, expected):
            text = "to pair the two runs by their values and order, and match their tokens"
            return [Notice(Code.NEXT_STEP, text, args=("--align",))]
    on_offer = set(_leftover_sizes(actual, expected))
    alike = sum(sizes in on_offer for sizes in _leftover_sizes(expected, actual))
    asked = request._replace(options=replace(options, auto_pair=True))
    if split_wholes(replace(sides, actual=actual), asked).notices:
        text = "to cut stacked or fused tensors into the other side's parts"
        steps.append(Notice(Code.NEXT_STEP, text, args=("--auto-pair",)))
    elif alike and not options.structure_only:
        text = f"to look for {counted(alike, 'missing tensor')} under other names, by content"
        steps.append(Notice(Code.NEXT_STEP, text, args=("--auto-pair",)))
    return steps


def _leftover_sizes(own: Members, other: Members) -> list[Shape]:
    return [tuple(sorted(tensor.shape)) for tensor in tensors_in(leftovers(own, other)).values()]
