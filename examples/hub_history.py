"""Two Trainer runs of MiniLM in bfloat16: a healthy one, and one that blows up at step 17."""

import torch
import transformers
from common import run, scratch_folder

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class BlowUp(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups if state.global_step == 16 else ():
            group["lr"] *= 500


def train(folder, callbacks):
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(NAME, dtype=torch.bfloat16, num_hidden_layers=2)
    data = [{"input_ids": torch.randint(1000, 9000, (12,)), "labels": n % 2} for n in range(64)]
    settings = {"max_steps": 28, "save_steps": 4, "warmup_steps": 8, "learning_rate": 2e-4}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    args = transformers.TrainingArguments(folder, **settings, **quiet)
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=callbacks)
    trainer.train()
    trainer.save_model()


transformers.logging.set_verbosity_error()
with scratch_folder():
    train("healthy", [])
    train("blown", [BlowUp()])
    run("tensordiff history healthy", expect=0)
    run("tensordiff history blown", expect=1)
