"""distilgpt2 in float32 against bfloat16: first healthy, then with one weight transposed.

python examples/hub_trace.py [REPORT.html]
"""

import shlex
import sys
from pathlib import Path

import torch
from common import run, scratch_folder
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensordiff

NAME = "distilbert/distilgpt2"
page = f" --report html={shlex.quote(str(Path(sys.argv[1]).resolve()))}" if sys.argv[1:] else ""
text = "The lighthouse keeper climbed the stairs every evening, and lit the"
inputs = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt")


def record(model, folder):
    with torch.no_grad(), tensordiff.record(model, folder):
        model(**inputs, use_cache=False)


with scratch_folder():
    record(AutoModelForCausalLM.from_pretrained(NAME), "reference")
    port = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    record(port, "healthy")
    run("tensordiff compare reference healthy --trace", expect=0)

    weight = port.transformer.h[3].attn.c_proj.weight
    weight.data = weight.data.T.contiguous()
    record(port, "port")
    run(f"tensordiff compare reference port --trace{page}", expect=1)
