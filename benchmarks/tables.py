"""Reads large tables, against numpy.loadtxt. Each run is a process of its own.

python benchmarks/tables.py [--mib 1024] [--repeats 3]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from timing import compare, python, row

# By name: the format of a number, the delimiter, and the columns.
TABLES = {
    "savetxt's default": ("%.18e", " ", 512),
    "CSV with %.6f": ("%.6f", ",", 512),
    "CSV with %g": ("%g", ",", 16),
    "one column": ("%.4f", ",", 1),
}
READ = "import sys, tensordiff; tensordiff.load(sys.argv[1])"
LOADTXT = "import sys, numpy; numpy.loadtxt(sys.argv[1], delimiter=sys.argv[2].strip() or None)"


def write(folder, form, delimiter, columns, size):
    """One block again and again, which takes as long to read as any other numbers."""
    block = np.random.default_rng(0).standard_normal(((1 << 17) // columns, columns), np.float32)
    table, array = folder / "table.txt", folder / "table.npy"
    np.savetxt(table, block, form, delimiter)
    text = table.read_bytes()
    copies = max(size // len(text), 1)
    with table.open("wb") as file:
        file.writelines([text] * copies)
    np.save(array, np.tile(block, (copies, 1)))
    return table, array, copies * block.size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| Table | Seconds | Peak MiB | Time |\n|---|--:|--:|---|")
    for name, (form, delimiter, columns) in TABLES.items():
        with tempfile.TemporaryDirectory() as folder:
            table, array, count = write(Path(folder), form, delimiter, columns, args.mib << 20)
            name += f", {count * 8 >> 20} MiB of float64"
            baseline = python(LOADTXT, table, delimiter)
            row(f"{name}: read", python(READ, table), baseline, "loadtxt", args.repeats)
            row(f"{name}: compare", compare(array, table), repeats=1)


if __name__ == "__main__":
    main()
