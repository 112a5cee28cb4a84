"""diffusers' names for what a single file, in the layout of latent diffusion, holds."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

# Each finds the prefix under which a file has such a model.
SINGLE_FILE_VAE = re.compile(r"(.*[./]|)(?:encoder\.down|decoder\.up)\.\d+\.block\.\d+\.conv1\..*")
SINGLE_FILE_UNET = re.compile(r"(.*[./]|)input_blocks\.\d+\.0\.in_layers\.0\.weight")
DIFFUSERS_BLOCK = re.compile(r"(^|[./])(down|up)_blocks\.\d+\.resnets\.")

_VAE = (
    (r"\.down\.(\d+)\.block\.", r".down_blocks.\1.resnets."),
    (r"\.down\.(\d+)\.downsample\.", r".down_blocks.\1.downsamplers.0."),
    (r"\.up\.(\d+)\.block\.", r".up_blocks.\1.resnets."),
    (r"\.up\.(\d+)\.upsample\.", r".up_blocks.\1.upsamplers.0."),
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm_out\.", ".conv_norm_out."),
)
# Today's name, then the one that many published VAEs still have.
_VAE_ATTENTION = {
    "norm": ("group_norm",),
    "q": ("to_q", "query"),
    "k": ("to_k", "key"),
    "v": ("to_v", "value"),
    "proj_out": ("to_out.0", "proj_attn"),
}
_UP_BLOCK = re.compile(r"(?<=^decoder\.up\.)\d{1,4}(?=\.)")

_UNET_MODULES = {
    "time_embed.0": ("time_embedding.linear_1",),
    "time_embed.2": ("time_embedding.linear_2",),
    "label_emb.0.0": ("add_embedding.linear_1", "class_embedding.linear_1"),
    "label_emb.0.2": ("add_embedding.linear_2", "class_embedding.linear_2"),
    "label_emb": ("class_embedding",),
    "input_blocks.0.0": ("conv_in",),
    "out.0": ("conv_norm_out",),
    "out.2": ("conv_out",),
}
_UNET_MIDDLE = {
    "middle_block.0": "mid_block.resnets.0",
    "middle_block.1": "mid_block.attentions.0",
    "middle_block.2": "mid_block.resnets.1",
}
_UNET_LAYERS = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "emb_layers.1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
    "op": "conv",
}
_UNET_PART = re.compile(r"((?:input|output)_blocks\.\d+\.\d+|middle_block\.\d+)\.(.+)")


def vae_names(names: Collection[str]) -> dict[str, list[str]]:
    """For each name of a single file's VAE, those that diffusers may have for it."""
    last = max((int(found[0]) for name in names if (found := _UP_BLOCK.search(name))), default=0)
    table = {}
    for name in names:
        # A single file numbers the decoder's blocks by resolution, and diffusers as they run.
        new = _UP_BLOCK.sub(lambda number: str(last - int(number[0])), name)
        for pattern, replacement in _VAE:
            new = re.sub(pattern, replacement, new)
        if found := re.fullmatch(r"(.*\.attentions\.0)\.(\w+)\.(\w+)", new):
            layers = _VAE_ATTENTION.get(found[2], (found[2],))
            table[name] = [f"{found[1]}.{layer}.{found[3]}" for layer in layers]
        else:
            table[name] = [new]
    return table


def unet_names(names: Collection[str]) -> dict[str, list[str]]:
    """For each name of a single file's UNet, those that diffusers may have for it."""
    parts = {
        **_UNET_MIDDLE,
        **dict(_unet_blocks(names, "input_blocks", "down", first=1, resampler="op")),
        **dict(_unet_blocks(names, "output_blocks", "up", first=0, resampler="conv")),
    }
    table = {}
    for name in names:
        module, _, parameter = name.rpartition(".")
        if module in _UNET_MODULES:
            table[name] = [f"{new}.{parameter}" for new in _UNET_MODULES[module]]
        elif (found := _UNET_PART.fullmatch(module)) and found[1] in parts:
            table[name] = [f"{parts[found[1]]}.{_UNET_LAYERS.get(found[2], found[2])}.{parameter}"]
    return table


def _unet_blocks(
    names: Collection[str], stem: str, way: str, first: int, resampler: str
) -> Iterable[tuple[str, str]]:
    """A single file has one flat list of steps. In diffusers, each resampler ends a block."""
    steps = {
        int(found[1]) for name in names if (found := re.match(rf"{stem}\.(\d{{1,4}})\.", name))
    }
    block = layer = 0
    for step in range(first, max(steps, default=0) + 1):
        new, ends_block = f"{way}_blocks.{block}", False
        for place, kind in enumerate(("resnets", "attentions", "")):
            old = f"{stem}.{step}.{place}"
            if f"{old}.{resampler}.weight" in names:
                ends_block = True
                yield old, f"{new}.{way}samplers.0"
            elif kind:
                yield old, f"{new}.{kind}.{layer}"
        block, layer = (block + 1, 0) if ends_block else (block, layer + 1)
