import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import by_key, compare, config, only, placed, random, save_npz, statuses

from tensordiff import TensorDiffError

MODEL = {"column": random(26, 5), "row": random(5, 25), "norm": random(7)}
RANKS = {"shards": "mp_rank_*"}


def write(folder, pieces):
    for rank, piece in enumerate(pieces):
        torch.save(piece, placed(f"{folder}/mp_rank_{rank}/model.pt"))
    return folder


def split(degree):
    columns, rows = np.array_split(MODEL["column"], degree), np.array_split(MODEL["row"], degree, 1)
    return [
        {"column": c.copy(), "row": r.copy(), "norm": MODEL["norm"].copy()}
        for c, r in zip(columns, rows, strict=True)
    ]


@pytest.mark.parametrize(("first", "second"), [(0, 1), (0, 2), (4, 0), (2, 12), (3, 3)])
def test_any_two_degrees_even_or_not(first, second):
    sides = [write(name, split(n)) if n else MODEL for name, n in (("a", first), ("b", second))]
    assert statuses(compare(*sides, **RANKS)) == dict.fromkeys(MODEL, "equal")


@pytest.mark.parametrize("other", [0, 2, 4])
@pytest.mark.parametrize("key", MODEL)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_drifted_rank_is_named(other, key, reverse):
    pieces = split(4)
    pieces[2][key].flat[3] += 1
    sides = write("a", split(other)) if other else MODEL, write("b", pieces)
    (entry,) = [
        e for e in compare(*(sides[::-1] if reverse else sides), **RANKS).entries if e.failed
    ]
    assert entry.key == key
    assert any(
        "mp_rank_2" in finding.text and "mp_rank_3" not in finding.text
        for finding in entry.findings
    )


def test_plain_values_are_checked_on_every_rank():
    entry = only({"step": 5}, write("a", [{"step": 5}, {"step": 6}]), **RANKS)
    assert (entry.status, entry.actual.value) == ("different", 6)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_gap_in_the_ranks_is_an_error(lost):
    shutil.rmtree(f"{write('a', split(4))}/mp_rank_{lost}")
    with pytest.raises(TensorDiffError, match=f"gap in the ranks.*rank.{lost}"):
        compare(MODEL, "a", **RANKS)


def test_a_lost_last_rank_is_a_difference():
    assert by_key(compare(MODEL, write("a", split(4)[:3]), **RANKS))["column"].reasons == ("shape",)


def test_a_first_rank_that_fits_does_not_hide_the_others():
    assert not compare(
        {"w": random(4)}, write("a", [{"w": random(4)}, {"w": random(3)}]), **RANKS
    ).ok


def test_pipeline_stages_unite():
    for rank, piece in enumerate(split(2)):
        save_npz({"column": piece["column"]}, f"a/mp_rank_{rank:02}_000.npz")
        save_npz({"row": piece["row"], "norm": piece["norm"]}, f"a/mp_rank_{rank:02}_001.npz")
    assert compare(MODEL, "a", shards="mp_rank_*.npz").ok
    Path("a/mp_rank_01_001.npz").unlink()
    with pytest.raises(TensorDiffError, match="gap"):
        compare(MODEL, "a", **RANKS)


def test_rules_ask_for_sums_blocks_and_axes():
    gate, up, parts = random(4, 3), random(8, 3), [random(5, seed=seed) for seed in range(2)]
    pieces = [
        {
            "fused": np.vstack([gate[2 * r : 2 * r + 2], up[4 * r : 4 * r + 4]]),
            "partial": parts[r],
            "padded": np.pad(gate, ((0, 2), (0, 0)))[3 * r : 3 * r + 3],
        }
        for r in range(2)
    ]
    whole = {"fused": np.vstack([gate, up]), "partial": parts[0] + parts[1], "padded": gate}
    path = config("""
        [[rule]]
        match = "fused"
        shard_blocks = [1, 2]
        [[rule]]
        match = "partial"
        shard_sum = true
        [[rule]]
        match = "padded"
        shard_axis = 0
        slice = ":4"
    """)
    assert compare(whole, write("a", pieces), **RANKS).summary["different"] == 3
    assert statuses(compare(whole, "a", config=path, **RANKS)) == dict.fromkeys(whole, "equal")


def test_sharded_parts_against_a_fused_tensor():
    q, k = random(4, 3), random(4, 3, seed=1)
    write("a", [{"q": q[2 * r : 2 * r + 2], "k": k[2 * r : 2 * r + 2]} for r in range(2)])
    path = config('[[rule]]\nmatch = "qk"\nconcat = ["q", "k"]')
    assert only({"qk": np.vstack([q, k])}, "a", config=path, **RANKS).status == "equal"


