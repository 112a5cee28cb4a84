"""Which of a folder's text files are dumps. All others stay side files, compared by their bytes.

Beside a file of named tensors, as in a model's folder, none is: a vocabulary of digits or a table
of metrics is no part of the weights. Nothing here is imported for such a folder.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensordiff._base import keys, limits
from tensordiff._base.errors import FormatError, NoNumbersError, cause_of
from tensordiff._base.phrases import shell_word
from tensordiff._conventions import configs, harmless
from tensordiff._formats.interface import Contents
from tensordiff._model.dump import Dump
from tensordiff._model.nest import Simplifier, flatten
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.printed import PrintedTensor
from tensordiff._tensor.source import Source

_TEXT = re.compile(r".*\.(txt|csv|tsv)")
_LOG = re.compile(harmless.LOG)
# Not `torch.tensor([x for …])`, as a warning quotes it.
_PRINTED_TENSOR = re.compile(rb"(tensor|array)\(\[+\s*+([-+.\d]|nan|inf|True|False)")
_JOB_NUMBER = re.compile(r"(?<=^slurm)-[\d_]+$")
_LONGEST_REMARK = 8  # numbers, such as a shape
_JSON = re.compile(r".*\.(json|jsonl|ndjson)")


def read_text_dumps(dump: Dump, excluded: Sequence[str], has_arrays: bool) -> dict[str, Contents]:
    """By path. They are taken out of the dump's side files."""
    files = {
        path: source
        for path, source in dump.side_files.items()
        if source and not any(keys.matches(glob, path) for glob in excluded)
    }
    dumps = {}
    for path, found in _text_dumps(files, has_arrays).items():
        if isinstance(found, Contents):
            name = _JOB_NUMBER.sub("", posixpath.splitext(posixpath.basename(path))[0])
            dumps[path] = replace(found, name=name, _source=dump.side_files.pop(path))
        elif harmless.is_harmless_file(path) and _prints_tensors(files[path]):
            text = f"{found}; fix it, or leave it out with --exclude {shell_word(path)}"
            label = "a log's tensors were not read"
            dump.notices.append(
                Notice(Code.SIDE_FILE_UNREAD, text, (files[path].name,), label=label)
            )
        else:
            text = f"{found}; so only its bytes are compared"
            dump.notices.append(Notice(Code.NOTE, text, (files[path].name,)))
    return dumps


def _text_dumps(files: Mapping[str, Source], has_arrays: bool) -> dict[str, Contents | str]:
    """By path: the contents, or why a file that looks like a dump cannot be read.

    A log that is no dump counts as harmless, so among text alone its printed tensors are read. JSON
    is compared as a side file too, and is a dump only where there is nothing else.
    """
    names = {path: posixpath.basename(path).lower() for path in files}
    names = {path: name for path, name in names.items() if not configs.FOR_LOADING.fullmatch(name)}
    logs = [path for path, name in names.items() if _LOG.fullmatch(name)]
    tables = [path for path, name in names.items() if _TEXT.fullmatch(name)]
    found = _read(files, [p for p in tables if not harmless.is_harmless_file(p)], has_arrays)
    if has_arrays:
        return found
    if any(isinstance(each, Contents) for each in found.values()):
        return found | _read(files, [p for p in logs if _prints_tensors(files[p])], has_arrays)
    documents = [path for path, name in names.items() if _JSON.fullmatch(name)]
    return found | _read(files, logs + documents, has_arrays)


def _prints_tensors(log: Source) -> bool:
    """Beside real tables, a log's bare lists and timings are no results."""
    try:
        return _PRINTED_TENSOR.search(log.read(0, min(log.size, limits.TEXT_BYTES))) is not None
    except (FormatError, OSError):
        return True  # reading it will say what is wrong


def _read(
    files: Mapping[str, Source], paths: list[str], has_arrays: bool
) -> dict[str, Contents | str]:
    found: dict[str, Contents | str] = {}
    for path in paths:
        from tensordiff._formats.text.reading import read_beside_others

        try:
            contents = read_beside_others(files[path], bool(_JSON.fullmatch(path.lower())))
            is_harmless = harmless.is_harmless_file(path)  # its bytes would not be compared
            if _is_a_dump(contents, has_arrays) or (is_harmless and _prints_tensors(files[path])):
                found[path] = contents
        except NoNumbersError:
            continue
        except (FormatError, OSError) as error:
            found[path] = cause_of(error)
    return found


def _is_a_dump(contents: Contents, has_arrays: bool) -> bool:
    """A table with words or with empty cells is a report, and a short list is a remark."""
    if isinstance(root := contents.root, PrintedTensor) and root.is_table:
        return root.blank is None and (root.size > 1 or not has_arrays)
    items = [item for item, _ in flatten(Simplifier().simplify(root), "", None, {})]
    if any(item.owner is not None for item in items):
        return False
    tensors = [item.leaf for item in items if isinstance(item.leaf, PrintedTensor)]
    return any(
        tensor.size > _LONGEST_REMARK or (tensor.element_type.inexact and not has_arrays)
        for tensor in tensors
    )
