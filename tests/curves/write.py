"""Writes the logs of a real transformers Trainer on a tiny random Llama.

    python write.py

Made with transformers 5.27 and tensorboard 2.22.
"""

import os
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).resolve().parent
BATCH = 8
CONFIG = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


class Undivided(transformers.Trainer):
    """Adds up the losses of its micro-batches, and does not divide by their number."""

    def compute_loss(self, *args, **keywords):
        loss = super().compute_loss(*args, **keywords)
        return loss * self.args.gradient_accumulation_steps if self.model.training else loss


class LosesItsMoments(transformers.TrainerCallback):
    """As a run does that resumes without its optimizer's state."""

    def on_step_end(self, args, state, control, optimizer, **_):
        if state.global_step == 20:
            optimizer.state.clear()


def counting(count):
    """Sequences that count upward in strides, which a model can learn."""
    starts, strides = torch.randint(32, (count, 1)), torch.randint(1, 3, (count, 1))
    return [{"input_ids": ids, "labels": ids} for ids in (starts + strides * torch.arange(12)) % 32]


def train(out, steps=40, micro_batches=1, kind=transformers.Trainer, callbacks=None):
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
    os.environ["TENSORBOARD_LOGGING_DIR"] = f"{out}/runs"
    arguments = transformers.TrainingArguments(
        out,
        max_steps=steps,
        per_device_train_batch_size=BATCH // micro_batches,
        gradient_accumulation_steps=micro_batches,
        learning_rate=3e-2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=steps // 4,
        save_steps=steps // 4,
        report_to="tensorboard",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = {"train_dataset": counting(steps * BATCH), "eval_dataset": counting(8)}
    trainer = kind(model, arguments, callbacks=callbacks, **data)
    trainer.train()
    trainer.save_state()


RUNS = {
    "whole": {},
    "accumulated": {"micro_batches": 2},
    "undivided": {"micro_batches": 2, "kind": Undivided},
    "restarted": {"callbacks": [LosesItsMoments()]},
}

if __name__ == "__main__":
    for name, how in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            train(folder, **how)
            shutil.copy(f"{folder}/trainer_state.json", HERE / f"{name}.json")
            if name != "undivided":
                (events,) = Path(folder).rglob("events.out.tfevents.*")
                shutil.copy(events, HERE / f"{name}.tfevents")
