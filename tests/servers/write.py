"""Writes what llama.cpp's programs print, save and serve for the tiny Llama of tests/engines.

    python write.py PATH_TO_LLAMA_CPP FOLDER_OF_ITS_PROGRAMS

Made with transformers 5.27, and llama.cpp 3c585b3 from conda-forge. The server listens on
127.0.0.1 only.
"""

import contextlib
import gzip
import json
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
from llama_server import serving

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "engines"))
from write import IDS, tiny_llama  # noqa: E402

# One character for each token, so that a prompt can spell any ids. Ġ is a space, and Ċ a newline.
VOCABULARY = ["</s>", "<s>", "Q", *string.ascii_lowercase, *"ABCDEFGHIJKLMNOP", "Ġ", "Ċ", "Ġa"]
PROMPT = "".join(VOCABULARY[at] for at in IDS[0][1:])
GREEDY = {"temperature": 0, "max_tokens": 12, "cache_prompt": False}
COMPLETION = "/v1/completions", GREEDY | {"prompt": PROMPT, "logprobs": 5}
MESSAGES = [{"role": "user", "content": PROMPT}]
CHAT = "/v1/chat/completions", GREEDY | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 5}
WRONG_ROPE = ["--rope-freq-base", "100"]


def convert(model, scratch, name, kind):
    import conversion
    import gguf

    model.save_pretrained(scratch / name)
    out = scratch / f"{name}.gguf"
    converter = conversion.get_model_class("LlamaForCausalLM")(
        scratch / name, gguf.LlamaFileType[f"MOSTLY_{kind}"], out
    )

    def set_vocab():
        writer = converter.gguf_writer
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(VOCABULARY)
        writer.add_token_types([3 if token.startswith("<") else 1 for token in VOCABULARY])
        writer.add_token_merges(["Ġ a"])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(0)
        writer.add_add_bos_token(True)
        writer.add_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}")

    converter.set_vocab = set_vocab
    converter.write()
    return out


def write_log(programs, name, model, *flags):
    command = [programs / "llama-eval-callback", "-m", model, "-p", PROMPT, "-t", "1", *flags]
    for _ in range(200):  # it often exits before all of a small model's log is written
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
        if b"sum = " in done.stdout.partition(b"result_output")[2]:
            return (HERE / f"{name}.log.gz").write_bytes(gzip.compress(done.stdout, mtime=0))
    raise SystemExit(f"the log of {name} is always cut short")


@contextlib.contextmanager
def server(programs, model, *flags):
    """Gives a function that saves the answer to one request."""
    with serving(programs, model, "-t", "1", *flags) as post:
        yield lambda name, path, body, **more: (HERE / name).write_bytes(post(path, body | more))


def write_completions(programs, model):
    with server(programs, model) as save:
        save("completion.json", *COMPLETION)
        save("chat.json", *CHAT)
        save("chat_stream.txt", *CHAT, stream=True)
        save("native.json", "/completion", GREEDY, prompt=PROMPT, n_probs=5)
        save("completion_penalized.json", *COMPLETION, repeat_penalty=3.0)
        # The probabilities after the temperature, of a sampler that cuts nothing off.
        uncut = {"post_sampling_probs": True, "samplers": ["temperature"], "seed": 1}
        save("completion_tempered.json", *COMPLETION, temperature=0.7, **uncut)
    with server(programs, model, "--flash-attn", "off", "--ubatch-size", "2") as save:
        save("completion_other_kernels.json", *COMPLETION)
    with server(programs, model, *WRONG_ROPE) as save:
        save("completion_wrong_rope_base.json", *COMPLETION)


def write_reference(model):
    """The logits of torch for the prompt and for what the server made of it."""
    content = json.loads((HERE / "completion.json").read_text())["choices"][0]["logprobs"][
        "content"
    ]
    ids = torch.tensor([IDS[0] + [each["id"] for each in content]])
    with torch.no_grad():
        np.savez(HERE / "logits.npz", input_ids=ids, logits=model(ids).logits)
    numbers = {token: at for at, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [("Ġ", "a")]))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(HERE / "tokenizer.json"), pretty=False)


def main(programs, scratch):
    sound, broken = convert(tiny_llama(), scratch, "tiny", "F16"), tiny_llama()
    weight = broken.model.layers[1].self_attn.o_proj.weight
    weight.data = weight.data.T.contiguous()
    write_log(programs, "f16", sound)
    write_log(programs, "f16_no_flash", sound, "--flash-attn", "off")
    write_log(programs, "f16_wrong_rope_base", sound, *WRONG_ROPE)
    write_log(programs, "f16_transposed", convert(broken, scratch, "transposed", "F16"))
    write_log(programs, "q8_0", convert(tiny_llama(), scratch, "q8_0", "Q8_0"))
    for name, flags in (("debug", []), ("debug_wrong_rope_base", WRONG_ROPE)):
        saving = ["--save-logits", "--logits-output-dir", HERE / name]
        command = [programs / "llama-debug", "-m", sound, "-p", PROMPT, *saving, *flags]
        subprocess.run(command, capture_output=True, check=True)
    write_completions(programs, sound)
    write_reference(tiny_llama())


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[2]), Path(folder))
