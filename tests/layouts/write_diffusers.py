"""The names and shapes of a VAE and a UNet, in diffusers and in a single file. See write.py."""

import re

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.loaders import single_file_utils as converters


def vae(width=4):
    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[width, 2 * width, 2 * width],
        norm_num_groups=2,
    )


def unet():
    return UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"],
        block_out_channels=[4, 8, 8],
        layers_per_block=1,
        cross_attention_dim=6,
        attention_head_dim=2,
        norm_num_groups=2,
    )


def replaced(key, *pairs):
    for old, new in pairs:
        key = re.sub(old, new, key)
    return key


def of_a_vae(key, value):
    if "attentions" in key and value.ndim == 2:
        value = value[:, :, None, None]
    key = replaced(
        key,
        (r"up_blocks\.(\d)", lambda found: f"up.{2 - int(found[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        ("samplers.0", "sample"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("group_norm", "norm"),
        *(
            ("to_out.0", "proj_out"),
            ("to_", ""),
            ("conv_short", "nin_short"),
            ("conv_norm", "norm"),
        ),
    )
    return f"first_stage_model.{key}", value


def of_a_unet(key, value):
    def step(found):
        way, block, kind, layer = found[1], int(found[2]), found[3], int(found[4])
        if kind.endswith("samplers"):
            down = f"input_blocks.{2 * block + 2}.0.op"
            return down if way == "down" else f"output_blocks.{2 * block + 1}.1.conv"
        stem, first = ("input", 1) if way == "down" else ("output", 0)
        return f"{stem}_blocks.{2 * block + layer + first}.{int(kind == 'attentions')}"

    if "resnets" in key:
        key = replaced(
            key,
            ("norm1", "in_layers.0"),
            ("conv1", "in_layers.2"),
            ("norm2", "out_layers.0"),
            ("conv2", "out_layers.3"),
            ("time_emb_proj", "emb_layers.1"),
            ("conv_shortcut", "skip_connection"),
        )
    key = replaced(
        key,
        (r"(down|up)_blocks\.(\d)\.(\w+)\.(\d)(\.conv\b)?", step),
        (r"mid_block\.resnets\.(\d)", lambda found: f"middle_block.{2 * int(found[1])}"),
        ("mid_block.attentions.0", "middle_block.1"),
        ("^conv_in", "input_blocks.0.0"),
        ("time_embedding.linear_1", "time_embed.0"),
        ("time_embedding.linear_2", "time_embed.2"),
        ("^conv_norm_out", "out.0"),
        ("^conv_out", "out.2"),
    )
    return f"model.diffusion_model.{key}", value


def single_file(model, rename, convert):
    """Checked by diffusers' own converter, which must give back each tensor under its key."""
    state = {key: torch.randn_like(value) / 8 for key, value in model.state_dict().items()}
    single = dict(rename(*each) for each in state.items())
    torch.testing.assert_close(convert(single, dict(model.config)), state, rtol=0, atol=0)
    return state, single


def write(folder):
    folder.mkdir(exist_ok=True)
    for name, *recipe in (
        ("vae", vae(), of_a_vae, converters.convert_ldm_vae_checkpoint),
        ("unet", unet(), of_a_unet, converters.convert_ldm_unet_checkpoint),
    ):
        state, single = single_file(*recipe)
        lines = (
            "\t".join(f"{key} {','.join(map(str, value.shape))}" for key, value in both)
            for both in zip(state.items(), single.items(), strict=True)
        )
        (folder / f"{name}.tsv").write_text("\n".join(lines) + "\n")
