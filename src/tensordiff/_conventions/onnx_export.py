"""How torch's two ONNX exporters tell which module a node and its weights came from."""

from __future__ import annotations

import re

# The TorchScript exporter names a node `/layers.0/mlp/fc/MatMul`. The newer one adds metadata.
SCOPES_OF_A_NODE = "pkg.torch.onnx.name_scopes"
SOURCES_OF_A_CONSTANT = "pkg.onnxscript.optimizer.folded_from"
LATER_CALL = re.compile(r"_\d+$")  # a module's second call has the scope `fc_1`
# What they call a tensor that they have computed from a parameter, mostly by transposing it.
COMPUTED = re.compile(r"onnx::\w+|val_\d+|\d+")

# Operators whose output stands for their first input.
PASS_THROUGH = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")
# What ONNX Runtime's quantizer appends to a weight's name.
QUANTIZED_ENDING = re.compile(r"(_Transposed)?_(quantized|Q\d|DQ_Q\d|Bnb4)$")

_WEIGHT_AND_BIAS = {1: "weight", 2: "bias"}
# These take a Linear's weight as [in, out], unless they have `transB`.
PRODUCTS = {
    **{
        operator: {1: "weight"}
        for operator in (
            *("MatMul", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"),
            *("MatMulNBits", "MatMulBnb4"),
        )
    },
    "Gemm": _WEIGHT_AND_BIAS,
    "QLinearMatMul": {3: "weight"},
    "QGemm": {3: "weight", 6: "bias"},
}
LOOKUPS = {"Gather": {0: "weight"}, "GatherBlockQuantized": {0: "weight"}}
CONVOLUTIONS = {
    "Conv": _WEIGHT_AND_BIAS,
    "ConvTranspose": _WEIGHT_AND_BIAS,
    "ConvInteger": {1: "weight"},
    "QLinearConv": {3: "weight", 8: "bias"},
}
WITH_A_KERNEL = (*PRODUCTS, *CONVOLUTIONS)
# For each operator, torch's name for the parameter at each place among its inputs.
PARAMETERS: dict[str, dict[int, str]] = {
    **PRODUCTS,
    **LOOKUPS,
    **CONVOLUTIONS,
    "LayerNormalization": _WEIGHT_AND_BIAS,
    "InstanceNormalization": _WEIGHT_AND_BIAS,
    "RMSNormalization": {1: "weight"},
    "BatchNormalization": {**_WEIGHT_AND_BIAS, 3: "running_mean", 4: "running_var"},
    "Add": {0: "bias", 1: "bias"},
    "Mul": {0: "weight", 1: "weight"},
}
# Where a module has no `weight`: MultiheadAttention's own product.
OTHER_NAMES = {"weight": "in_proj_weight", "bias": "in_proj_bias"}
