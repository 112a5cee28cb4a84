"""The first command goes on under the arguments that it would suggest, and still fails."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, compare, config, kinds, random, save_safetensors
from pairing.test_like_tensors import model, ported, turned

import tensordiff

BROKEN = "layers.2.attn.k_proj.weight"


def renamed(tensors):
    return save_safetensors(ported(turned(tensors, lambda key: True)), "b.safetensors")


def wrapped_and_cast(tensors):
    return save_safetensors(
        {f"module.{k}": v.astype("f2") for k, v in tensors.items()}, "b.safetensors"
    )


def sharded(tensors):
    for rank in range(2):
        pieces = {f"net.{key}": np.split(value, 2)[rank] for key, value in tensors.items()}
        save_safetensors(pieces, f"b/rank{rank}.safetensors")
    return "b"


def in_a_checkpoint(tensors):
    weights = {f"model.{key}": torch.tensor(value) for key, value in tensors.items()}
    moments = {n: {"exp_avg": 0.1 * torch.randn_like(w)} for n, w in enumerate(weights.values())}
    state = {"epoch": 3, "state_dict": weights, "optimizer_states": [{"state": moments}]}
    torch.save(state, "b.ckpt")
    return "b.ckpt"


WRITERS = [renamed, wrapped_and_cast, sharded, in_a_checkpoint]


def accepted(cli, *paths):
    """The first command's report, and the command that accepts what it found."""
    first = cli("compare", *paths)
    assert first.code == 1 and len(first.out.splitlines()) <= 24
    assert "To accept that, add" in first.out
    [suggestion] = cli("compare", *paths, "--json").json["suggestions"]
    assert cli("compare", *paths, *suggestion["args"]).code == 0
    return first


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_sound_conversion_takes_one_more_command(cli, write, reverse):
    paths = save_safetensors(model(), "a.safetensors"), write(model())
    assert f"All {len(model())} tensors are" in accepted(cli, *paths[:: -1 if reverse else 1]).words


@pytest.mark.parametrize("write", WRITERS)
def test_the_first_command_names_a_broken_tensor(write):
    report = compare(model(), write(model() | {BROKEN: 2 * model()[BROKEN]}))
    assert [(e.key, kinds(e)[0]) for e in report.entries if e.failed] == [(BROKEN, "scaled")]
    assert "To accept" not in str(report)


def test_a_quantized_file_and_a_gguf(cli):
    stored = ROOT / "tests/quantized"
    for sides in ("source", "gptq_4"), ("gptq_4", "source"):
        report = accepted(cli, *(stored / side for side in sides))
        assert (
            f"FAIL: {'actual' if sides[0] == 'source' else 'expected'} is quantized" in report.out
        )
    report = accepted(cli, ROOT / "tests/converted/llama", ROOT / "tests/converted/llama.gguf")
    assert "actual is a GGUF of expected" in report.words


def test_two_recordings(cli):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    x = torch.tensor(random(8, 64))
    for folder, dtype, scale in (
        ("a", torch.float32, 1),
        ("b", torch.float16, 1),
        ("c", torch.float16, 2),
    ):
        layers.to(dtype)[1].weight.data *= scale
        with torch.no_grad(), tensordiff.record(layers, folder):
            layers(x.to(dtype))
    assert "within rounding noise" in accepted(cli, "a", "b").words
    assert compare("a", "c").first_divergence.module == "1"


@pytest.mark.parametrize("flag", ["-q", "--no-explain"])
def test_no_extra_work_is_done_on_request(cli, flag):
    paths = save_safetensors(model(), "a.safetensors"), renamed(model())
    assert cli("compare", *paths, flag, "--json").json["summary"]["missing"] == len(model())


@pytest.mark.parametrize("kind", ["junit", "markdown", "html"])
def test_every_report_fails_and_says_what_to_add(cli, kind):
    paths = save_safetensors(model(), "a.safetensors"), renamed(model())
    shown = cli("compare", *paths, "--report", kind).out
    assert "To accept that, add: --auto-pair" in shown.replace("\\", "")
    assert kind != "junit" or 'failures="1"' in shown


