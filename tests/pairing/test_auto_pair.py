"""Inferred renames, and --auto-pair."""

import ml_dtypes
import numpy as np
import pytest
from helpers import by_key, compare, kinds, random, save_npz, statuses

NAMES = ["wte.weight", "lm_head.weight"] + [
    f"h.{layer}.{name}"
    for layer in range(12)
    for name in ("q.weight", "k.weight", "ln.weight", "ln.bias")
]
MODEL = {
    name: random(*((24,) if "ln" in name else (24, 24)), seed=seed)
    for seed, name in enumerate(NAMES)
}


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"module.{key}",
        lambda key: f"_orig_mod.module.{key}",
        lambda key: f"state_dict/{key}",
        lambda key: key.replace("h.", "layers.", 1) if key[0] == "h" else key,
        lambda key: key.replace("ln.weight", "ln.gamma").replace("ln.bias", "ln.beta"),
        lambda key: key if key.startswith("lm_head") else f"transformer.{key}",
        lambda key: key.replace(".q.", ".attn.wq.").replace(".k.", ".attn.wk."),
        lambda key: key.replace(".weight", "._checkpoint_wrapped_module.weight"),
        lambda key: key.replace(".", "/"),
        lambda key: "module." + key.replace("h.", "layers.").replace("ln.weight", "ln.gamma"),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_suggested_arguments_work_as_given(cli, rename, reverse):
    paths = save_npz(MODEL, "a.npz"), save_npz({rename(k): v for k, v in MODEL.items()}, "b.npz")
    paths = paths[::-1] if reverse else paths
    outcome = cli("compare", *paths)
    assert outcome.code == 1
    assert len(outcome.out.splitlines()) < 28
    (suggestion,) = cli("compare", *paths, "--json").json["suggestions"]
    assert cli("compare", *paths, *suggestion["args"]).out.endswith(f"PASS: {len(MODEL)} equal\n")
    assert cli("compare", *paths, "--auto-pair").out.endswith(f"PASS: {len(MODEL)} equal\n")


def test_unrelated_keys_get_no_rule():
    report = compare({"a.weight": random(4), "same": 1}, {"b.weight": random(4, seed=1), "same": 1})
    assert [suggestion.args for suggestion in report.suggestions] == [("--auto-pair",)]
    report = compare({"a.weight": random(40)}, {"b.weight": random(40, seed=1)}, auto_pair=True)
    assert statuses(report) == {"a.weight": "missing", "b.weight": "unexpected"}


def test_content_pairs_transposed_and_cast_tensors():
    expected = {"square": random(40, 40), "wide": random(30, 50), "conv": random(8, 4, 3, 3)}
    actual = {
        "MatMul_1": expected["square"].T,
        "MatMul_2": expected["wide"].T.astype(ml_dtypes.bfloat16),
        "Conv_7": expected["conv"].transpose(2, 3, 1, 0),
    }
    entries = by_key(compare(expected, actual, auto_pair=True, ignore_dtype=True))
    assert {key: (entry.actual.key, entry.status) for key, entry in entries.items()} == {
        "square": ("MatMul_1", "equal"),
        "wide": ("MatMul_2", "close"),
        "conv": ("Conv_7", "equal"),
    }
    assert entries["square"].actual.transforms == ("paired by content", "transpose")


def test_a_sample_only_proposes():
    weight = random(200, 200)
    damaged = weight.copy()
    damaged[150, 20] += 1
    (entry,) = compare({"w": weight}, {"x": damaged.T}, auto_pair=True).entries
    assert (entry.status, entry.stats.worst.index) == ("different", (150, 20))


@pytest.mark.parametrize("prefix", ["", "module."])
def test_swapped_tensors_still_fail(prefix):
    swapped = MODEL | {"h.0.q.weight": MODEL["h.0.k.weight"], "h.0.k.weight": MODEL["h.0.q.weight"]}
    report = compare(MODEL, {prefix + key: value for key, value in swapped.items()}, auto_pair=True)
    assert [entry.key for entry in report.entries if entry.failed] == [
        "h.0.q.weight",
        "h.0.k.weight",
    ]


def test_ambiguous_candidates_stay_unpaired_and_say_so():
    ones = np.ones(32, np.float32)
    report = compare(
        {"n1.weight": ones, "n2.weight": ones}, {"x.weight": ones, "y.weight": ones}, auto_pair=True
    )
    assert report.summary["missing"] == report.summary["unexpected"] == 2
    assert all(kinds(entry) == ["ambiguous"] for entry in report.entries)


def test_a_near_runner_up_prevents_a_pair():
    base = 1 + 0.01 * random(64)
    expected = {"a": base + 0.01 * random(64, seed=1), "b": base + 0.01 * random(64, seed=2)}
    assert compare(expected, {"x": base}, auto_pair=True).summary["unexpected"] == 1


@pytest.mark.parametrize("name", ["module.q.weight", "MatMul_1"])
def test_a_guessed_orientation_is_named_even_on_a_pass(cli, name):
    q, k = random(16, 16), random(16, 16, seed=1)
    np.savez("a.npz", **{"q.weight": q, "k.weight": k})
    np.savez("b.npz", **{name: q.T, "module.k.weight": k.T})
    result = cli("compare", "a.npz", "b.npz", "--auto-pair")
    assert result.code == 0
    assert "--auto-pair reordered the axes of 2 tensors" in result.words
