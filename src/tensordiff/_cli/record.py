"""`tensordiff record`."""

from __future__ import annotations

import click

from tensordiff._base.phrases import counted
from tensordiff._reports.text import Line

from . import console
from .parsing import LOCATION, SWITCH, Command, one, section

_EXAMPLES = """\
tensordiff record model.onnx --inputs inputs.npz --out fp32/
tensordiff record model_fp16.onnx --inputs inputs.npz --out fp16/
tensordiff compare fp32/ fp16/ --trace
tensordiff record model.onnx --optimize --inputs inputs.npz --out port/
tensordiff record model.gguf --inputs inputs.npz --out port/"""


@click.command("record", cls=Command, epilog=_EXAMPLES)
@click.argument("model", type=LOCATION, metavar="MODEL")
@section(
    "Options",
    (
        "--inputs",
        "The model's inputs by name, in any format.",
        one("FILE", LOCATION) | {"required": True},
    ),
    ("--out", "A new or empty folder.", one("DIR", LOCATION) | {"required": True}),
    ("--optimize", "For ONNX: the graph that runs with ONNX Runtime's optimizations on.", SWITCH),
)
def command(model: str, inputs: str, out: str, optimize: bool) -> int:
    """Run an ONNX or GGUF model and save every node's output.

    It runs in ONNX Runtime or llama.cpp. The outputs keep the order of the graph."""
    from tensordiff._capture.record.llama_cpp import is_gguf, record_gguf
    from tensordiff._capture.record.onnx_runtime import record_onnx

    if not is_gguf(model):
        count, notes = record_onnx(model, inputs, out, optimize)
    elif optimize:
        raise click.UsageError("--optimize is for ONNX; llama.cpp runs with its default settings")
    else:
        count, notes = record_gguf(model, inputs, out)
    console.show([Line(f"Recorded {counted(count, 'value')} to {out}"), *map(Line, notes)])
    return 0
