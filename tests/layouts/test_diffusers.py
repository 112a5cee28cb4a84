"""diffusers' VAE and UNet against single files. Its own converters checked the names."""

from pathlib import Path

import pytest
from helpers import compare, random, save_safetensors
from layouts.both_ways import assert_passes, both_ways, failures, swapped

HERE = Path(__file__).parent / "diffusers"


def model(name):
    """Seeded weights, as diffusers has them and as a single file does."""
    library, single = {}, {}
    for seed, line in enumerate((HERE / f"{name}.tsv").read_text().splitlines()):
        key, shape, its_key, its_shape = line.split()
        library[key] = random(*map(int, shape.split(",")), seed=seed)
        single[its_key] = library[key].reshape([int(n) for n in its_shape.split(",")])
    return library, single


@pytest.mark.parametrize("name", ["vae", "unet"])
@pytest.mark.parametrize("has_a_prefix", [True, False])
def test_a_single_file_passes_without_inference(name, has_a_prefix):
    library, single = model(name)
    if not has_a_prefix:
        single = {
            key.partition("model.")[2].removeprefix("diffusion_model."): v
            for key, v in single.items()
        }
    assert len(assert_passes(library, single).entries) == len(library)
    assert compare(library, single, known_layouts=True).verdict == "pass"


def test_a_pipeline_against_one_file_with_both_models():
    whole = {}
    for name in ("vae", "unet"):
        library, single = model(name)
        save_safetensors(library, f"pipeline/{name}/diffusion_pytorch_model.safetensors")
        whole |= single
    report = compare("pipeline", save_safetensors(whole, "sd.safetensors"), known_layouts=True)
    assert report.verdict == "pass"
    assert len(report.entries) == len(whole)


def test_the_older_names_of_a_vaes_attention():
    library, single = model("vae")
    for new, old in (
        ("to_q", "query"),
        ("to_k", "key"),
        ("to_v", "value"),
        ("to_out.0", "proj_attn"),
    ):
        library = {key.replace(new, old): value for key, value in library.items()}
    assert compare(library, single, known_layouts=True).verdict == "pass"


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("vae", "decoder.up.1.", "decoder.up.2."),
        ("vae", "attn_1.q.", "attn_1.k."),
        ("vae", "mid.block_1.", "mid.block_2."),
        ("unet", "attn1.to_q", "attn1.to_k"),
        ("unet", "middle_block.0.", "middle_block.2."),
    ],
)
def test_modules_in_each_others_places_are_named_as_swapped(name, first, second):
    library, single = model(name)
    found = failures(both_ways(library, swapped(single, first, second)))
    assert len(found) == sum(first in key or second in key for key in single)
    assert all("swapped" in found[key] for key in found if library[key].size > 16)


def test_up_blocks_that_were_not_reversed_fail():
    library, single = model("vae")
    port = {
        key.replace("up.0.", "up.two.").replace("up.2.", "up.0.").replace("two", "2"): value
        for key, value in single.items()
    }
    found = failures(compare(library, port, auto_pair=True))
    assert "decoder.up_blocks.0.resnets.1.conv1.weight" in found
    assert all("up_blocks.1" not in key and "decoder.up" in key for key in found)


def test_a_transposed_attention_weight_fails():
    library, single = model("vae")
    key = "first_stage_model.encoder.mid.attn_1.v.weight"
    found = failures(both_ways(library, single | {key: single[key].swapaxes(0, 1)}))
    assert found == {"encoder.mid_block.attentions.0.to_v.weight": ["transposed"]}