def test_the_suggested_shards_argument_works(cli):
    sides = save_npz(MODEL, "whole.npz"), write("a", split(2))
    (suggestion,) = cli("compare", *sides, "--json").json["suggestions"]
    assert cli("compare", *sides, *suggestion["args"]).code == 0


TWO_RANKS = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo", "file://" + sys.argv[2], rank=int(sys.argv[1]), world_size=2)
whole, mesh = torch.load("whole.pt"), init_device_mesh("cpu", (2,))
placements = {"column": Shard(0), "row": Shard(1), "norm": Replicate()}
model = {k: distribute_tensor(v, mesh, [placements[k]]) for k, v in whole["model"].items()}
dcp.save({"model": model, "step": 7}, checkpoint_id="checkpoint")
dcp.save({"same": torch.ones(2)}, checkpoint_id="replicated")
dcp.save({"own": torch.tensor([dist.get_rank()])}, checkpoint_id="apart", use_collectives=False)
dist.destroy_process_group()
"""


def test_a_distributed_checkpoint_of_two_real_ranks(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    whole = {
        "model": {key: torch.from_numpy(value).bfloat16() for key, value in MODEL.items()},
        "step": 7,
    }
    torch.save(whole, "whole.pt")
    ranks = [
        subprocess.Popen([sys.executable, "-c", TWO_RANKS, str(n), tmp_path / "store"])
        for n in range(2)
    ]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert cli("compare", "whole.pt", "checkpoint", "--exact").out.endswith("PASS: 4 equal\n")
    assert compare({"same": torch.ones(2)}, "replicated").ok
    assert compare({"own": torch.tensor([0]), "own#rank1": torch.tensor([1])}, "apart").ok
    whole["model"]["row"][3, 20] += 1
    assert by_key(compare(whole, "checkpoint"))["model/row"].stats.worst.index == (3, 20)
    Path("checkpoint/__1_0.distcp").unlink()
    outcome = cli("compare", "whole.pt", "checkpoint")
    assert outcome.code == 2
    assert "__1_0.distcp" in outcome.err


def test_gates_and_traces_judge_every_rank():
    logits = random(8, 64)
    write("a", [{"logits": logits + 100}, {"logits": -logits}])
    assert not compare({"logits": logits}, "a", min_top1=1, **RANKS).ok
    with_nan = logits.copy()
    with_nan[0, 0] = np.nan
    write("b", [{"h": logits * np.float32(1.0001)}, {"h": with_nan}])
    entry = only({"h": logits.astype(np.float16)}, "b", trace=True, **RANKS)
    assert "only mp_rank_1 differs" in entry.findings[0].text


def test_a_replica_that_one_rank_lacks_is_undecided():
    pieces = split(2)
    del pieces[1]["norm"]
    report = compare(MODEL, write("a", pieces), **RANKS)
    assert (report.verdict, [each.key for each in report.undecided]) == ("undecided", ["norm"])


def test_tensors_only_looks_at_every_rank():
    sides = (
        write(name, [{"k": None, "w": random(2)}, {"k": random(2) + shift, "w": random(2)}])
        for name, shift in (("a", 0), ("b", 1))
    )
    assert not compare(*sides, tensors_only=True, **RANKS).ok


def test_a_gap_among_oddly_named_ranks():
    for rank in (0, 2):
        save_npz(MODEL, f"a/run#{{a}}{rank}.npz")
    with pytest.raises(TensorDiffError, match=r"run#\{a\}1 is missing"):
        compare(MODEL, "a", shards="run*")


def test_a_last_rank_that_holds_nothing_is_undecided():
    assert compare(MODEL, write("two", [MODEL, MODEL]), **RANKS).ok
    report = compare(MODEL, write("three", [MODEL, MODEL, {}]), **RANKS)
    assert {each.code for each in report.undecided} == {"rank_lacks_keys"}


@pytest.mark.parametrize(("selected", "verdict"), [("norm", "undecided"), ("row", "pass")])
def test_a_key_that_a_rank_lacks_is_selected_by_its_new_name(selected, verdict):
    first = {f"m.{key}": value for key, value in MODEL.items()}
    ranks = write("ranks", [first, {"m.row": MODEL["row"], "m.column": MODEL["column"]}])
    assert compare(MODEL, ranks, rename=r"^m\.=>", include=selected, **RANKS).verdict == verdict


def test_a_rank_with_only_nan_is_not_hidden_by_a_sound_one():
    pieces = [MODEL, MODEL | {"norm": MODEL["norm"] * np.nan}]
    report = compare(write("a", pieces), write("b", pieces), **RANKS)
    assert [each.code for each in report.undecided] == ["no_finite_values"]
