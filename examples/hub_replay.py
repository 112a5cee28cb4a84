"""Two faults in a bfloat16 distilgpt2, one far below its rounding noise."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensordiff

NAME = "distilbert/distilgpt2"
reference = AutoModelForCausalLM.from_pretrained(NAME).eval()
port = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).eval()
port.transformer.h[0].ln_1.eps = 1e-6
weight = port.transformer.h[3].attn.c_proj.weight
weight.data = weight.data.T.contiguous()

inputs = AutoTokenizer.from_pretrained(NAME)("The keeper climbed the stairs.", return_tensors="pt")
report = tensordiff.compare_models(expected=reference, actual=port, kwargs=dict(inputs))
print(report)
blamed = [found.module for found in report.divergences]
assert blamed == ["transformer.h.0.ln_1", "transformer.h.3.attn.c_proj"]
