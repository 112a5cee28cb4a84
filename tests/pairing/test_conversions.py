"""Stacked, fused and flipped tensors, and the constants of a graph."""

import numpy as np
import pytest
from helpers import compare, config, kinds, random, statuses

import tensordiff


def failures(report):
    return {entry.key: kinds(entry) for entry in report.entries if entry.failed}


def experts(count=12):
    return {f"mlp.experts.{n}.down_proj.weight": random(8, 16, seed=n) for n in range(count)}


def test_the_stack_rule_goes_by_number():
    parts = experts()
    rules = config(
        '[[rule]]\nmatch = "mlp.down"\nstack = "mlp.experts.{n}.down_proj.weight"\n'
        'side = "expected"'
    )
    stacked = np.stack(list(parts.values()))
    assert compare(dict(sorted(parts.items())), {"mlp.down": stacked}, config=rules).ok
    by_text = np.stack([parts[key] for key in sorted(parts)])
    assert not compare(parts, {"mlp.down": by_text}, config=rules).ok
    del parts["mlp.experts.3.down_proj.weight"]
    with pytest.raises(tensordiff.TensorDiffError, match="number 3 is missing"):
        compare(parts, {"mlp.down": np.delete(stacked, 3, 0)}, config=rules)


def test_auto_pair_cuts_a_stacked_tensor_and_names_misordered_experts():
    parts = experts()
    stacked = np.stack(list(parts.values()))
    assert compare(parts, {"mlp.experts.down_proj": stacked}, auto_pair=True).ok
    stacked[[2, 10]] = stacked[[10, 2]]
    assert failures(compare(parts, {"mlp.experts.down_proj": stacked}, auto_pair=True)) == {
        f"mlp.experts.{n}.down_proj.weight": ["swapped"] for n in (2, 10)
    }


def test_auto_pair_cuts_a_fused_tensor_by_names_and_not_by_content():
    q, k, v = random(32, 16), random(8, 16), random(8, 16, seed=1)
    parts = {f"attn.{name}_proj.weight": part for name, part in zip("qkv", (q, k, v), strict=True)}
    report = compare(parts, {"attn.qkv_proj.weight": np.concatenate([q, k, v])}, auto_pair=True)
    assert set(statuses(report).values()) == {"equal"}
    assert any("q_proj then k_proj then v_proj" in text for text in report.warnings)
    report = compare(parts, {"attn.qkv_proj.weight": np.concatenate([q, v, k])}, auto_pair=True)
    assert failures(report) == {f"attn.{name}_proj.weight": ["swapped"] for name in "kv"}


def test_the_flip_rule():
    kernel = random(4, 3, 5, 5)
    rules = config('[[rule]]\nmatch = "w"\nflip = [2, 3]')
    assert compare({"w": kernel}, {"w": kernel[:, :, ::-1, ::-1]}, config=rules).ok
    assert not compare({"w": kernel}, {"w": kernel}, config=rules).ok


def test_the_constants_of_a_graph_are_left_out_only_against_another_format():
    import onnx
    from onnx import helper, numpy_helper

    def save(shape, path):
        constant = numpy_helper.from_array(np.array(shape))
        nodes = [
            helper.make_node("Constant", [], ["shape"], value=constant),
            helper.make_node("Reshape", ["w", "shape"], ["y"]),
        ]
        weights = [numpy_helper.from_array(random(4, 4), "w")]
        onnx.save(helper.make_model(helper.make_graph(nodes, "g", [], [], weights)), path)
        return path

    assert compare({"w": random(4, 4)}, save([2, 8], "a.onnx"), auto_pair=True).ok
    assert not compare("a.onnx", save([8, 2], "b.onnx"), auto_pair=True).ok
    assert len(tensordiff.load("a.onnx")) == 2
