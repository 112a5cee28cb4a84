"""A bfloat16 distilgpt2 whose attention is written anew, with a mistake on one line."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensordiff


class Attention(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.c_attn, self.c_proj = original.c_attn, original.c_proj

    def forward(self, hidden_states, **_):
        batch, tokens, width = hidden_states.shape
        packed = self.c_attn(hidden_states).view(batch, tokens, 3, 12, 64)
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        heads = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        joined = heads.transpose(2, 3).reshape(batch, tokens, width)
        return self.c_proj(joined), None


NAME = "distilbert/distilgpt2"
reference = AutoModelForCausalLM.from_pretrained(NAME).eval()
port = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
port.transformer.h[2].attn = Attention(port.transformer.h[2].attn)

inputs = AutoTokenizer.from_pretrained(NAME)("The keeper climbed the stairs.", return_tensors="pt")
report = tensordiff.compare_models(
    expected=reference, actual=port.eval(), kwargs={**inputs, "use_cache": False}
)
print(report)
assert report.divergences[0].source.code.startswith("joined =")