def test_only_an_export_may_lack_the_state_of_a_run():
    weights = {"model": {"w": torch.ones(3)}, "epoch": 3}
    report = compare(weights | {"optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}}, weights)
    assert report.verdict == "fail" and not report.suggestions


def test_trouble_on_the_way_leaves_the_plain_answer():
    parts = {"w.qweight": np.zeros((2, 2), "i4")}
    report = compare({"w.weight": random(16, 2)}, parts)
    assert report.verdict == "fail" and "were tried, and gave an error" in str(report)


@pytest.mark.parametrize("flags", [[], ["-q"]])
def test_ranks_that_record_their_layout_are_joined_outright(cli, flags):
    ranks = ROOT / "tests/training/zero3_2"
    joined = tensordiff.load(ranks, consolidate=True)
    weights = {k: t.numpy() for k, t in joined.items() if hasattr(t, "numpy") and "/" not in k}
    assert (
        weights
        and cli("compare", save_safetensors(weights, "a.safetensors"), ranks, *flags).code == 0
    )


@pytest.mark.parametrize("write", WRITERS)
def test_a_written_config_gives_the_verdict_with_no_inference(cli, write):
    paths = save_safetensors(model(), "a.safetensors"), write(model())
    assert cli("compare", *paths, "--write-config", "rules.toml").code == 1
    text = Path("rules.toml").read_text()
    assert "auto_pair" not in text and len(text.splitlines()) < 30
    assert cli("compare", *paths, "--config", "rules.toml").code == 0
    # What inference could not see, such as two roles swapped in all layers, now fails.
    swap = {"q_proj": "k_proj", "k_proj": "q_proj"}
    write({".".join(swap.get(w, w) for w in k.split(".")): v for k, v in model().items()})
    assert cli("compare", *paths, "--config", "rules.toml").code == 1


def test_a_written_config_keeps_the_given_one():
    actual = ported(model() | {BROKEN: model()[BROKEN] + 0.01})
    rules = config(f'[defaults]\nstrict = true\n[[rule]]\nmatch = "{BROKEN}"\natol = 0.02')
    assert compare(model(), actual, auto_pair=True, config=rules, write_config="new.toml").ok
    assert tomllib.loads(Path("new.toml").read_text())["defaults"]["strict"]
    assert compare(model(), actual, config="new.toml").ok


def test_a_written_config_replaces_only_its_like(cli):
    paths = save_safetensors(model(), "a.safetensors"), renamed(model())
    for _ in range(2):
        assert cli("compare", *paths, "--auto-pair", "--write-config", "new.toml").code == 0
    for target in config("# mine"), paths[1]:
        before = Path(target).read_bytes()
        assert cli("compare", *paths, "--write-config", target).code == 2
        assert Path(target).read_bytes() == before
    assert cli("compare", *paths, "--config", "new.toml", "--write-config", "new.toml").code == 2


def test_the_files_of_diffusers_add_no_prefix():
    save_safetensors(model(), "a/vae/diffusion_pytorch_model.safetensors")
    save_safetensors(model(), "b/vae/model.safetensors")
    assert compare("a", "b").ok


@pytest.mark.parametrize("eps", [1e-5, 1e-3])
def test_leaving_out_the_state_of_a_run_hides_no_config(cli, eps):
    for folder, its_eps in ("checkpoint", 1e-5), ("export", eps):
        save_safetensors(model(), f"{folder}/model.safetensors")
        config(f'{{"eps": {its_eps}}}', f"{folder}/config.json")
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}, "lr": 1}, "checkpoint/optimizer.pt")
    config('{"global_step": 3}', "checkpoint/trainer_state.json")
    [suggestion] = compare("checkpoint", "export").suggestions
    assert cli("compare", "checkpoint", "export", *suggestion.args).code == (eps != 1e-5)


@pytest.mark.parametrize("exported", ["state_dict", "ema"])
def test_the_verdict_says_when_the_averaged_weights_were_exported(exported):
    average = {key: value + 0.05 * random(*value.shape) for key, value in model(2).items()}
    checkpoint = {"state_dict": model(2), "ema": average, "epoch": 3}
    text = str(compare(checkpoint, checkpoint[exported]))
    assert "To accept that" in text
    assert ("averaged weights" in text.splitlines()[-1]) == (exported == "ema")
