"""Numbers in tables, printouts and JSON, with one change made. `KINDS` is as in `inputs`."""

import json
from pathlib import Path

import numpy as np
import torch

from .changes import pick
from .inputs import both_ways


def _table(generator, values, name):
    delimiter = pick(generator, [",", ";", "\t", " "])
    form = pick(generator, ["%.18e", "%.9g", "%g", "%.3e"] + ["%.5f"] * bool(values.std() > 1e-3))
    rows = [delimiter.join(form % value for value in row) for row in values]
    if delimiter == ";":
        rows = [row.replace(".", ",") for row in rows]
    header = [delimiter.join(f"c{at}" for at in range(values.shape[1]))] * pick(generator, [0, 1])
    Path(f"{name}.csv").write_text(pick(generator, ["\n", "\r\n"]).join(header + rows))
    return f"{name}.csv"


def _printout(generator, values, name):
    text = pick(generator, [repr(torch.tensor(values.copy())), repr(values), str(values)])
    Path(f"{name}.log").write_text(pick(generator, ["", "x: ", "INFO x =\n"]) + text)
    return f"{name}.log"


def _json(generator, values, name):
    rows = values.tolist()
    suffix, text = pick(
        generator,
        [
            ("json", json.dumps(rows)),
            ("json", json.dumps({"x": rows})),
            ("jsonl", "\n".join(map(json.dumps, rows))),
        ],
    )
    Path(f"{name}.{suffix}").write_text(text)
    return f"{name}.{suffix}"


def _kind(write, shape):
    def written(generator, change):
        size = pick(generator, [1, 0.1, 1e-7, 300])
        values = (size * generator.standard_normal(shape)).astype(np.float32)
        np.save("expected.npy", values)
        actual = write(generator, change(generator, values.copy()), "actual")
        as_text = pick(generator, [write, _table, _json])(generator, values, "expected")
        return [*both_ways("expected.npy", actual), *both_ways(as_text, actual)]

    return written


def _log_beside_a_table(generator, change):
    values = generator.standard_normal((12, 12)).astype(np.float32)
    name = pick(generator, ["run.log", "run.log.1", "nohup.out"])
    for folder, logged in ("e", values), ("a", change(generator, values.copy())):
        Path(folder).mkdir()
        Path(folder, "out.csv").write_text("1.5,2.5\n3.5,4.5\n")
        Path(folder, name).write_text(f"hidden: {logged!r}\n")
    return both_ways("e", "a")


def _one_becomes(generator, values, value):
    places = np.argwhere(np.abs(values) > 0.3 * values.std())
    place = tuple(places[generator.integers(len(places))])
    values[place] = value(values[place])
    return values


def one_element_off(generator, values):
    return _one_becomes(generator, values, lambda value: value * 1.05)


def one_element_zeroed(generator, values):
    return _one_becomes(generator, values, lambda _: 0)


def one_element_nan(generator, values):
    return _one_becomes(generator, values, lambda _: np.nan)


def column_zeroed(generator, values):
    values[:, generator.integers(values.shape[1])] = 0
    return values


def all_zeroed(generator, values):
    return np.zeros_like(values)


def scaled(generator, values):
    return values * pick(generator, [1.01, -1, 0.5])


def transposed(generator, values):
    return values.T


def first_row_lost(generator, values):
    return values[1:]


def last_column_lost(generator, values):
    return values[:, :-1]


def rows_swapped(generator, values):
    values[[4, 5]] = values[[5, 4]]
    return values


def unchanged(generator, values):
    return values


def one_step_away(generator, values):
    return np.nextafter(values, np.float32(np.inf))


FAULTS = [
    *(one_element_off, one_element_zeroed, one_element_nan, column_zeroed, all_zeroed),
    *(scaled, transposed, first_row_lost, last_column_lost, rows_swapped),
]
HARMLESS = [unchanged, one_step_away]
KINDS = {
    "table": (_kind(_table, (12, 12)), FAULTS, HARMLESS),
    "printout": (_kind(_printout, (12, 12)), FAULTS, HARMLESS),
    "corners": (_kind(_printout, (40, 40)), FAULTS, []),
    "log beside a table": (_log_beside_a_table, FAULTS, HARMLESS),
    "JSON": (_kind(_json, (12, 12)), FAULTS, HARMLESS),
}
