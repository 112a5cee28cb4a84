"""llama-eval-callback and llama-server against torch, sound and with one planted bug at a time.

    python benchmarks/servers.py PROGRAMS MODEL F16.gguf [QUANTIZED.gguf=int4 ...]

PROGRAMS is the folder of llama.cpp's programs, and MODEL the folder that was converted. A bug in a
weight is planted on the torch side, which saves a conversion for each. The server listens on
127.0.0.1 only.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers

import tensordiff

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "servers"))
from llama_server import serving

PROMPTS = ["The capital of France is Paris, and", "def main():\n    print(", "Once upon a time, a"]
TOKENS = 16
QUICK = ["--threads", "1", "--ctx-size", "512", "--fit", "off"]


@contextlib.contextmanager
def planted(weight, bug):
    sound = weight.data
    weight.data = sound * 1.1 if bug == "scale of 1.1" else sound.flip(0).contiguous()
    yield
    weight.data = sound


def bugs_in(model, layers):
    for name, module in model.named_modules():
        if re.search(rf"\.({layers})\.", name) and getattr(module, "weight", None) is not None:
            yield from ((name, module.weight, bug) for bug in ("scale of 1.1", "reversed rows"))


def logs(programs, model, tokenizer, files, scratch):
    def recorded(prompt):
        folder = tempfile.mkdtemp(dir=scratch)
        with tensordiff.record(model, folder):
            model(tokenizer(prompt, return_tensors="pt").input_ids, use_cache=False)
        return folder

    def logged(file, prompt, *flags):
        command = [programs / "llama-eval-callback", "-m", file, "-p", prompt, *QUICK, *flags]
        path = Path(tempfile.mkdtemp(dir=scratch), "eval.log")
        for _ in range(10):  # it can exit before all of its log is written
            path.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
            if "sum = " in path.read_text().partition("result_output")[2]:
                break
        return path

    def compared(reference, log):
        return tensordiff.compare(expected=reference, actual=log, align=True)

    first_logs = {}
    for prompt in PROMPTS:
        reference = recorded(prompt)
        for file in files:
            for flash in ("on", "off"):
                log = logged(file, prompt, "--flash-attn", flash)
                first_logs.setdefault(file, log)
                report = compared(reference, log)
                where = report.first_divergence and report.first_divergence.key
                print("log, sound:", file.name, report.verdict, report.trace.precision, where or "")
    counts = Counter()
    for name, weight, bug in bugs_in(model, f"0|{max(model.config.num_hidden_layers - 2, 1)}"):
        with planted(weight, bug):
            reference = recorded(PROMPTS[0])
        for file, log in first_logs.items():
            found = compared(reference, log).first_divergence
            result = "missed" if not found else "named" if found.module == name else "elsewhere"
            counts[file.name, bug, result] += 1
            if result != "named":
                print("  ", file.name, name, bug, found and found.module)
    for key, count in sorted(counts.items()):
        print("log, bug:", *key, count)
    if hasattr(model.config, "rope_parameters"):
        for file in files:
            log = logged(file, PROMPTS[0], "--rope-freq-base", "1000")
            found = compared(recorded(PROMPTS[0]), log).first_divergence
            print("log, wrong rope base:", file.name, found and found.module)


def completions(programs, file, scratch, *flags):
    paths = []
    with serving(programs, file, *QUICK, *flags) as post:
        for prompt in PROMPTS:
            body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "logprobs": 10}
            paths.append(Path(tempfile.mkdtemp(dir=scratch), "response.json"))
            paths[-1].write_bytes(post("/v1/completions", body))
    return paths


def servers(programs, model, tokenizer, files, scratch):
    def teacher_forced(prompt, response):
        content = json.loads(response.read_text())["choices"][0]["logprobs"]["content"]
        ids = torch.tensor([tokenizer(prompt).input_ids + [each["id"] for each in content]])
        np.savez(path := scratch / "logits.npz", ids=ids, logits=model(ids).logits.float())
        return path

    def show(what, pairs, **options):
        reports = [tensordiff.compare(expected=e, actual=a, **options) for e, a in pairs]
        found = [entry.candidates for each in reports for entry in each.entries if entry.candidates]
        median, worst = (max(getattr(f, name) for f in found) for name in ("median", "worst"))
        verdicts = dict(Counter(report.verdict for report in reports))
        print(f"server, {what}: {verdicts}; median {median:.2g}, worst {worst:.2g}")

    def against_torch(responses):
        return ((teacher_forced(*each), each[1]) for each in zip(PROMPTS, responses, strict=True))

    (plain, _), *quantized = files.items()
    sound = completions(programs, plain, scratch)
    show("F16 against torch", against_torch(sound))
    other = completions(programs, plain, scratch, "--flash-attn", "off", "--ubatch-size", "2")
    show("F16 against other kernels", zip(sound, other, strict=True))
    for file, precision in quantized:
        responses = completions(programs, file, scratch)
        show(f"{file.name} against torch", against_torch(responses))
        show(f"the same, --precision {precision}", against_torch(responses), precision=precision)
    if hasattr(model.config, "rope_parameters"):
        wrong = completions(programs, plain, scratch, "--rope-freq-base", "1000")
        show("wrong rope base", zip(sound, wrong, strict=True))
    counts = Counter()
    for _, weight, bug in bugs_in(model, "1"):
        with planted(weight, bug):
            reference = teacher_forced(PROMPTS[0], sound[0])
        counts[bug, tensordiff.compare(expected=reference, actual=sound[0]).verdict] += 1
    print("server, bugs:", dict(counts))
    model.bfloat16()
    show("F16 against torch in bfloat16", against_torch(sound))


def main(programs, folder, *named):
    files = {Path(path): precision for path, _, precision in (n.partition("=") for n in named)}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        logs(Path(programs), model, tokenizer, files, Path(scratch))
        servers(Path(programs), model, tokenizer, files, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
