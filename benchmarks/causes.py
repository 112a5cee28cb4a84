"""How often a pair with no cause is given one, and how often a planted cause is found.

python benchmarks/causes.py [FIRST_SEED]
"""

import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import seeded_pairs as pairs

DUMPS = 19  # of each sort: one for each shape
PLANTED_DUMPS = 28


def untrue_causes(first_seed):
    print("| Pairs | That fail | Given a cause | Which |\n|---|--:|--:|---|")
    for make, names in pairs.WITHOUT_A_CAUSE.items():
        failing, given = 0, Counter()
        for name in names:
            for seed in range(first_seed, first_seed + DUMPS):
                causes = pairs.causes_given(*make(name, seed))
                failing += len(causes)
                given.update(f"{found[0].kind} ({name})" for found in causes.values() if found)
        which = ", ".join(f"{count} {kind}" for kind, count in given.most_common(8))
        print(f"| {make.__name__} | {failing:,} | {given.total():,} | {which} |", flush=True)


def planted_causes(first_seed):
    print("\n| Planted | Pairs | Found |\n|---|--:|--:|")
    totals = Counter()
    for name, (kind, *_) in pairs.PLANTED.items():
        is_found = Counter()
        for seed in range(first_seed, first_seed + PLANTED_DUMPS):
            for found in pairs.causes_given(*pairs.planted(name, seed)).values():
                is_found[any(each.kind == kind for each in found)] += 1
        print(f"| {name} | {is_found.total()} | {is_found[True]} |", flush=True)
        totals += is_found
    print(f"| all | {totals.total():,} | {totals[True]:,} |")


if __name__ == "__main__":
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    untrue_causes(seed)
    planted_causes(seed)
