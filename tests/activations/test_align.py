"""--align: other names, other axes, other token layouts."""

import numpy as np
import pytest
import torch
from helpers import by_key, compare, random, save_npz
from tiny_models import HEADS, Decoder, decode, recorded, tokens, transposed
from torch import nn

import tensordiff
from tensordiff import TensorDiffError

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
IDS = tokens(2, 14)


def aligned(expected, actual, **options):
    return compare(expected, actual, align=True, **options)


def reference(ids=IDS, **more):
    return recorded("reference", Decoder(), lambda model: model(ids, **more))


def engine(model, dtype=torch.float32, sparse=False, stop=None):
    """Flat tokens, heads first, k before q, and names of its own."""
    model, values = model.to(dtype), []
    x = model.embed(IDS) + model.place(torch.arange(14))
    values.append(x.flatten(0, 1))
    for layer in model.layers:
        normed = layer.norm(x)
        parts = (f(normed) for f in (layer.attn.k, layer.attn.q, layer.attn.v))
        inner = [normed, *(part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)]
        inner.append(layer.attn(normed))
        inner.append(layer.norm2(x + inner[-1]))
        for part in layer.mlp:
            inner.append(part(inner[-1]))
        x = layer(x)
        values += [*([] if sparse else inner), x.flatten(0, 1)]
    values.append(model.head(x))
    tensordiff.dump({f"t{number}": value for number, value in enumerate(values[:stop])}, "port")
    return "port"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_sound_port_passes(dtype, sparse):
    report = aligned(reference(), engine(Decoder(), dtype, sparse))
    assert report.ok
    assert by_key(report)["layers.2.output"].actual.key == ("t3" if sparse else "t30")
    assert 0 < report.coverage.expected < 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("module", ["layers.0.attn.q", "layers.2.attn.v", "layers.3.mlp.0", "head"])
def test_the_planted_module_is_named(dtype, module):
    found = aligned(reference(), engine(transposed(Decoder(), module), dtype)).first_divergence
    assert (found.key, found.module) == (f"{module}.output", module)
    assert found.actual_key.startswith("t")


def test_a_fault_that_half_precision_has_diluted_by_the_end_still_fails():
    model = Decoder()
    model.layers[2].mlp[2].weight *= 1.06
    report = aligned(reference(), engine(model, torch.bfloat16))
    assert not by_key(report)["output"].failed
    assert report.first_divergence.module == "layers.2.mlp.2"


def test_what_the_port_does_not_expose_is_named(cli):
    runs = reference(), engine(transposed(Decoder(), "layers.2.attn.o"), sparse=True)
    found = aligned(*runs).first_divergence
    assert (found.key, found.actual_key, found.module) == ("layers.2.output", "t3", "layers.2")
    assert "layers.2.attn.o.output" in found.unexposed
    shown = cli("compare", *runs, "--align")
    assert "does not expose layers.2.norm.output" in shown.words
    assert len(shown.out.splitlines()) < 40
    assert cli("compare", *runs, "--trace", "--json").json["suggestions"][0]["args"] == ["--align"]


@pytest.mark.parametrize("stop", [-1, 21, 1])
@pytest.mark.parametrize("how", [{"align": True}, {"trace": True, "auto_pair": True}])
def test_pairs_that_stop_early_never_pass(stop, how):
    runs = reference(), engine(Decoder(), stop=stop)
    report = compare(*runs, **how, allow_missing=True, allow_unexpected=True)
    assert (report.ok, report.first_divergence is None) == (False, False)


def test_auto_pair_passes_a_sound_port_and_blames_from_the_whole_order():
    options = {"trace": True, "auto_pair": True, "allow_missing": True, "allow_unexpected": True}
    assert compare(reference(), engine(Decoder()), **options).ok
    chain = [random(8, 32, seed=seed) for seed in range(4)]
    expected = {f"layers.{n}.output": value for n, value in enumerate(chain)}
    # Its numbers are those of other layers, so no rename may follow from them.
    actual = {f"block.{(n + 1) % 4}.out": value for n, value in enumerate(chain)}
    assert compare(expected, actual, **options).ok


def test_a_result_counts_and_not_a_value_before_it():
    model = Decoder()
    model.register_forward_hook(lambda module, args, logits: 2 * logits.flip(-1))
    assert not aligned(reference(), recorded("port", model, lambda m: m(IDS))).ok


