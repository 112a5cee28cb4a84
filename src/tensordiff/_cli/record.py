"""`tensordiff record`."""

from __future__ import annotations

import click

from tensordiff._base.phrases import counted
from tensordiff._reports.text import Line

from . import console
from .parsing import LOCATION, Command, one, section

_EXAMPLES = """\
tensordiff record model.onnx --inputs inputs.npz --out fp32/
tensordiff record model_fp16.onnx --inputs inputs.npz --out fp16/
tensordiff compare fp32/ fp16/ --trace"""


@click.command("record", cls=Command, epilog=_EXAMPLES)
@click.argument("model", type=LOCATION, metavar="MODEL.onnx")
@section(
    "Options",
    (
        "--inputs",
        "The model's inputs by name, in any format.",
        one("FILE", LOCATION) | {"required": True},
    ),
    ("--out", "A new or empty folder.", one("DIR", LOCATION) | {"required": True}),
)
def command(model: str, inputs: str, out: str) -> int:
    """Run an ONNX model and save every node's output.

    They keep the order of the graph."""
    from tensordiff._capture.record.onnx_runtime import record_onnx

    console.show([Line(f"Recorded {counted(record_onnx(model, inputs, out), 'value')} to {out}")])
    return 0
