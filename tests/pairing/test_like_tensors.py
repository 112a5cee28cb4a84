"""--auto-pair under names that tell little: like tensors must agree on a place and a layout."""

import numpy as np
import pytest
from helpers import by_key, compare, config, kinds, random, save_safetensors

ROLES = {
    "attn.q_proj": "mix/a",
    "attn.k_proj": "mix/b",
    "attn.o_proj": "mix/c",
    "norm1": "n_first",
    "norm2": "n_second",
}
LAYERS = 12


def model(layers=LAYERS):
    tensors = {"embed.weight": random(40, 16, seed=999)}
    for layer in range(layers):
        for number, role in enumerate(ROLES):
            seed = 100 * layer + 2 * number
            shape = (32,) if "norm" in role else (16, 16)
            tensors[f"layers.{layer}.{role}.weight"] = random(*shape, seed=seed)
            tensors[f"layers.{layer}.{role}.bias"] = random(shape[0], seed=seed + 1)
    return tensors


def ported(tensors, number=lambda layer: layer, roles=ROLES):
    def name(key):
        if not key.startswith("layers"):
            return "table/w"
        _, layer, rest = key.split(".", 2)
        role, parameter = rest.rsplit(".", 1)
        return f"h_{number(int(layer))}/{roles[role]}/{parameter[0]}"

    return {name(key): value for key, value in tensors.items()}


def failing(expected, actual):
    return {e.key: kinds(e) for e in compare(expected, actual, auto_pair=True).entries if e.failed}


def swapped(tensors, first, second):
    return tensors | {first: tensors[second], second: tensors[first]}


@pytest.mark.parametrize("number", [lambda n: n, lambda n: n + 1, lambda n: 3 * n])
def test_layers_may_be_numbered_in_another_way(number):
    assert not failing(model(), ported(model(), number))


@pytest.mark.parametrize(
    "number",
    [
        lambda n: sorted(map(str, range(LAYERS))).index(str(n)),
        lambda n: 11 - n,
        lambda n: (n + 1) % 12,
    ],
    ids=["as text", "reversed", "rotated"],
)
def test_but_not_in_another_order(number):
    assert ["swapped"] in failing(model(), ported(model(), number)).values()


@pytest.mark.parametrize("layers", [2, LAYERS])
@pytest.mark.parametrize(
    "keys",
    [
        ("layers.1.attn.q_proj.weight", "layers.1.attn.k_proj.weight"),
        ("layers.1.norm1.weight", "layers.1.norm2.weight"),
        ("layers.0.attn.q_proj.bias", "layers.1.attn.o_proj.bias"),
        ("layers.1.norm1.weight", "layers.1.norm1.bias"),
    ],
)
def test_one_swap_fails(layers, keys):
    found = failing(model(layers), ported(swapped(model(layers), *keys)))
    assert set(keys) <= found.keys() or layers == 2  # where two layers tie, either may be blamed
    assert found and all(each == ["swapped"] for each in found.values())


def test_a_swap_in_every_layer_fails_where_the_names_show_it():
    roles = ROLES | {"attn.q_proj": "mix/query", "attn.k_proj": "mix/key"}
    assert not failing(model(), ported(model(), roles=roles))
    roles["attn.q_proj"], roles["attn.k_proj"] = "mix/key", "mix/query"
    assert len(failing(model(), ported(model(), roles=roles))) == 4 * LAYERS


def test_a_broken_tensor_is_held_against_its_like_so_that_its_cause_is_named():
    for key in "layers.5.attn.o_proj.weight", "embed.weight":
        assert failing(model(), ported(model() | {key: 3 * model()[key]})) == {key: ["scaled"]}


def test_a_lost_tensor_leaves_the_others_paired():
    rest = {key: value for key, value in model().items() if key != "layers.4.norm1.bias"}
    assert failing(model(), ported(rest)) == {"layers.4.norm1.bias": []}


def turned(tensors, is_turned):
    return {k: v.T if "proj.weight" in k and is_turned(k) else v for k, v in tensors.items()}


