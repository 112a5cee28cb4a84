"""The code in a TorchScript file or a package, as lines that two processes write alike."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from tensordiff._conventions.modules import MANGLING, SCRIPTED_CLASS
from tensordiff._formats.interface import read_header
from tensordiff._storage import archive
from tensordiff._tensor.source import Source

_NAME_OF_A_CLASS = re.compile(r"class (\w+)")
_USE_OF_A_CLASS = re.compile(rf"{re.escape(SCRIPTED_CLASS)}[\w.]+")


def lines_of_code(members: Mapping[str, Source]) -> list[str]:
    parts, by_name = set[str](), dict[str, str]()
    for name, member in members.items():
        if name.endswith(".py"):
            archive.check_fits_memory(member)
            code = read_header(member, 0, member.size).decode(errors="backslashreplace")
            module = name.rpartition("code/")[2].removesuffix(".py").replace("/", ".")
            for part in re.split(r"(?m)^(?=class )", code):
                parts.add(MANGLING.sub("", part))
                if found := _NAME_OF_A_CLASS.match(part):
                    by_name[f"{module}.{found[1]}"] = part
    # Like classes share a file or get one each, so they are put in an order of their own.
    lines = [line for part in sorted(parts) for line in part.splitlines() if line.strip()]
    return lines + _which_uses_which(by_name)


def _which_uses_which(classes: Mapping[str, str]) -> list[str]:
    """Without their numbers, two classes of one name could change places unseen."""
    digests: dict[str, str] = {}

    def digest_of(name: str) -> str:
        if name in classes and name not in digests:
            digests[name] = ""  # a class names itself
            used = map(digest_of, _USE_OF_A_CLASS.findall(classes[name]))
            text = " ".join([*MANGLING.sub("", classes[name]).split(), *used])
            digests[name] = hashlib.sha256(text.encode()).hexdigest()[:16]
        return digests.get(name, "")

    scripted = (name for name in classes if name.startswith(SCRIPTED_CLASS))
    return sorted(
        {f"{name.rpartition('.')[2]} with its submodules: {digest_of(name)}" for name in scripted}
    )
