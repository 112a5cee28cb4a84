import csv
import io
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import torch
from helpers import ROOT, compare, config, placed, random, save_npz
from markdown_it import MarkdownIt

import tensordiff

HOSTILE = [
    "<script>alert(1)</script>",
    "a|b`c` **d** [e](http://127.0.0.1) @someone",
    "tab\there\nnew\rline",
    "\x1b[31mred\x00\x07\u202e\ufffe\ud800",
    "=cmd()",
    '"quoted',
    "layers[attn].w",
]
SCHEMA = json.loads((ROOT / "docs/report.schema.json").read_text())
# Published, the schema allows later fields. Here it must name every field that is written.
for definition in SCHEMA["$defs"].values():
    definition["additionalProperties"] = False
FORMATS = ["json", "tsv", "junit", "markdown", "html"]


@pytest.fixture
def hostile():
    for name, shift in (("a.pt", 0), ("b.pt", 1)):
        tensors = {key: torch.from_numpy(random(4, 4) + shift) for key in HOSTILE}
        torch.save(tensors | {"text": HOSTILE[shift], "other": HOSTILE[2 + shift]}, name)
    return "a.pt", "b.pt"


def test_no_control_character_reaches_the_terminal(cli, hostile):
    for args in (["compare", *hostile], ["compare", *hostile, "--all"], ["peek", "a.pt"]):
        assert cli(*args).out.replace("\n", "").isprintable()
    assert "layers[attn].w" in cli("compare", *hostile, "--all").out


def test_json_keeps_keys_whole_and_is_the_python_result(cli, hostile):
    document = cli("compare", *hostile, "--json").json
    assert [entry["key"] for entry in document["entries"]][: len(HOSTILE)] == HOSTILE
    assert document == compare(*hostile).to_dict()


def test_tsv_has_no_extra_column_and_no_formula(cli, hostile):
    rows = list(
        csv.reader(io.StringIO(cli("compare", *hostile, "--report", "tsv").out), "excel-tab")
    )
    assert len(rows) == len(HOSTILE) + 3
    assert len({len(row) for row in rows}) == 1
    assert not any(cell.startswith(("=", "@", "+")) for row in rows for cell in row)
    assert float(dict(zip(rows[0], rows[1], strict=True))["max_abs"]) == pytest.approx(1)


def test_junit_is_well_formed_with_a_case_for_each_entry(cli, hostile):
    root = ElementTree.fromstring(cli("compare", *hostile, "--report", "junit").out.encode())
    assert len(root.findall(".//testcase/failure")) == int(root.get("failures")) == len(HOSTILE) + 2
    assert root.find(".//testcase").get("name") == HOSTILE[0]


def test_markdown_keeps_its_table_and_makes_no_markup(cli, hostile):
    html = (
        MarkdownIt("commonmark")
        .enable("table")
        .render(cli("compare", *hostile, "--report", "markdown").out)
    )
    root = ElementTree.fromstring(f"<body>{html}</body>")
    assert [len(row) for row in root.iter("tr")] == [6] * (len(HOSTILE) + 3)
    assert not {"script", "a", "img"} & {element.tag for element in root.iter()}
    assert {HOSTILE[0], HOSTILE[1]} <= {"".join(cell.itertext()) for cell in root.iter("td")}


def test_markdown_fits_a_comment(cli):
    for name, shift in (("a.pt", 0), ("b.pt", 1)):
        torch.save({f"{n}{'<' * 500}": f"{shift}{'|' * 500}" for n in range(2000)}, name)
    assert len(cli("compare", "a.pt", "b.pt", "--report", "markdown").out) < 65_536


@pytest.mark.parametrize("code", [0, 1, 2, "fatal"])
def test_every_format_agrees_with_the_exit_code(cli, code):
    save_npz({"w": random(3)}, "a/x.npz")
    save_npz({"w": random(3) + (code == 1)}, "b/x.npz")
    if code == 2:
        Path("b/y.npz").write_bytes(b"PK")
    requests = [arg for name in FORMATS for arg in ("--report", f"{name}=out.{name}")]
    outcome = cli("compare", "a", "nowhere" if code == "fatal" else "b", *requests)
    code = 2 if code == "fatal" else code
    texts = {name: Path(f"out.{name}").read_text() for name in FORMATS}
    word, junit = ("PASS", "FAIL", "ERROR")[code], ElementTree.fromstring(texts["junit"].encode())
    assert outcome.code == code
    assert json.loads(texts["json"])["ok"] == (code == 0)
    jsonschema.validate(json.loads(texts["json"]), SCHEMA)
    assert (junit.get("failures"), junit.get("errors")) == (
        str(int(code == 1)),
        str(int(code == 2)),
    )
    assert f"tensordiff {word}" in texts["markdown"]
    assert f"<h1>{word}" in texts["html"]
    assert ("\tequal\t", "\tdifferent\t", "\terror\t")[code] in texts["tsv"]


def test_the_schema_covers_every_field(cli):
    expected = {
        "logits": random(3, 9),
        "nan": random(2),
        "shape": random(2),
        "lr": 1j,
        "lost": b"x",
        "module.x": 1,
    }
    actual = {
        "logits": -random(3, 9),
        "nan": random(2) * float("inf"),
        "shape": random(3),
        "lr": None,
        "x": 1,
    }
    for options in ({}, {"trace": True}, {"structure_only": True}, {"auto_pair": True}):
        jsonschema.validate(compare(expected, actual, **options).to_dict(), SCHEMA)
    torch.save(expected, "a.pt")
    jsonschema.validate(
        cli("peek", "a.pt", "--stats", "--json").json, SCHEMA | {"$ref": "#/$defs/listing"}
    )


@pytest.mark.parametrize(
    "request_",
    [
        "json=no/such/folder.json",
        "json=a",
        "xml=x",
        "json=",
        "html=a/x.npz",
        "tsv=a/new.tsv",
        "json=link",
        "json=shard",
    ],
)
def test_a_bad_destination_fails_before_the_work(cli, request_):
    before = Path(save_npz({"w": random(3)}, "a/x.npz")).read_bytes()
    Path("link").symlink_to("a/x.npz")
    Path("shard").write_bytes(before)
    outcome = cli("compare", "a", "nowhere", "--report", "tsv=first.tsv", "--report", request_)
    assert outcome.code == 2
    assert "nowhere" not in outcome.err
    assert Path("a/x.npz").read_bytes() == Path("shard").read_bytes() == before
    assert (sorted(os.listdir()), os.listdir("a")) == (["a", "link", "shard"], ["x.npz"])


def test_a_report_with_a_path_leaves_the_terminal_report(cli):
    path = save_npz({"w": random(3)}, "a.npz")
    assert "PASS" in cli("compare", path, path, "--report", f"json={placed('out/r.json')}").out
    assert os.listdir("out") == ["r.json"]
    assert cli("compare", path, path, "--json", "--report", "tsv").code == 2


def test_no_report_replaces_a_file_that_an_input_leads_to(cli):
    tensordiff.dump(random(3), "run")
    Path(placed("links/run")).symlink_to("../run")
    Path("order.txt").write_text("run/tensor\n")
    rules = config('[defaults]\ntrace = true\norder = "order.txt"')
    for target in ("run/tensordiff.jsonl", "order.txt"):
        before = Path(target).read_text()
        outcome = cli("compare", "links", "links", "--config", rules, "--report", f"json={target}")
        assert (outcome.code, Path(target).read_text()) == (2, before)
