"""Pairs what is known of a conversion, and accounts for what is not."""

from __future__ import annotations

import glob
from collections.abc import Iterator

from tensordiff._base.phrases import counted, some
from tensordiff._conventions.gguf import fields, names
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

from .conversion import Conversion
from .fields import pair_fields
from .settings import Settings
from .source_files import as_list
from .source_names import unwrapped
from .tensors import TensorPairing, tensors_in
from .tokenizer import read_tokenizer
from .vocabulary import pair_vocabulary, token_count

_BY_HAND = "pair them with --rename or rules, and leave out --auto-pair"


def pair(conversion: Conversion) -> Iterator[Notice]:
    stored = list(tensors_in(conversion.source) | tensors_in(conversion.gguf))
    if not conversion.name:
        if conversion.options.uses_known_layouts:
            yield _unknown_architecture(conversion, stored)
        return
    settings = Settings(conversion)
    is_sentencepiece = conversion.value(fields.TOKENIZER_KIND) == fields.SENTENCEPIECE_KIND
    merges = as_list(conversion.value(fields.MERGES))
    tokenizer = read_tokenizer(conversion.files, is_sentencepiece, merges)
    yield from pair_vocabulary(conversion, settings, tokenizer)
    if not conversion.options.uses_known_layouts:
        yield from pair_fields(conversion, settings)
    elif conversion.architecture is None:
        yield from pair_fields(conversion, settings)
        yield _unknown_architecture(conversion, stored)
    else:
        tokens = token_count(tokenizer, settings)
        pairing = TensorPairing(conversion, conversion.architecture, settings, tokens)
        pairing.run()
        yield from pair_fields(conversion, settings)
        text = f"{counted(pairing.paired, 'tensor')} by GGUF's {conversion.name} names"
        yield Notice(Code.PAIRED, f"--auto-pair paired {text}")
        yield from _towers(conversion, pairing.unknown)
        yield from _leftovers(conversion, pairing)


def _unknown_architecture(conversion: Conversion, keys: list[str]) -> Notice:
    """Tensors that look alike prove nothing: llama.cpp may need another name or a transform."""
    lone = conversion.lone(keys)
    if len(conversion.models) > 1:
        text = f"one side holds {len(conversion.models)} GGUF models; compare one file at a time"
        return conversion.take_out(Code.UNKNOWN_CONVERSION, text, lone, "several GGUF models")
    what = f"the architecture {conversion.name!r}" if conversion.name else "an unnamed architecture"
    text = (
        f"tensordiff does not know llama.cpp's names and transforms for {what}, so it did not"
        f" judge the tensors; {_BY_HAND}"
    )
    return conversion.take_out(Code.UNKNOWN_CONVERSION, text, lone, "unknown GGUF architecture")


def _towers(conversion: Conversion, unknown: list[str]) -> Iterator[Notice]:
    """Only a whole module beside the language model counts, so its globs hide no other weight."""
    source = tensors_in(conversion.source)
    starts: dict[str, str] = {}  # by key, its start up to the tower's name
    own = (
        item for item in tensors_in(conversion.gguf).values() if item.file == conversion.gguf_file
    )
    if any(item.inner.startswith(names.TOWER_IN_A_GGUF) for item in own):
        return  # another converter has put it into this very file
    for key in unknown:
        name = unwrapped(key, source[key], conversion.gguf)
        if tower := names.TOWER.match(name):
            starts[key] = key.removesuffix(name) + tower[0]
    for prefix in filter(None, conversion.projectors):
        starts |= {key: prefix for key in tensors_in(conversion.gguf) if key.startswith(prefix)}
    if not (lone := conversion.lone(starts)):
        return
    modules = list(dict.fromkeys(starts[match.key] for match in lone))
    text = (
        f"llama.cpp keeps {some([module.rstrip('./') for module in modules])} in another file"
        f" (mmproj), so {counted(len(lone), 'tensor')} outside the language model were not"
        " compared"
    )
    yield conversion.take_out(
        Code.IN_ANOTHER_FILE, text, lone, "a vision or audio encoder is in another file"
    )
    args = [arg for module in modules for arg in ("--exclude", f"{glob.escape(module)}*")]
    yield Notice(Code.NEXT_STEP, "to judge the language model alone", args=tuple(args))


def _leftovers(conversion: Conversion, pairing: TensorPairing) -> Iterator[Notice]:
    for why, keys in (
        ("layers for multi-token prediction, which the GGUF does not store", pairing.drafts),
        (
            "heads for pretraining and the pooler, which llama.cpp does not run",
            pairing.unused_heads,
        ),
    ):
        if lone := conversion.lone(keys):
            yield conversion.take_out(Code.NOT_IN_THIS_FORMAT, why, lone)
    for why, keys in pairing.unfit.items():
        if lone := conversion.lone(dict.fromkeys(keys)):
            text = (
                f"llama.cpp's transforms of {some(keys[:1])} and similar tensors were not checked:"
                f" {why}"
            )
            yield conversion.take_out(Code.UNKNOWN_CONVERSION, text, lone, "transforms not checked")
    # Left over on one side alone, a tensor is lost or added. On both, they may belong together.
    unknown, unclaimed = map(conversion.lone, (pairing.unknown, tensors_in(conversion.gguf)))
    if unknown and unclaimed:
        text = (
            f"tensordiff does not know what llama.cpp's {conversion.name} makes of"
            f" {some([match.key for match in unknown], 2)}, or where the GGUF's"
            f" {some([match.key for match in unclaimed], 2)} came from; --rename gives the source"
            " the names of transformers"
        )
        yield conversion.take_out(
            Code.UNKNOWN_CONVERSION, text, unknown + unclaimed, "tensors with unknown names"
        )
