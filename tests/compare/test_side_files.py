"""What lies beside the weights is compared, and fails only under --strict."""

import json
from pathlib import Path

import pytest
import safetensors.numpy
from helpers import compare, placed, random, save_npz, statuses

from tensordiff._compare import side_files


def folders(expected, actual):
    for side, files in (("a", expected), ("b", actual)):
        save_npz({"w": random(3)}, f"{side}/model.npz")
        for name, content in files.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            Path(placed(f"{side}/{name}")).write_bytes(data)
    return "a", "b"


def test_json_is_compared_by_key_with_what_matters_first(cli):
    old = {"transformers_version": "1", "rope": {"theta": 5e5}, "n": 1, "bias": True, "gone": None}
    new = {"n": 1.0, "bias": 1, "rope": {"theta": 1e4}, "transformers_version": "2"}
    paths = folders(
        {"a.json": {"_name_or_path": "x"}, "config.json": old},
        {"a.json": {"_name_or_path": "y"}, "config.json": new},
    )
    report = cli("compare", *paths, "--json").json
    assert [file["file"] for file in report["side_files"]] == ["config.json", "a.json"]
    assert [tuple(change.values()) for change in report["side_files"][0]["changes"]] == [
        ("rope/theta", 5e5, 1e4, None),
        ("bias", True, 1, None),
        ("gone", None, None, "actual"),
        ("transformers_version", "1", "2", None),
    ]
    assert len(report["skipped"]) == 4
    shown = cli("compare", *paths)
    assert (shown.code, "rope/theta 500000.0 -> 10000.0" in shown.out) == (0, True)
    assert shown.out.endswith("PASS: 1 equal; 2 side files differ\n")


@pytest.mark.parametrize(
    ("expected", "actual", "status"),
    [
        (
            {"c.json": b'{"a":1,"b":[NaN]}'},
            {"c.json": b'\xef\xbb\xbf{"b": [NaN],\r\n "a": 1}'},
            "equal",
        ),
        ({"c.json": b'{"a":1,"a":2}'}, {"c.json": b'{"a":3,"a":2}'}, "different"),
        ({"c.json": b"[1]"}, {"c.json": b"[1"}, "different"),
        ({"c.json": [[1]]}, {"c.json": [[True]]}, "different"),
        ({"sub/merges.txt": b"a b"}, {"sub/merges.txt": b"a c"}, "different"),
        ({"vocab.txt": b"a"}, {}, "missing"),
        ({}, {"vocab.txt": b"a"}, "unexpected"),
    ],
)
def test_strict_fails_whatever_is_not_equal(cli, expected, actual, status):
    paths, fails = folders(expected, actual), status != "equal"
    report = compare(*paths)
    assert (report.ok, report.side_files[0].status) == (True, status)
    assert cli("compare", *paths, "--strict", "--report", "junit=out.xml").code == fails
    assert ("<failure" in Path("out.xml").read_text()) == fails
    excluded = compare(*paths, strict=True, exclude=list(expected | actual))
    assert (excluded.ok, excluded.warnings) == (True, ())


def test_a_large_file_is_read_only_under_strict(cli, monkeypatch):
    monkeypatch.setattr(side_files, "LARGEST_READ", 10)
    paths = folders(
        {"same": bytes(11), "other": bytes(11)}, {"same": bytes(11), "other": b"x" * 11}
    )
    assert cli("compare", *paths, "-q").out == "PASS: 1 equal; 2 side files unread\n"
    assert [file.status for file in compare(*paths, strict=True).side_files] == [
        "different",
        "equal",
    ]


def test_two_json_files_are_plain_values():
    folders({"c.json": {"lr": 0.1, "x": {"y": [1]}}}, {"c.json": {"x": {"y": [1]}, "lr": 0.2}})
    assert statuses(compare("a/c.json", "b/c.json")) == {"lr": "different", "x/y": "equal"}


@pytest.mark.parametrize(("other", "label"), [({"step": "2"}, "differs"), (None, "on one side")])
def test_metadata(cli, other, label):
    for name, metadata in (("a", {"step": "1"}), ("b", other)):
        safetensors.numpy.save_file({"w": random(3)}, f"{name}.safetensors", metadata)
    paths = "a.safetensors", "b.safetensors"
    assert cli("compare", *paths, "-q").out == f"PASS: 1 equal; metadata {label}\n"
    assert cli("compare", *paths, "--strict").code == 1


def test_four_replicas_against_two():
    for side, count in (("a", 4), ("b", 2)):
        for rank in range(count):
            save_npz({"norm": random(3)}, f"{side}/rank{rank}/model.npz")
    report = compare("a", "b", shards="rank*")
    assert (report.ok, report.discrepancies) == (True, ("4 replicas against 2",))
    assert (report.coverage.expected, report.coverage.actual) == (1, 1)
    assert not compare("a", "b", shards="rank*", strict=True).ok
    assert compare({"norm": random(3)}, "a", shards="rank*", strict=True).ok


@pytest.mark.parametrize("lost", [False, True])
def test_a_rank_that_lacks_what_its_peer_has_but_not_a_tied_embedding(lost):
    whole = {f"{stage}.{name}": random(4) for stage in (0, 1) for name in "abc"} | {
        "tied": random(4)
    }
    for rank in (0, 1):
        for stage in (0, 1):
            own = {key: value for key, value in whole.items() if key[0] in (str(stage), "t")}
            if lost and rank == stage == 1:
                del own["1.c"]
            save_npz(own, f"run/mp_rank_{rank}_{stage}/model.npz")
    assert compare(whole, "run", shards="mp_rank_*").ok
    assert compare(whole, "run", shards="mp_rank_*", strict=True).ok != lost
