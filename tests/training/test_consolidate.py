"""Per-rank checkpoints of the real libraries, against those libraries' own consolidation."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, by_key, compare, kinds, placed
from safetensors.torch import load_file, save_file
from torch.distributed.tensor.placement_types import Shard, _StridedShard

import tensordiff
from tensordiff import TensorDiffError

STORED = ROOT / "tests/training"
NAMES = ["zero1_2", "zero2_2", "zero2_3", "zero3_2", "fsdp2_2", "fsdp2_4", "sharded", "hf_shards"]


def copied(name):
    return Path(shutil.copytree(STORED / name, name))


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_the_library_s_own_consolidation(name, cli):
    oracle = STORED / f"{name}.safetensors"
    whole = tensordiff.load(STORED / name, consolidate=True)
    assert compare(oracle, {key: whole[key] for key in load_file(oracle)}, exact=True).ok
    assert compare(STORED / name, STORED / name, consolidate=True, exact=True, strict=True).ok
    joined = cli("compare", oracle, STORED / name, "--consolidate", "--json").json
    assert (
        cli("compare", oracle, STORED / name, "-q", "--json").json["entries"] == joined["entries"]
    )


@pytest.mark.parametrize("name", ["zero2_2", "zero3_2", "fsdp2_2"])
def test_against_an_export_the_training_state_is_left_out_with_a_word(name):
    weights = {k: v for k, v in load_file(STORED / f"{name}.safetensors").items() if "/" not in k}
    report = compare(weights, STORED / name, consolidate=True, exact=True)
    assert report.ok
    assert "training state on one side only" in report.left_out
    weights["fc.weight"][4, 6] += 1
    assert by_key(compare(weights, STORED / name, consolidate=True))["fc.weight"].failed


def test_another_number_of_ranks():
    assert compare(STORED / "fsdp2_2", STORED / "fsdp2_4", consolidate=True).ok
    report = compare(STORED / "zero2_2", STORED / "zero2_3", consolidate=True, structure_only=True)
    assert report.ok
    assert by_key(report)["optimizer/fc.weight/exp_avg"].actual.shape == (5, 7)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("zero2_2", "*/*rank_1*optim*"),
        ("zero3_2", "*/*rank_0*optim*"),
        ("zero3_2", "*/*rank_1*model*"),
        ("fsdp2_2", "model*1.pt"),
        ("fsdp2_4", "optim*3.pt"),
        ("sharded", "rank1.pt"),
        ("hf_shards", "shard-00001*"),
    ],
)
def test_a_missing_rank_is_trouble(name, file):
    next(copied(name).glob(file)).unlink()
    with pytest.raises(TensorDiffError, match=r"rank \d of \d is missing"):
        tensordiff.load(name, consolidate=True)


@pytest.mark.parametrize("file", ["*/*rank_1*optim*", "*/*rank_1*model*"])
def test_ranks_from_different_steps_are_trouble(file):
    shutil.copy(next((STORED / "zero3_2_earlier").glob(file)), next(copied("zero3_2").glob(file)))
    with pytest.raises(TensorDiffError, match="different steps"):
        tensordiff.load("zero3_2", consolidate=True)


def test_replicas_are_checked():
    path = copied("fsdp2_4") / "model_world_size_4_rank_3.pt"
    piece = tensordiff.load(path)["fc.bias/_local_tensor"].numpy()
    path.write_bytes(path.read_bytes().replace(piece.tobytes(), (piece + 1).tobytes()))
    report = compare(STORED / "fsdp2_2", "fsdp2_4", consolidate=True)
    assert [entry.key for entry in report.entries if entry.failed] == ["fc.bias"]
    assert "rank" in kinds(by_key(report)["fc.bias"])
    assert "replicas differ" in " ".join(report.warnings)


def test_masters_beside_a_trainer_s_own_weights_keep_their_folder():
    save_file({"fc.weight": torch.ones(5, 7)}, copied("zero2_2") / "model.safetensors")
    assert {"fc.weight", "global_step2/fc.weight"} <= set(
        tensordiff.load("zero2_2", consolidate=True)
    )


def zero_folder(name, change=lambda model, ranks: None):
    """Stage 1 as DeepSpeedEngine lays it out: a frozen weight is under `module` alone."""
    head = torch.arange(8.0)
    module = {"body": torch.ones(4).bfloat16(), "head": head.bfloat16()}
    model = {"module": module, "buffer_names": [], "param_shapes": [{"head": head.shape}]}
    model |= {"ds_version": "0.18.0", "ds_config": {"gradient_clipping": 1.0}}
    ranks = [
        {
            "zero_stage": 1,
            "partition_count": [2],
            "single_partition_of_fp32_groups": [piece.clone()],
            "loss_scaler": {"cur_scale": 1024.0},
            "base_optimizer_state": {"state": {0: {"step": 5, "exp_avg": piece / 2}}},
            "of_another_optimizer": piece / 4,
        }
        for piece in head.chunk(2)
    ]
    change(model, ranks)
    torch.save(model, placed(f"{name}/mp_rank_00_model_states.pt"))
    for rank, state in enumerate(ranks):
        path = f"{name}/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": state}, path)
    return name


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda model, ranks: None, None),
        (lambda model, ranks: model["module"]["body"].neg_(), "body"),
        (lambda model, ranks: model["module"]["head"].fill_(torch.nan), "working/head"),
        (
            lambda model, ranks: model["ds_config"].update(gradient_clipping=0.0),
            "ds_config/gradient_clipping",
        ),
        (
            lambda model, ranks: ranks[1]["loss_scaler"].update(cur_scale=1.0),
            "optimizer/loss_scaler/cur_scale",
        ),
        (
            lambda model, ranks: ranks[1]["of_another_optimizer"].zero_(),
            "optimizer/of_another_optimizer/rank1",
        ),
    ],
)
def test_nothing_of_a_zero_checkpoint_is_dropped(change, key):
    report = compare(zero_folder("a"), zero_folder("b", change), consolidate=True)
    assert [entry.key for entry in report.entries if entry.failed] == ([key] if key else [])
    assert report.ok == (key is None)


def test_stage_3_has_no_working_copies_and_needs_none():
    assert compare(STORED / "zero2_2", STORED / "zero3_2", consolidate=True, structure_only=True).ok


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_with_no_step_is_trouble(rank):
    zero_folder(
        "a", lambda model, ranks: ranks[rank]["base_optimizer_state"]["state"][0].pop("step")
    )
    with pytest.raises(TensorDiffError, match=f"rank {rank}'s optimizer has no state/0/step"):
        tensordiff.load("a", consolidate=True)


def save_placed(whole, mesh_shape, placements, extra=lambda rank: {}):
    """Each rank's file, with the piece that torch itself gives that rank."""
    import torch.distributed as dist
    from torch.distributed.tensor import distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    world = int(torch.tensor(mesh_shape).prod())
    for rank in range(world):
        dist.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
        try:
            mesh = init_device_mesh("cpu", mesh_shape)
            piece = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            torch.save({"w": piece} | extra(rank), placed(f"ranks/model_rank_{rank}.pt"))
        finally:
            dist.destroy_process_group()
    return "ranks"