def test_a_further_result_that_the_port_lacks_fails():
    class Pooled(Decoder):
        def forward(self, ids):
            logits = super().forward(ids)
            return logits, logits[:, 0].tanh()

    runs = recorded("a", Pooled(), lambda model: model(IDS)), reference()
    assert aligned(*runs).verdict == "fail"
    assert aligned(*runs, allow_missing=True).ok


@pytest.mark.parametrize("is_wrong", [False, True])
def test_channels_last_with_a_folded_norm(is_wrong):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(3)]
    model, x = nn.Sequential(*blocks).eval().requires_grad_(False), torch.randn(2, 8, 12, 12)
    for block in blocks:
        block[1].running_var += torch.rand(8)
    recorded("reference", model, lambda model: model(x))
    values = {"image": x.permute(0, 2, 3, 1).numpy()}
    for number, (convolution, norm, _) in enumerate(blocks):
        folded = nn.utils.fuse_conv_bn_eval(convolution, norm)
        folded.bias = convolution.bias if is_wrong and number == 1 else folded.bias
        x = folded(x).relu()
        values[f"op{number}"] = x.permute(0, 2, 3, 1).numpy()
    found = aligned("reference", save_npz(values, "port.npz")).first_divergence
    assert (found and found.module) == ("1" if is_wrong else None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("only_last", [False, True])
def test_one_pass_against_decoding(dtype, only_last):
    port = recorded("port", Decoder().to(dtype), lambda m: decode(m, IDS, only_last=only_last))
    for sides in ((reference(), port), (port, "reference")):
        report = aligned(*sides)
        assert report.ok
        assert by_key(report)["output"].expected.shape == (12 if only_last else 28, 96)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fault_in_decoding_is_named_with_its_token(dtype, cli):
    model = Decoder().to(dtype)
    model.layers[1].attn.window = 11
    port = recorded("port", model, lambda m: decode(m, IDS))
    report = aligned(reference(), port)
    assert report.first_divergence.module == "layers.1.attn"
    assert by_key(report)[report.first_divergence.key].trace.from_token == 11
    assert (
        "at token 11"
        in cli("compare", "reference", port, "--align", "--report", "html=r.html").words
    )
    with open("r.html") as page:
        assert "Error by layer and token" in page.read()


def test_wrong_positions_do_not_hide_behind_the_line_up():
    def restarts(model):
        model(IDS[:1, :13])
        model(IDS[:1, 13:], positions=torch.tensor([[0]]))

    found = aligned(reference(IDS[:1]), recorded("port", Decoder(), restarts)).first_divergence
    assert found.key.startswith("place.")


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_pooled_result_does_not_stand_for_the_last_tokens_of_another(is_wrong):
    mask, hidden = (np.arange(14) < np.array([[14], [6]])), random(2, 14, 64)
    pooled, packed = np.tanh(hidden[:, 0]), hidden[mask]
    packed[3] *= -1 if is_wrong else 1
    given = {"input": IDS, "input/attention_mask": mask}
    positions = np.r_[0:14, 0:6]
    port = {"ids": IDS[torch.from_numpy(mask)], "positions": positions, "h": packed, "p": pooled}
    assert aligned(given | {"output/0": hidden, "output/1": pooled}, port).ok != is_wrong


def test_tokens_that_actual_never_saw():
    reference()
    runs = [recorded(f"p{n}", Decoder(), lambda m, n=n: decode(m, IDS[:, :n])) for n in (13, 11)]
    assert "never fed" in " ".join(aligned("reference", runs[0]).warnings)
    assert [aligned("reference", run).ok for run in runs] == [True, False]
    assert aligned("reference", runs[1], allow_missing=True).ok


@pytest.mark.parametrize("layout", ["single", "packed", "left"])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_padded_batch_against_other_layouts(layout, is_wrong):
    mask = (torch.arange(14) < torch.tensor([[14], [6]])).long()
    model = transposed(Decoder(), "layers.1.mlp.2") if is_wrong else Decoder()
    if layout == "single":
        recorded("port", model, lambda m: (m(IDS[1:, :6]), m(IDS[:1])))
    elif layout == "left":
        ids, kept = (torch.stack([each[0], each[1].roll(8)]) for each in (IDS, mask))
        positions = (kept.cumsum(1) - 1).clamp(0)
        recorded("port", model, lambda m: m(ids, positions=positions, mask=kept))
    else:
        recorded("padded", model, lambda m: m(IDS, mask=mask))
        padded = tensordiff.load("padded")
        names = [key for key in padded if key.endswith("output") and "place" not in key]
        values = {f"v{n}": padded[key].numpy()[mask.bool()] for n, key in enumerate(names)}
        tensordiff.dump(values, "port")
    report = aligned(reference(mask=mask), "port")
    assert "lined up 20 tokens" in " ".join(report.warnings)
    assert (report.first_divergence and report.first_divergence.module) == (
        "layers.1.mlp.2" if is_wrong else None
    )


def test_nothing_is_dropped_where_the_token_axis_is_in_doubt():
    given = {"ids": np.arange(12)[None], "mask": (np.arange(12) < 8)[None]}
    expected = random(1, 12, 12, 64)
    actual = expected.copy()
    actual[:, 8:] = 0
    assert not aligned(given | {"q": expected}, given | {"heads": actual}).ok


def test_copies_must_be_equal_in_every_element():
    value = random(64, 512)
    nearly = value.copy()
    nearly[40, :3] = 1000
    assert not aligned({"a": value, "b": nearly}, {"x": value, "y": value}).ok


def test_options_that_would_have_no_effect_are_refused():
    with pytest.raises(TensorDiffError, match="--align cannot be combined with --exact"):
        aligned({"a": random(9)}, {"a": random(9)}, exact=True)


@pytest.mark.parametrize("wrong", [random(9, 8, seed=5), np.full((9, 8), np.nan, "f4")])
def test_a_namesake_fails_however_unlike_it_is(wrong):
    expected = {"h": random(9, 32), "boxes": random(9, 8), "loss": np.array(2.5), "y": random(9, 5)}
    assert aligned(expected, expected | {"boxes": wrong}).first_divergence.key == "boxes"
    assert aligned(expected, expected | {"loss": np.array(7.5)}).first_divergence.key == "loss"


def test_a_last_result_is_neither_turned_nor_taken_from_elsewhere():
    y = random(16, 16)
    assert not aligned({"y": y}, {"z": y.T}).ok
    assert not aligned({"y": y}, {"before": y, "y": 2 * y}).ok
    assert not aligned({"y": y, "id": y.argmax(1)}, {"z": y, "id": y.argmin(1)}).ok


def test_each_step_must_reach_its_result():
    steps = {f"{step}/y": random(2, 3, 9, 9, seed=step) for step in range(3)}
    port = {key.replace("y", "z"): -y if "1" in key else y for key, y in steps.items()}
    assert aligned(steps, port).first_divergence.key == "1/y"


@pytest.mark.parametrize("name", ["mask", "loss_mask", "padding_mask"])
def test_a_mask_that_may_mean_something_else_drops_no_token(name):
    given, y = {"ids": np.arange(20)[None], name: (np.arange(20) >= 17)[None]}, random(1, 20, 32)
    assert not aligned(given | {"y": y}, given | {"z": y * given[name][..., None]}).ok


def test_a_mask_of_the_port_alone_hides_no_token():
    ids, y = np.arange(20)[None], random(1, 20, 32)
    assert not aligned({"ids": ids, "y": y}, {"ids": ids, "attention_mask": ids < 15, "z": y}).ok


def test_generation_without_a_cache_and_several_last_logits():
    recorded("again", Decoder(), lambda model: [model(IDS[:, :n]) for n in range(9, 15)])
    assert aligned("again", recorded("cached", Decoder(), lambda m: decode(m, IDS))).ok
    y = random(2, 14, 32)
    assert aligned({"ids": IDS, "h": -y, "y": y}, {"ids": IDS, "g": -y, "z": y[:, -3:]}).ok


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("faulty", [None, "layers.1.norm2", "layers.2.attn.v"])
def test_a_small_fault_in_an_onnx_export_is_blamed_on_its_module(cli, faulty):
    model = Decoder()
    if faulty:
        model.get_submodule(faulty).weight *= 1.001
    torch.onnx.export(model, (IDS,), "port.onnx", dynamo=False, input_names=["ids"])
    inputs = save_npz({"ids": IDS.numpy()}, "inputs.npz")
    assert cli("record", "port.onnx", "--inputs", inputs, "--out", "port").code == 0
    report = aligned(reference(), "port")
    assert report.ok == (not faulty)
    assert (report.first_divergence and report.first_divergence.module) == faulty
    with tensordiff.replay(healthy := Decoder(), "port", out="replayed", align=True):
        healthy(IDS)
    replayed = compare("replayed", "port", trace=True)
    assert [found.module for found in replayed.divergences] == [faulty] * bool(faulty)
