"""A single file's VAE and UNet under diffusers' names."""

from __future__ import annotations

from collections.abc import Iterator

from tensordiff._base.phrases import counted
from tensordiff._conventions import diffusers
from tensordiff._model.dump import Item
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Member, Members
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor

from .names import KeyFinder
from .side import Side, laid_out, marked, told

_MODELS = (
    ("VAE", diffusers.SINGLE_FILE_VAE, diffusers.vae_names),
    ("UNet", diffusers.SINGLE_FILE_UNET, diffusers.unet_names),
)


def recognises(side: Side) -> bool:
    return any(side.prefixes(mark) for _, mark, _ in _MODELS)


def convert(own: Side, other: Side) -> Iterator[Notice]:
    blocks = {key for key in other.members if diffusers.DIFFUSERS_BLOCK.search(key)}
    for model, mark, names_for in _MODELS if blocks else ():
        prefixes = own.prefixes(mark)
        if len(prefixes) != 1:
            continue  # no table says which of two is meant
        (prefix,) = prefixes
        table = names_for({key[len(prefix) :] for key in own.members if key.startswith(prefix)})
        finder = KeyFinder((names[0] for names in table.values()), other.members)
        changes: dict[str, Members] = {}
        for old, names in table.items():
            if key := next(filter(None, map(finder.find, names)), None):
                member = _fitted(own.members[prefix + old], other.members[key])
                changes[prefix + old] = {key: member}
        # A VAE and a UNet share a few names, such as `conv_in`, but none within a block.
        if any(key in blocks for new in changes.values() for key in new):
            count = counted(own.rewrite(changes), "tensor")
            yield told(
                f"{own.name} has a single file's {model}: {count} paired by diffusers' names"
            )


def _fitted(member: Member, partner: Member) -> Member:
    """diffusers has a Linear for the 1x1 convolutions of attention."""
    tensor, wanted = (getattr(each, "leaf", None) for each in (member, partner))
    if isinstance(member, Item) and isinstance(tensor, Tensor) and isinstance(wanted, Tensor):
        if len(wanted.shape) == 2 and set(tensor.shape[2:]) == {1}:
            return laid_out(member, "as a matrix", views.reshape(tensor, tensor.shape[:2]))
    return marked(member, "named as in diffusers")