@pytest.mark.parametrize(
    ("rows", "mesh", "placements"),
    [
        (16, (2,), [_StridedShard(0, split_factor=2)]),
        (14, (2,), [_StridedShard(0, split_factor=3)]),
        (16, (2,), [_StridedShard(1, split_factor=2)]),
        (16, (2, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
        (16, (2, 2), [Shard(0), _StridedShard(0, split_factor=2)]),
        (16, (2, 2), [_StridedShard(0, split_factor=4), _StridedShard(0, split_factor=2)]),
        (16, (2, 2), [_StridedShard(0, split_factor=2), Shard(1)]),
    ],
)
def test_strided_shards_join_by_their_split_factor(rows, mesh, placements):
    whole = torch.arange(rows * 8.0).reshape(rows, 8)
    assert compare(
        {"w": whole}, save_placed(whole, mesh, placements), consolidate=True, exact=True
    ).ok


def test_a_buffer_that_one_rank_lacks_is_undecided():
    whole, buffer = torch.arange(4.0), {"mean": torch.ones(2)}
    ranks = save_placed(whole, (2,), [Shard(0)], lambda rank: {} if rank else buffer)
    assert compare({"w": whole} | buffer, ranks, consolidate=True).verdict == "undecided"


def test_a_mesh_of_half_the_ranks_has_a_twin():
    whole = torch.arange(8.0)
    save_placed(whole, (2,), [Shard(0)])
    shutil.copy("ranks/model_rank_0.pt", "ranks/model_rank_2.pt")
    with pytest.raises(TensorDiffError, match="is missing"):
        tensordiff.load("ranks", consolidate=True)
    shutil.copy("ranks/model_rank_1.pt", "ranks/model_rank_3.pt")
    assert compare({"w": whole}, "ranks", consolidate=True).ok


def test_each_rank_s_further_state_counts():
    def with_steps(folder, *by_rank):
        for rank, steps in enumerate(by_rank):
            file = placed(f"{folder}/extra_state_world_size_2_rank_{rank}.pt")
            torch.save({"steps": torch.tensor(steps)}, file)
        return shutil.copytree(STORED / "fsdp2_2", folder, dirs_exist_ok=True)

    sound = with_steps("a", [1, 2], [1, 2])
    assert compare(sound, with_steps("b", [1, 2], [1, 2]), consolidate=True).ok
    assert compare(sound, with_steps("c", [1, 2], [9, 9]), consolidate=True).verdict == "fail"
    with pytest.raises(TensorDiffError, match="rank 1 of 2 is missing"):
        compare(sound, with_steps("d", [1, 2]), consolidate=True)
