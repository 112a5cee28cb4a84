"""Graphs from both of torch's exporters, against the weights of the model."""

import copy
import warnings

import onnx
import pytest
import torch
from helpers import compare
from layouts.both_ways import assert_passes, both_ways, failures, swapped
from onnxruntime.quantization import quantize_dynamic
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)
        self.mlp = nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Sequential(nn.Linear(48, 32)))
        self.mixer = nn.Parameter(torch.randn(32, 32) / 6)
        self.norm = nn.LayerNorm(32)  # equal in all blocks, so the exporters store it once

    def forward(self, x):
        return self.norm(self.mlp(self.query(x) * self.key(x)) @ self.mixer)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(40, 32), nn.ModuleList([Block(), Block()])
        self.named = nn.ModuleDict({"inner": nn.Linear(32, 32, bias=False)})
        self.conv, self.pool = nn.Conv1d(4, 4, 3, padding=1), nn.Linear(32, 32)
        self.lm_head = nn.Linear(32, 40, bias=False)
        self.lm_head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids).tanh() + torch.ones(4, 32).triu()  # the graph holds this mask
        for block in self.blocks:
            x = block(x)
        x = self.conv(self.named.inner(x))
        return self.lm_head(x), self.pool(x[:, 0])


def exported(model, path, dynamo, given=None):
    given = torch.zeros(1, 4, dtype=torch.long) if given is None else given
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(), (given,), path, dynamo=dynamo, external_data=False, verbose=False
        )
    return path


@pytest.fixture(scope="module", params=[False, True], ids=["torchscript", "dynamo"])
def export(request, tmp_path_factory):
    torch.manual_seed(0)
    model = Model()
    path = exported(model, tmp_path_factory.mktemp("onnx") / "model.onnx", request.param)
    return copy.deepcopy(model.state_dict()), path


@pytest.fixture(params=["as exported", "quantized"])
def graph(request, export):
    """The source, the graph, and the options that accept its quantization."""
    source, path = export
    if request.param == "as exported":
        return source, path, {}
    quantize_dynamic(path, "int8.onnx")
    return source, "int8.onnx", {"dequantize": True}


def test_a_sound_export_passes_without_inference(graph):
    source, path, options = graph
    assert_passes(source, path, **options)
    assert compare(source, path, known_layouts=True, **options).verdict == "pass"


def test_a_wrapper_and_a_checkpoint_without_its_tied_head(export):
    source = {f"module.{k}": v for k, v in export[0].items() if k != "lm_head.weight"}
    assert compare(source, export[1], known_layouts=True).verdict == "pass"


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_head_of_its_own_that_was_saved_under_another_name(is_sound):
    model = Model()
    model.lm_head.weight = nn.Parameter(torch.randn(40, 32))
    source = copy.deepcopy(model.state_dict())
    source["embed_out.weight"] = source.pop("lm_head.weight")
    if not is_sound:
        model.lm_head.weight = model.tokens.weight
    assert compare(source, exported(model, "a.onnx", False), auto_pair=True).ok is is_sound


def test_the_graphs_copy_of_a_tied_head_is_judged(export):
    source, model = dict(export[0]), onnx.load(export[1])
    del source["lm_head.weight"]
    (head,) = (each for each in model.graph.initializer if each.dims == [32, 40])
    head.raw_data = bytes(4) + head.raw_data[4:]
    onnx.save(model, "broken.onnx")
    assert failures(both_ways(source, "broken.onnx")).keys() == {"tokens.weight"}


@pytest.mark.parametrize(("first", "second"), [(".query.", ".key."), ("s.0.key", "s.1.key")])
def test_weights_in_each_others_modules_are_named_as_swapped(graph, first, second):
    source, path, options = graph
    found = failures(both_ways(swapped(source, first, second), path, **options))
    assert found.keys() == {key for key in source if first in key or second in key}
    assert all("swapped" in its_kinds for its_kinds in found.values())


@pytest.mark.parametrize("key", ["blocks.1.key.weight", "pool.weight", "blocks.0.mixer"])
def test_a_square_weight_that_is_transposed_fails(export, key):
    source = {f"module.{k}": v.T.contiguous() if k == key else v for k, v in export[0].items()}
    assert failures(both_ways(source, export[1])) == {f"module.{key}": ["transposed"]}


@pytest.mark.parametrize("key", ["pool.bias", "blocks.1.key.weight", "blocks.0.mixer"])
def test_a_weight_that_only_the_graph_has_is_no_constant_of_its_code(export, key):
    source = {name: value for name, value in export[0].items() if name != key}
    assert [entry.status for entry in both_ways(source, export[1]).entries if entry.failed] == [
        "unexpected"
    ]


def test_a_norm_that_the_graph_stores_once_is_judged_for_each_module(export):
    source = export[0] | {"blocks.1.norm.weight": torch.full([32], 2.0)}
    assert failures(both_ways(source, export[1])).keys() == {"blocks.1.norm.weight"}


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_module_that_is_called_twice(dynamo):
    layer = nn.Linear(8, 8)
    model = nn.Sequential(layer, nn.ReLU(), layer)
    path = exported(model, "twice.onnx", dynamo, torch.zeros(1, 4, 8))
    assert_passes({f"0.{key}": value for key, value in layer.state_dict().items()}, path)


def test_folded_batch_norms_fail_and_are_named():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4))
    model(torch.randn(2, 4, 5))
    path = exported(model, "folded.onnx", False, torch.zeros(1, 4, 5))
    report = both_ways(model.state_dict(), path)
    assert report.verdict == "fail"
    assert any("folded the batch norms" in warning for warning in report.warnings)


def test_two_graphs_pair_by_their_own_names(export):
    report = compare(export[1], export[1], auto_pair=True)
    assert not any(entry.actual.transforms for entry in report.entries)
