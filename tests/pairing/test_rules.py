import codecs
from pathlib import Path

import numpy as np
import pytest
from helpers import by_key, compare, config, only, random, save_npz, statuses

from tensordiff import TensorDiffError

W = random(6, 4)


def test_renames_apply_in_order_and_both_keys_are_reported():
    entry = only(
        {"h.0.w": W},
        {"module.layers.0.w": W},
        rename=[r"^module\.=>", r"^layers\.(\d+)=>b.\1"],
        rename_expected="^h=>b",
    )
    assert (entry.key, entry.expected.key, entry.actual.key) == (
        "b.0.w",
        "h.0.w",
        "module.layers.0.w",
    )


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        ("(=>x", "missing \\)"),
        ("a", "REGEX=>TEXT"),
        (r"a=>\3", "group"),
        ("^[ab]$=>c", "a and b both become 'c'"),
        ("a=>b", "both become"),
    ],
)
def test_bad_renames(rename, cause):
    with pytest.raises(TensorDiffError, match=f"--rename.*{cause}"):
        compare({"c": 1}, {"a": 1, "b": 2}, rename=rename)


@pytest.mark.parametrize(
    ("actual", "rule"),
    [
        (W.T, "transpose = true"),
        (W.T, "permute = [1, 0]"),
        (W.reshape(2, 12), "reshape = [-1, 4]"),
        (np.pad(W, ((0, 2), (1, 0))), 'slice = ":6, 1:"'),
        (np.pad(W, ((0, 2), (0, 0))).T, 'transpose = true\nslice = ":, :-2"'),
        (W[:3], 'side = "expected"\nslice = ":3"'),
        (W[[2, 3, 4, 5, 0, 1]], "blocks = [2, 0, 1]"),
        (W[:, [0, 2, 1, 3]], "regroup = [1, 2, 2, -1]\naxis = -1"),
        (2 * W + 1, 'side = "expected"\nscale = 2\noffset = 1'),
    ],
)
def test_transforms(actual, rule):
    path = config(f'[[rule]]\nmatch = "w"\n{rule}')
    entry = only({"w": W}, {"w": actual}, config=path)
    assert entry.status == "equal"
    assert entry.expected.transforms or entry.actual.transforms
    assert only({"w": W}, {"w": actual + 0.1}, config=path).status == "different"


def test_concatenation_on_either_side():
    path = config('[[rule]]\nmatch = "*.qkv"\nconcat = ["*.q", "*.k", "*.v"]\naxis = 1')
    parts = {
        f"{n}.{name}": random(4, 2 + at, seed=n) for n in (0, 1) for at, name in enumerate("qkv")
    }
    fused = {f"{n}.qkv": np.hstack([parts[f"{n}.{name}"] for name in "qkv"]) for n in (0, 1)}
    assert compare(fused, parts, config=path).ok
    assert by_key(compare(parts, fused, config=path))["1.qkv"].expected.key == "1.q + 1.k + 1.v"
    del parts["1.k"]
    assert statuses(compare(fused, parts, config=path)) == {
        "0.qkv": "equal",
        "1.qkv": "missing",
        "1.q": "unexpected",
        "1.v": "unexpected",
    }


def test_the_last_match_wins_per_field_and_rules_outrank_flags():
    path = config("""
        version = 1
        [defaults]
        atol = 9
        rtol = 8
        [[rule]]
        match = ["a*", "b"]
        rtol = 1
        atol = 2
        [[rule]]
        match = "ab"
        atol = 3
        [[rule]]
        match = "b"
        exact = true
    """)
    dump = dict.fromkeys(("a", "ab", "b", "c"), W)
    entries = compare(dump, dump, config=path, rtol=7).entries
    assert [(e.tolerance.rtol, e.tolerance.atol) for e in entries] == [
        (1, 2),
        (1, 3),
        (0, 0),
        (7, 9),
    ]


def test_ignore_rename_and_a_rule_that_matches_nothing():
    path = config("""
        [[rule]]
        match = "h.*.gamma"
        rename = "layers.*.weight"
        [[rule]]
        match = "step"
        ignore = true
        [[rule]]
        match = "nothing"
        atol = 1
    """)
    report = compare({"layers.7.weight": W, "step": 1}, {"h.7.gamma": W, "step": 2}, config=path)
    assert statuses(report) == {"layers.7.weight": "equal"}
    assert report.left_out == {"ignored by a rule": 1}
    assert report.warnings == ("rules.toml, rule 3 matches no key",)


def test_flags_add_to_the_lists_of_the_defaults(cli):
    path = config("[defaults]\nrename = ['^x=>y']\nallow_unexpected = true")
    sides = save_npz({"z": W}, "a.npz"), save_npz({"x": W, "extra": W}, "b.npz")
    assert cli("compare", *sides, "--config", path, "--rename", "^y=>z").code == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[[rule]]\nmatch = "w"\n[[rule]]\nmatch = "w"\natoll = 1',
            "rule 2: unknown field 'atoll' (did you mean atol?)",
        ),
        ("[defaults]\nrtl = 1", "[defaults]: unknown option 'rtl'"),
        ("atol = 1", "unknown field 'atol'"),
        ("[[rule]]\natol = 1", "no `match`"),
        ('[rule]\nmatch = "w"', "double brackets"),
        ('[[rule]]\nmatch = "w"\natol = "big"', "must be a finite number"),
        ('[[rule]]\nmatch = "w"\nignore = "false"', "true or false"),
        ('[[rule]]\nmatch = "w"\npermute = [0, 0]', "reordering"),
        ('[[rule]]\nmatch = "w"\nreshape = [5]', "does not fit float32 [6, 4]"),
        ('[[rule]]\nmatch = "w"\nside = "both"\nslice = "9:"', "does not fit"),
        ('[[rule]]\nmatch = "*"\nrename = "x"', "same wildcards"),
        ("version = 3", "version 3"),
        ("[pairs]\n'a.*' = 'b.*.*'", "same wildcards"),
        ("\n[[rule", "not valid TOML"),
    ],
)
def test_a_bad_config_is_trouble_with_its_place(cli, text, message):
    path = save_npz({"w": W}, "a.npz")
    outcome = cli("compare", path, path, "--config", config(text))
    assert outcome.code == 2
    assert "rules.toml" in outcome.err
    assert message in outcome.err


@pytest.mark.parametrize(
    "encode", [lambda t: codecs.BOM_UTF8 + t.encode(), lambda t: t.encode("utf-16")]
)
def test_a_bom_and_crlf_change_nothing(encode):
    Path("r.toml").write_bytes(encode('\r\n[[rule]]\r\n\r\nmatch = "w"\r\ntranspose = true\r\n'))
    assert compare({"w": W}, {"w": W.T}, config="r.toml").ok


def test_ignoring_its_known_keys_does_not_hide_an_unreadable_file(cli):
    for side in ("a", "b"):
        Path(side).mkdir()
        np.save(f"{side}/y.npy", W)
    np.savez("a/x.npz", w=W)
    Path("b/x.npz").write_bytes(Path("a/x.npz").read_bytes()[:50])
    for sides in ("ab", "ba"):
        result = cli("compare", *sides, "--config", config('[[rule]]\nmatch="x/w"\nignore=true'))
        assert result.code == 2
        assert "b/x.npz: cut short" in result.err
    named = config('[[rule]]\nmatch = "x.npz"\nignore = true')
    assert cli("compare", "a", "b", "--config", named).code == 0
