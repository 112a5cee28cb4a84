"""history: real runs of the Trainer pass, and the faults planted in them do not."""

import shutil

import peft
import pytest
import torch
import transformers
from history.runs import answer
from safetensors.torch import load_file, save_file


def train(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Qwen2Config(
        vocab_size=64, num_hidden_layers=1, num_key_value_heads=2, **sizes
    )
    model = transformers.Qwen2ForCausalLM(config)
    if kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
    elif kind == "bfloat16":
        model = model.bfloat16()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (16, 8))]
    settings = {"max_steps": 7, "save_steps": 2, "warmup_steps": 4, "logging_steps": 1}
    settings |= {"learning_rate": 1e-3, "weight_decay": 0.1}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("run", **settings, **quiet)
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    trainer.save_model()


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "lora"])
def test_a_run_and_its_faults(kind, cli):
    train(kind)
    assert answer(cli) == "pass"
    name = "adapter_model.safetensors" if kind == "lora" else "model.safetensors"
    weights = load_file(f"run/{name}")
    key = next(key for key in weights if "v_proj" in key and key.endswith("weight"))
    save_file(weights | {key: torch.randn_like(weights[key]) * weights[key].std()}, f"run/{name}")
    assert answer(cli)[::2] == ("run", "remade")
    shutil.copy(f"run/checkpoint-2/{name}", "run")
    assert answer(cli)[::2] == ("run", "fell_back")
