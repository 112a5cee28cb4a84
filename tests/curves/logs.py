"""Training logs in each format, from curves that the tests choose."""

import csv
import json
from pathlib import Path

import numpy as np

REAL = Path(__file__).parent
STEPS = np.arange(10, 401, 10)


def loss(seed=0):
    return 5 * 0.995**STEPS + 0.05 * np.random.default_rng(seed).standard_normal(len(STEPS))


def rows(steps=STEPS, **columns):
    lists = {name: np.asarray(values).tolist() for name, values in columns.items()}
    return [
        {"step": int(step)} | {name: values[at] for name, values in lists.items()}
        for at, step in enumerate(steps)
    ]


def as_lines(name, lines):
    Path(f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return f"{name}.jsonl"


def as_state(name, lines):
    Path(f"{name}.json").write_text(json.dumps({"max_steps": 400, "log_history": lines}))
    return f"{name}.json"


def as_table(name, lines):
    with open(f"{name}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for line in lines for key in line)))
        writer.writeheader()
        writer.writerows(lines)
    return f"{name}.csv"


def as_events(name, lines):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(name) as writer:
        for line in lines:
            for tag in (tag for tag in line if tag != "step"):
                writer.add_scalar(tag, line[tag], line["step"])
    return name


WRITERS = [as_lines, as_state, as_table, as_events]
