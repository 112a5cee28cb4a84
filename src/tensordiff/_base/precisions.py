"""The kinds of arithmetic in which a model may run, and the rounding of one operation in each."""

from __future__ import annotations

from tensordiff._base.records import NamedTuple


class Precision(NamedTuple):
    name: str
    eps: float
    is_quantized: bool = False


# The figures of the quantized kinds were set on the sound runs of benchmarks/engines.py. They hold
# the rounding of the activations too, which most integer kernels also quantize.
PRECISIONS = {
    each.name: each
    for each in (
        Precision("float32", 2.0**-23),
        Precision("float16", 2.0**-10),
        Precision("tf32", 2.0**-10),
        Precision("bfloat16", 2.0**-7),
        Precision("float8", 0.04, is_quantized=True),
        Precision("int8", 0.02, is_quantized=True),
        Precision("int6", 0.025, is_quantized=True),
        Precision("int5", 0.04, is_quantized=True),
        Precision("int4", 0.06, is_quantized=True),
        Precision("int3", 0.1, is_quantized=True),
        Precision("int2", 0.2, is_quantized=True),
    )
}
FLOAT32 = PRECISIONS["float32"]


def coarsest(*precisions: Precision) -> Precision:
    return max(precisions, key=lambda each: each.eps)