@pytest.mark.parametrize("rename", [ported, lambda t: {f"net.{k}": v for k, v in t.items()}])
def test_square_weights_all_lie_in_one_way(rename):
    assert not failing(model(), rename(turned(model(), lambda key: True)))
    one = "layers.7.attn.o_proj.weight"
    assert failing(model(), rename(turned(model(), one.__eq__))) == {one: ["transposed"]}
    assert failing(model(), rename(turned(model(), one.__ne__))) == {one: ["transposed"]}
    assert len(failing(model(), rename(turned(model(), lambda key: "o_proj" in key)))) == LAYERS


def test_oblong_weights_show_how_the_square_ones_must_lie():
    expected = {
        f"{name}.weight": random(16, size, seed=size)
        for name, size in zip("abc", (16, 32, 48), strict=True)
    }
    actual = {f"net.{key}": value.T for key, value in expected.items()}
    assert not failing(expected, actual)
    assert list(failing(expected, actual | {"net.a.weight": expected["a.weight"]})) == ["a.weight"]


def test_a_rule_for_a_layout_is_not_inferred_again():
    actual = {f"net.{key}": value for key, value in turned(model(), lambda key: True).items()}
    rules = config('[[rule]]\nmatch = "*proj.weight"\ntranspose = true')
    assert compare(model(), actual, auto_pair=True, config=rules).ok


def test_counters_and_constants_go_with_their_module():
    def norm(seed):
        constants = {"weight": np.ones(32, "f4"), "num_batches_tracked": np.array(seed)}
        return constants | {"running_mean": random(32, seed=seed)}

    names = {"bn": "stem.norm", "head.bn": "tail.normalization", "down.1": "shortcut.n"}
    expected, actual = (
        {
            f"{pair[side]}.{k}": v
            for seed, pair in enumerate(names.items())
            for k, v in norm(seed).items()
        }
        for side in (0, 1)
    )
    assert not failing(expected, actual)
    actual = swapped(actual, "stem.norm.num_batches_tracked", "shortcut.n.num_batches_tracked")
    assert len(failing(expected, actual)) == 2


def test_the_values_refute_a_rename():
    expected = {f"encoder.blocks.{n}.conv.weight": random(8, 8, seed=n) for n in range(4)}
    others = {f"decoder.stages.{n}.conv.weight": random(8, 8, seed=9 + n) for n in range(4)}
    assert not any("--rename" in each.args for each in compare(expected, others).suggestions)
    same = dict(zip(others, expected.values(), strict=True))
    assert compare(expected, same).suggestions[0].args[0] == "--rename"


@pytest.mark.parametrize("reverse", [False, True])
def test_a_fused_tensor_is_found_under_other_names(reverse):
    parts = {
        f"blocks.{n}.attn.to_{x}.weight": random(16, 16, seed=3 * n + at)
        for n in range(3)
        for at, x in enumerate("qkv")
    }
    rest = {f"rest.{n}.weight": random(20, seed=n) for n in range(9)}

    def report(order):
        fused = {
            f"double.{n}.img.qkv.weight": np.concatenate(
                [parts[f"blocks.{n}.attn.to_{x}.weight"] for x in order]
            )
            for n in range(3)
        }
        return compare(*[parts | rest, fused | rest][:: -1 if reverse else 1], auto_pair=True)

    assert report("qkv").ok
    assert report("kqv").summary["different"] == 6


@pytest.mark.parametrize(
    "rename", [str, lambda key: key.replace("layers.", "h_").replace("attn.", "x")]
)
def test_one_layer_sharded_on_another_axis(rename):
    expected = {key: value for key, value in model(3).items() if "o_proj.weight" in key}
    odd = "layers.1.attn.o_proj.weight"
    for axis, folder in (1, "sound"), (0, "faulty"):
        for rank in range(2):
            pieces = {
                rename(key): np.split(value, 2, axis if key == odd else 1)[rank].copy()
                for key, value in expected.items()
            }
            save_safetensors(pieces, f"{folder}/rank{rank}.safetensors")
    assert compare(expected, "sound", shards="rank*", auto_pair=True).ok
    entry = by_key(compare(expected, "faulty", shards="rank*", auto_pair=True))[odd]
    assert entry.failed and "in the other layers on axis 1" in entry.findings[0].text


