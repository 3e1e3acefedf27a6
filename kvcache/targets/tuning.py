"""The sizes that differ between GPUs, and how attention's work is cut up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tuning:
    simdgroups: int
    """Simdgroups in a threadgroup of the attention kernel, unless a team needs more."""
    threadgroups: int
    """How many threadgroups of that size fill the GPU."""
    least_split: int
    """The fewest tokens worth a threadgroup."""
    whole_row: int
    """Rows up to this length are not split, which saves the launch that merges."""
    columns: int = 32
    """The most columns that share one read of the history."""
    ahead: int = 32
    """The most registers of a thread that wait for loads."""
    most_queries: int = 64
    """Calls past a ring's least slack are fused up to this length, where that is safe."""
    most_scores: int = 2**30
    """A bound on those calls' queries x heads x history, which the kernel's time follows."""


# Measured on Hopper, whose 132 cores hold four threadgroups each: see docs/testing.md. Stock
# attention there does not split the history, so by estimate gathering wins from 170 queries.
CUDA = Tuning(simdgroups=4, threadgroups=528, least_split=128, whole_row=1024, most_queries=128)

# Unmeasured. A row of 1,024 tokens on 8 KV heads makes 128 threadgroups, a few for each core of
# the largest chips. MLX's vector attention takes 32 to 1,024 threadgroups per KV head on long rows.
METAL = Tuning(simdgroups=4, threadgroups=512, least_split=64, whole_row=128, ahead=16)


def candidates(name: str) -> list[Tuning]:
    """The tunings worth timing on a target, its default first. All fit Apple's limits."""
    default = CUDA if name == "cuda" else METAL
    filling = (default.threadgroups * n // 4 for n in (1, 2, 8))
    return [
        default,
        *(replace(default, threadgroups=n) for n in filling),
        replace(default, least_split=2 * default.least_split, whole_row=4 * default.whole_row),
        replace(default, ahead=default.ahead // 2),
        replace(default, columns=16),
    ]


def split_history(
    tuning: Tuning, lengths: Sequence[int], per_split: int, simdgroups: int
) -> tuple[int, list[int], int]:
    """The tokens in a split, each row's number of splits, and how many splits to launch.

    `per_split` threadgroups of `simdgroups` work on each split. Rows are cut by their own lengths,
    so a short row beside a long one costs only its own tokens. A grid is part of a trace, so the
    number launched takes few values, and the splits that are left over end at once.
    """
    wanted = max(1, tuning.threadgroups * tuning.simdgroups // (simdgroups * per_split))
    size = max(tuning.least_split * simdgroups // tuning.simdgroups, -(-sum(lengths) // wanted))
    if max(lengths) <= tuning.whole_row:
        size = max(size, tuning.whole_row)
    turn = 16 * simdgroups  # the tokens that a threadgroup takes at a time
    while True:
        unit = turn if size > turn else 16
        size = -(-size // unit) * unit
        splits = [max(1, -(-length // size)) for length in lengths]
        # Every row rounds up, and a few threadgroups too many would run after all the others.
        if sum(splits) <= wanted or 2 * len(lengths) > wanted:
            return size, splits, _rounded(sum(splits), len(lengths), wanted)
        size += size // 16


def _rounded(n_splits: int, n_rows: int, wanted: int) -> int:
    n_launched = n_rows
    while n_launched < n_splits:
        n_launched *= 4
    return min(n_launched, wanted if n_splits <= wanted else wanted + n_rows)
