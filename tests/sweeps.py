"""How much of an exhaustive test is run: a seeded sample, or all with KVCACHE_TEST_FULL=1."""

import os
import random
from collections import defaultdict
from itertools import combinations

FULL = os.environ.get("KVCACHE_TEST_FULL") == "1"
SEED = int(os.environ.get("KVCACHE_TEST_SEED", "0"))


def sized(usually, in_full):
    return in_full if FULL else usually


def one_in(n, points):
    """Evenly spaced, so that a fault which n points in a row would show is always found."""
    if FULL or not points:
        return points
    return points[(SEED + len(points)) % min(n, len(points)) :: n]


def _values(case):
    return [
        (name, repr(value) if isinstance(value, str | int | float | None) else id(value))
        for name, value in case.callspec.params.items()
    ]


def _covering(cases):
    """Few cases that have every value of every parameter, and among those many pairs of values."""
    seen = set()

    def new(case, size):
        return set(combinations(_values(case), size)) - seen

    while new(best := max(cases, key=lambda case: (len(new(case, 1)), len(new(case, 2)))), 1):
        seen |= new(best, 1) | new(best, 2)
        yield best


def spare_cases(items):
    """The cases of tests marked `sweep` that this run leaves out."""
    by_test, spare = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("sweep") and not FULL:
            by_test[item.nodeid.partition("[")[0]].append(item)
    for name, cases in by_test.items():
        random.Random(f"{SEED} {name}").shuffle(cases)
        spare |= set(cases) - set(_covering(cases))
    return spare