@pytest.mark.parametrize("order", ["qkv", "kqv"])
def test_an_inferred_rename_does_not_cross_known_names(order):
    words = {"q": "query", "k": "key", "v": "value"}
    parts = {"weight": (16, 16), "bias": (16,)}
    expected = {
        f"attend.{x}_proj.{part}": random(*shape, seed=ord(x) + len(shape))
        for x in "qkv"
        for part, shape in parts.items()
    }
    actual = {
        f"layers/mha/{words[name]}_dense/{part}": expected[f"attend.{held}_proj.{part}"]
        for name, held in zip("qkv", order, strict=True)
        for part in parts
    }
    assert len(failing(expected, actual)) == 4 * (order != "qkv")


def test_ranks_whose_names_count_pipeline_stages_too():
    expected = {f"layers.{n}.weight": random(8, 8, seed=n) for n in range(2)}
    for stage, (key, value) in enumerate(expected.items()):
        for rank, piece in enumerate(np.split(value, 2)):
            save_safetensors({key: piece}, f"ranks/mp_rank_0{rank}_00{stage}/model.safetensors")
    assert compare(expected, "ranks", shards="mp_rank_*").ok


@pytest.mark.parametrize(
    ("roles", "pair"),
    [
        ({"norm1": "attention_norm", "norm2": "ffn_norm"}, ("norm1", "norm2")),
        ({"attn.k_proj": "Attn/key", "attn.o_proj": "Attn/out"}, ("attn.k_proj", "attn.o_proj")),
    ],
)
def test_roles_that_are_swapped_under_other_words(roles, pair):
    roles = ROLES | roles
    assert not failing(model(), ported(model(), roles=roles))
    assert len(failing(model(), ported(model(), roles=swapped(roles, *pair)))) == 4 * LAYERS


def test_square_weights_that_outnumber_the_oblong_ones_must_still_lie_as_those():
    expected = model(2) | {f"layers.{n}.up.weight": random(32, 16, seed=n) for n in range(2)}
    actual = {f"net.{key}": value for key, value in turned(expected, lambda key: True).items()}
    assert len(failing(expected, actual)) == 6


def test_no_framework_swaps_only_a_kernels_height_and_width():
    expected = {f"conv{n}.weight": random(8, 4, 3, 3, seed=n) for n in range(3)}
    assert len(failing(expected, {f"net.{k}": w.swapaxes(2, 3) for k, w in expected.items()})) == 3


def test_a_tied_copy_on_one_side_leaves_the_embedding_paired():
    expected = model(2) | {"lm_head.weight": model(2)["embed.weight"]}
    assert failing(expected, ported(model(2))) == {"lm_head.weight": ["tied"]}


def test_one_layer_left_whole_on_each_rank():
    expected = {key: value for key, value in model(3).items() if "o_proj.weight" in key}
    for rank in range(2):
        pieces = {k: v if ".1." in k else np.split(v, 2)[rank] for k, v in expected.items()}
        save_safetensors(pieces, f"ranks/rank{rank}.safetensors")
    [entry] = (e for e in compare(expected, "ranks", shards="rank*").entries if e.failed)
    assert entry.findings[0].text.startswith("whole on each rank")


def test_an_embedding_is_never_transposed_with_the_kernels():
    expected = model(2) | {"embed.weight": random(16, 16)}
    actual = {f"net.{key}": value for key, value in turned(expected, lambda key: True).items()}
    assert not failing(expected, actual)
    assert list(failing(expected, actual | {"net.embed.weight": random(16, 16).T})) == [
        "embed.weight"
    ]
